"""Remembers by which key each image drew its side, so that a new sibling follows the old ones.

No rule without memory could: a set's side would have to be that of each of its members alone.
"""

import csv
from contextlib import suppress
from pathlib import Path

import numpy as np

from fitgap.config import paths
from fitgap.errors import UserError
from fitgap.utils.files import load_arrays, read_checksummed, write_checksummed

FOLDER = "siblings"
# Git carries this one, so that a fresh clone draws the same sides.
REPORTED = paths.REPORTS / "siblings.csv"


def _file() -> Path:
    return paths.cache_dir() / "sides"


def harvest() -> None:
    """Call it before DVC empties the last run's outputs."""
    split, reported = paths.in_project(paths.SPLIT) / FOLDER, paths.in_project(REPORTED)
    # What cannot be read is only forgotten.
    with suppress(UserError, OSError, ValueError, KeyError, TypeError, OverflowError):
        if split.is_dir():
            stored = load_arrays(split)
            pairs = np.column_stack([stored["own"], stored["drawn_by"]])
        else:
            with reported.open(encoding="utf-8-sig", newline="") as file:
                cells = ((row["key"], row["drawn_by"]) for row in csv.DictReader(file))
                pairs = np.array([[int(key[1:], 16) for key in row] for row in cells], np.uint64)
            pairs = np.concatenate([pairs.reshape(-1, 2), _remembered()])
        write_checksummed(_file(), pairs.tobytes())


def as_text(key: int) -> str:
    # The letter keeps a spreadsheet from reading it as a number.
    return f"k{key:016x}"


def _remembered() -> np.ndarray:
    return np.frombuffer(read_checksummed(_file()) or b"", np.uint64).reshape(-1, 2)


def keys_to_draw_by(own: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """For each image: the key that most of its set drew by before, or else the set's own."""
    known, first = np.unique((remembered := _remembered())[:, 0], return_index=True)
    old = np.isin(own, known)
    before = remembered[first[np.searchsorted(known, own[old])], 1]
    ballots, votes = np.unique(np.column_stack([sets[old], before]), axis=0, return_counts=True)
    ballots = ballots[np.argsort(-votes, kind="stable")]
    decided, first = np.unique(ballots[:, 0], return_index=True)
    keys, has_past = sets.copy(), np.isin(sets, decided)
    keys[has_past] = ballots[first[np.searchsorted(decided, sets[has_past])], 1]
    return keys
