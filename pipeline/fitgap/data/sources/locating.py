"""From a manifest's cells to the files that they name, with or without folders and suffixes."""

import itertools
import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from fitgap.config.params import DataConfig
from fitgap.data.sources.collection import Unsettled, normal, side_of_path
from fitgap.data.sources.listing import Listing, is_wanted
from fitgap.errors import join_names


def _as_on_disk(root: Path, name: str) -> str:
    """A file from a Mac has its accents in another form than a spreadsheet types them."""
    if name.isascii():
        return name
    forms = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
    return next((form for form in forms if os.path.exists(root / form)), name)  # noqa: PTH110


class Locator:
    def __init__(self, root: Path, data: DataConfig, files: Listing | None = None) -> None:
        self.root, self.data, self._files = root, data, files
        self._by_depth: dict[int, dict[str, list[str]]] = {}

    @cached_property
    def _images(self) -> list[str]:
        return (self._files or Listing(self.root)).top.all_images()

    def _ending_in(self, parts: list[str]) -> list[str]:
        if (depth := len(parts)) not in self._by_depth:
            self._by_depth[depth] = defaultdict(list)
            for name in self._images:
                end = normal("/".join(name.split("/")[-depth:])).casefold()
                stem = end.rpartition(".")[0]
                # A spreadsheet drops the zeros of 0007.
                for key in (end, stem, *([f"/{int(stem)}"] if stem.isdecimal() else [])):
                    self._by_depth[depth][key].append(name)
        index, key = self._by_depth[depth], normal("/".join(parts)).casefold()
        return index.get(key) or (index.get(f"/{int(key)}", []) if key.isdecimal() else [])

    def candidates(self, cells: Sequence[str], base: str) -> list[list[str]]:
        """The files that each cell could mean. One rule serves the whole column, so that a
        missing file is never mistaken for its namesake in another folder.
        """
        cells = [cell.replace("\\", "/") for cell in cells]
        direct = [_as_on_disk(self.root, posixpath.join(base, cell)) for cell in cells]
        if any(os.path.isfile(self.root / name) for name in direct):  # noqa: PTH113
            return [[name] for name in direct]
        split = [cell.split("/") for cell in cells]
        # Folders that all rows start with may be those of another machine.
        levels = zip(*(parts[:-1] for parts in split), strict=False)
        shared = list(itertools.takewhile(lambda level: len(set(level)) == 1, levels))
        for dropped in range(1 + len(shared)):
            if any(found := [self._ending_in(parts[dropped:]) for parts in split]):
                return found
        return [[] for _ in cells]

    def only(self, cell: str, found: list[str], base: str, side: int | None, label: str) -> str:
        """Among namesakes, the one that is wanted, near its table, and of its side or class."""
        if len(found) == 1:
            return found[0]
        for suits in (
            lambda name: is_wanted(name, self.data),
            lambda name: name.startswith(base),
            lambda name: side is not None and side_of_path(name.rpartition("/")[0]) == side,
            lambda name: label in normal(name).split("/")[:-1],
        ):
            found = list(filter(suits, found)) or found
        if len(found) > 1 and is_wanted(found[0], self.data):
            folders = [name[: name.rfind("/") + 1] for name in found]
            kinds = [f"/{at}" for at in folders if at]
            if len(set(kinds)) < len(found):
                kinds = [f"*{Path(name).suffix}" for name in found]
            ways = {
                f"If it is {one}": {"include": [at]}
                for one, at in zip(found, kinds[:4], strict=False)
            }
            raise Unsettled(f"{cell} could be any of {join_names(found, 4)}", ways)
        return found[0] if found else posixpath.join(base, cell.replace("\\", "/"))
