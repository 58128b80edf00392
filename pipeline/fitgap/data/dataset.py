"""A decoded data set: a few arrays with one row an image."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from fitgap.errors import UserError, suggestion
from fitgap.project.files import (
    checked,
    digest,
    load_arrays,
    read_json,
    save_arrays,
    write_checked_json,
)

SIDES = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
_ARRAYS = ("inputs", "labels", "identities", "given", "groups", "soft_labels")


@dataclass(frozen=True)
class Dataset:
    title: str
    classes: list[str]
    # Bytes (n, height, width, channels), or floats (n, d) for a generated source.
    inputs: np.ndarray
    labels: np.ndarray
    identities: np.ndarray
    # The side that the source itself names; TRAIN where it names none.
    given: np.ndarray
    # Each image's file name, or its place in the source.
    names: list[str]
    # Keys shared by images that are not independent of each other.
    groups: np.ndarray | None = None
    soft_labels: np.ndarray | None = None
    # The least possible error with the first 1, 2, ... coordinates, where it is known.
    bayes_errors: list[float] = field(default_factory=list)
    # How many files of the source are no images, and the names of those that were unreadable.
    ignored: int = 0
    skipped: list[str] = field(default_factory=list)
    digest: str = ""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_images(self) -> bool:
        return self.inputs.ndim == 4

    @property
    def split_keys(self) -> np.ndarray:
        """Images with one key are never parted by a split or a fold."""
        return self.identities if self.groups is None else self.groups

    def bayes_error(self, dimensions: int | None) -> float | None:
        return self.bayes_errors[:dimensions][-1] if self.bayes_errors else None

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in _ARRAYS if getattr(self, name) is not None}

    def with_classes(self, wanted: Sequence[str]) -> Self:
        """Only these classes, numbered in this order."""
        check_classes(wanted, self.classes)
        columns = [self.classes.index(name) for name in wanted]
        numbers = np.full(len(self.classes), -1)
        numbers[columns] = range(len(wanted))
        rows = np.flatnonzero(numbers[self.labels] >= 0)
        kept: dict[str, Any] = {name: array[rows] for name, array in self._arrays().items()}
        kept["labels"] = numbers[kept["labels"]]
        if "soft_labels" in kept:
            soft = kept["soft_labels"][:, columns]
            kept["soft_labels"] = soft / soft.sum(1, keepdims=True)
        names = [self.names[row] for row in rows]
        return dataclasses.replace(self, classes=list(wanted), names=names, **kept)

    def save(self, folder: Path) -> None:
        about = {
            "title": self.title,
            "classes": self.classes,
            "digest": digest(self.classes, save_arrays(folder, self._arrays())),
            "bayes_errors": self.bayes_errors,
            "ignored": self.ignored,
            "skipped": self.skipped,
            "names": self.names,
        }
        write_checked_json(folder / "dataset.json", about)

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / "dataset.json"
        if not path.is_file():
            raise UserError(f"{path} is missing. Run dvc repro, or dvc pull.")
        return cls(**checked(path, read_json(path)), **load_arrays(folder))


def check_classes(wanted: Sequence[str], present: Sequence[str]) -> None:
    for name in wanted:
        if name not in present:
            raise UserError(
                f"data.classes: the source has no class {name}. {suggestion(name, present)}"
            )
