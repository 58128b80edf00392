"""A user's images before they are decoded: the form to which every kind of source is brought."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fitgap.data import images
from fitgap.data.dataset import TEST, TRAIN, VALIDATION
from fitgap.errors import UserError

SIDE_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
# Within a longer name, such as seg_train, TestSet or val2017.
SIDE_IN_A_NAME = re.compile(rf"({'|'.join(SIDE_WORDS)})(?:set|data|images?|val)?")


class Entry(NamedTuple):
    name: str
    label: str
    side: int = TRAIN
    group: str | None = None
    # Each class's probability.
    soft: dict[str, float] | None = None


@dataclass(frozen=True)
class Collection:
    entries: list[Entry]
    # From an entry's name to its pixels at their own size and depth. May raise `images.Unreadable`.
    pixels: Callable[[str], np.ndarray]
    # Classes that the source names, whether or not they have images.
    declared: frozenset[str] = frozenset()
    ignored: int = 0
    # From an entry's name to its file's bytes. None where the images are arrays.
    content: Callable[[str], bytes] | None = None
    # The folder in which the entries' names are files, if they are.
    root: Path | None = None
    # Files that hold many images, and stand for them in the fingerprint.
    containers: list[Path] = field(default_factory=list)
    # How the layout was read, a sentence each.
    notes: list[str] = field(default_factory=list)

    def reduced(self, name: str, side: int | None = None) -> np.ndarray:
        """As `pixels`, but a large JPEG need have only `side` pixels each way."""
        return images.read(self.content(name), side) if self.content else self.pixels(name)

    @classmethod
    def of_files(cls, entries: list[Entry], root: Path, **more: Any) -> "Collection":
        def content(name: str) -> bytes:
            return images.content_of(root / name)

        return cls(
            entries, lambda name: images.read(content(name)), content=content, root=root, **more
        )


class Unsettled(UserError):
    """The source has several readings, or none without a further key."""

    def __init__(self, cause: str, ways: dict[str, dict[str, Any]]) -> None:
        """`ways` leads from a reading, in words, to the keys of `data` that choose it."""
        choices = (f"\n{words}:\n{params_lines(keys)}" for words, keys in ways.items())
        super().__init__(
            f"data.source: {cause}. Say so in params.yaml, under data.{''.join(choices)}"
        )


def params_lines(keys: dict[str, Any]) -> str:
    # JSON is also YAML, whatever a name holds.
    return "\n".join(f"  {key}: {json.dumps(at, ensure_ascii=False)}" for key, at in keys.items())


def side_in(name: str) -> int | None:
    """The side that a folder's or a file's name speaks of, if it speaks of just one."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = {SIDE_WORDS[found[1]] for word in words if (found := SIDE_IN_A_NAME.fullmatch(word))}
    return splits.pop() if len(splits) == 1 else None


def side_of_path(path: str) -> int | None:
    return next((side for part in path.split("/") if (side := side_in(part)) is not None), None)


def captured(pattern: re.Pattern[str], name: str) -> str:
    """What the pattern's parentheses take from a path, or else its whole match."""
    found = pattern.search(normal(name))
    return "/".join(filter(None, found.groups() or [found[0]])) if found else ""


def normal(name: str) -> str:
    """macOS writes é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def in_natural_order(names: Iterable[str]) -> list[str]:
    """So 2 comes before 10."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"(\d+)", name.casefold())
        return [int(part) if position % 2 else part for position, part in enumerate(parts)], name

    return sorted(names, key=key)
