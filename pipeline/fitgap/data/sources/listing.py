"""The files under a source's folder, as `data.include` and `data.exclude` leave them."""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from fitgap.config.params import DataConfig
from fitgap.data import images
from fitgap.data.sources.collection import normal
from fitgap.errors import join_names

CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}
IMAGE_SUFFIXES = tuple(images.SUFFIXES)


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name in CLUTTER


@cache
def _compiled(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """A pattern may start at any folder, unless it starts with /. A folder covers its files."""
    forms = []
    for pattern in (re.sub(r"^\./", "/", normal(one).replace("\\", "/")) for one in patterns):
        rooted = (pattern if pattern.startswith("/") else f"*/{pattern}").rstrip("/")
        for form in {rooted, rooted.replace("/**/", "/")}:
            forms += [form, f"{form}/*"]
    return re.compile("|".join(map(fnmatch.translate, forms)), re.IGNORECASE)


def matches(name: str, patterns: Sequence[str]) -> bool:
    return bool(patterns and _compiled(tuple(patterns)).match(normal(f"/{name}")))


def is_wanted(name: str, data: DataConfig) -> bool:
    return not matches(name, data.exclude) and (not data.include or matches(name, data.include))


def filter_notes(names: Sequence[str], data: DataConfig) -> list[str]:
    """Of all the images that the source has."""
    patterns = (*data.include, *data.exclude)
    left_out = sum(not is_wanted(name, data) for name in names) if patterns else 0
    idle = [one for one in patterns if not any(matches(name, [one]) for name in names)]
    notes = [f"Images left out by data.include or data.exclude: {left_out:,}."] * bool(left_out)
    return notes + [f"These patterns match no image: {join_names(idle)}."] * bool(idle)


@dataclass(eq=False)
class Folder:
    """Paths are text, from the source's root: half a million Path objects would be slow."""

    # Empty for the root, and else ending in a slash.
    path: str
    images: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    subfolders: list["Folder"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return normal(self.path.rstrip("/").rpartition("/")[2])

    def walk(self) -> Iterator["Folder"]:
        yield self
        for folder in self.subfolders:
            yield from folder.walk()

    def all_images(self) -> list[str]:
        return sorted(name for folder in self.walk() for name in folder.images)

    def with_images(self) -> list["Folder"]:
        return [folder for folder in self.subfolders if any(one.images for one in folder.walk())]

    def filtered(self, data: DataConfig) -> "Folder | None":
        """None if the patterns leave nothing of it."""
        left = Folder(
            self.path,
            [name for name in self.images if is_wanted(name, data)],
            [name for name in self.other_files if not matches(name, data.exclude)],
            [one for folder in self.subfolders if (one := folder.filtered(data))],
        )
        emptied = (self.images or self.with_images()) and not (left.images or left.with_images())
        return None if emptied or matches(self.path, data.exclude) else left


class Listing:
    def __init__(self, root: Path) -> None:
        self.root, self.clutter = root, 0
        # Links that lead back to a folder that holds them.
        self.loops: list[str] = []
        self.top = self._read(Folder(""), [root.resolve()])

    def _read(self, folder: Folder, within: list[Path]) -> Folder:
        with os.scandir(self.root / folder.path) as entries:
            found = sorted(entries, key=lambda entry: entry.name)
        for entry in found:
            path = folder.path + entry.name
            if is_clutter(entry.name):
                inside = (len(files) for *_, files in os.walk(entry))
                self.clutter += sum(inside) if entry.is_dir() else 1
            elif not (Path(entry) if entry.is_symlink() else entry).is_dir():
                is_image = path.lower().endswith(IMAGE_SUFFIXES)
                (folder.images if is_image else folder.other_files).append(path)
            elif any(one.is_relative_to(Path(entry).resolve()) for one in within):
                self.loops.append(path)
            else:
                real = Path(entry).resolve()
                folder.subfolders.append(self._read(Folder(f"{path}/"), [*within, real]))
        return folder
