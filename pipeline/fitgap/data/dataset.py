"""A decoded data set: a few arrays with one row an image."""

import dataclasses
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from fitgap.config.params import CROPPED, Preprocessing
from fitgap.errors import MissingFileError, UserError, did_you_mean
from fitgap.utils.files import (
    array_checksum,
    checked,
    digest,
    load_arrays,
    read_json,
    save_arrays,
    write_checked_json,
)

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST, DROPPED = range(4)
INPUTS = "inputs.npy"
# A smaller share of images with siblings can hardly move an error.
NOTABLE_SIBLINGS = 0.02
# What trials can learn from, and so what the digest covers.
_LEARNED_FROM = ("inputs", "labels", "identities", "given", "groups", "soft_labels")
_ARRAYS = (*_LEARNED_FROM, "originals", "thumbnails", "uncorrected")
_ABOUT = ("title", "classes", "bayes_errors", "ignored", "skipped", "notes", "cautions", "decided")


class Caution(NamedTuple):
    """Something about the data that weakens a claim, with what to do about it."""

    kind: str
    text: str


@dataclass(frozen=True)
class Dataset:
    title: str
    classes: list[str]
    # Bytes (n, height, width, channels), or floats (n, d) for a generated source.
    inputs: np.ndarray
    labels: np.ndarray
    identities: np.ndarray
    # The side that the source itself names; TRAIN where it names none; DROPPED by a correction.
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
    if not TYPE_CHECKING:
        # Accepted, and ignored: a digest that is given could be that of other data.
        digest: InitVar[str]
    preparation: Preprocessing = CROPPED
    # Of a user's images: height, width, and the file's size and first two bytes, or 0 and 0.
    originals: np.ndarray | None = None
    # How the source was read, a sentence each.
    notes: list[str] = field(default_factory=list)
    cautions: list[Caution] = field(default_factory=list)
    # Of the source, as it was read.
    fingerprint: str = ""
    # Each whole picture, small and grey, where `inputs` are too small or not whole.
    thumbnails: np.ndarray | None = None
    # With data.corrections: each image's label and side as the source gives them.
    uncorrected: np.ndarray | None = None
    # Where sets of siblings have become the groups: the data set as it was before.
    apart: "Dataset | None" = None
    # The rows of data.corrections: an image's name, and its label or nothing.
    decided: dict[str, str] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        arrays = self._arrays().items()
        return self._digest({name: array_checksum(array) for name, array in arrays})

    def _digest(self, checksums: dict[str, str]) -> str:
        return digest(
            self.classes, {key: checksums[key] for key in _LEARNED_FROM if key in checksums}
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_images(self) -> bool:
        return self.inputs.ndim == 4

    @property
    def is_user_data(self) -> bool:
        return self.originals is not None

    def with_sets(self, keys: np.ndarray) -> Self:
        """With these as its groups, unless they join nothing."""
        units = len(self) if self.groups is None else len(np.unique(self.groups))
        if len(np.unique(keys)) == units:
            return self
        joined = dataclasses.replace(self, groups=keys, apart=self)
        # The sets decide a trial's rows, and those are in its id already.
        vars(joined)["digest"] = self.digest
        return joined

    @cached_property
    def has_siblings(self) -> np.ndarray:
        """For each image, whether its set holds more than its own group or itself."""
        if self.apart is None:
            return np.zeros(len(self), bool)
        set_of = np.unique(self.split_keys, return_inverse=True)[1]
        units = np.arange(len(self)) if self.apart.groups is None else self.apart.groups
        return (np.bincount(set_of[np.unique(units, return_index=True)[1]]) > 1)[set_of]

    @property
    def siblings_matter(self) -> bool:
        return bool(self.has_siblings.mean() >= NOTABLE_SIBLINGS)

    def positive_class(self, name: str | None) -> int:
        if name is None:
            return 1
        if len(self.classes) != 2:
            raise UserError(
                f"data.positive is for two classes, and there are {len(self.classes)}. Remove it."
            )
        check_classes([name], self.classes, "positive")
        return self.classes.index(name)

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
        about = {key: getattr(self, key) for key in _ABOUT} | {
            "digest": self._digest(save_arrays(folder, self._arrays())),
            "preparation": self.preparation.model_dump(),
            "names": self.names,
        }
        write_checked_json(folder / "dataset.json", about)

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / "dataset.json"
        if not path.is_file():
            raise MissingFileError(path)
        about = checked(path, read_json(path))
        about["preparation"] = Preprocessing(**about.get("preparation", CROPPED.model_dump()))
        about["cautions"] = [Caution(*one) for one in about.get("cautions", [])]
        dataset = cls(**about, **load_arrays(folder))
        # Its arrays have just been checked, and need not be read again.
        vars(dataset)["digest"] = about["digest"]
        return dataset


def check_classes(wanted: Sequence[str], present: Sequence[str], key: str = "classes") -> None:
    for name in wanted:
        if name not in present:
            raise UserError(
                f"data.{key}: the source has no class {name}. {did_you_mean(name, present)}"
            )
