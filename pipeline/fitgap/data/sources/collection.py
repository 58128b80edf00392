"""A user's images before they are decoded: the form to which every kind of source is brought."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fitgap.data.dataset import TEST, TRAIN, VALIDATION

SIDE_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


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
    # From an entry's name to its pixels at their own size. May raise `images.Unreadable`.
    pixels: Callable[[str], np.ndarray]
    # Classes that the source names, whether or not they have images.
    declared: frozenset[str] = frozenset()
    ignored: int = 0


def normal(name: str) -> str:
    """macOS writes é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def in_natural_order(names: Iterable[str]) -> list[str]:
    """So 2 comes before 10."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"(\d+)", name.casefold())
        return [int(part) if position % 2 else part for position, part in enumerate(parts)], name

    return sorted(names, key=key)
