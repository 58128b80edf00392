"""A model's mistakes image by image: what every interval, test and selection is computed from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Mistakes:
    """Every array has one entry an image, in the order of `rows`."""

    rows: np.ndarray
    # 0 or 1; a fraction where several seeds or splits judged the image.
    wrong: np.ndarray
    # They sum to 1: equal for error, equal by class for balanced error.
    weights: np.ndarray
    # None where images are independent.
    groups: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        labels: np.ndarray,
        predicted: np.ndarray,
        *,
        balanced: bool = False,
        rows: np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> Self:
        weights = 1 / np.bincount(labels)[labels] if balanced else np.ones(len(labels))
        rows = np.arange(len(labels)) if rows is None else rows
        return cls(rows, (labels != predicted).astype(float), weights / weights.sum(), groups)

    @classmethod
    def mean(cls, trials: Sequence[Self]) -> Self:
        """Several seeds or folds as one, whose error is the mean of their errors."""
        rows, first, slots = np.unique(
            np.concatenate([one.rows for one in trials]), return_index=True, return_inverse=True
        )
        weights = np.bincount(slots, np.concatenate([one.weights for one in trials]))
        wrong = np.bincount(slots, np.concatenate([one.weights * one.wrong for one in trials]))
        grouped = [one.groups for one in trials if one.groups is not None]
        groups = np.concatenate(grouped)[first] if grouped else None
        return cls(rows, wrong / weights, weights / len(trials), groups)

    @property
    def error(self) -> float:
        return float(self.weights @ self.wrong)

    def by_group(self, values: np.ndarray) -> np.ndarray:
        """Sums per-image values over each independent unit: a group, or else the image."""
        if self.groups is None:
            return values
        return np.bincount(np.unique(self.groups, return_inverse=True)[1], values)

    def standard_error_of(self, values: np.ndarray) -> float:
        """Of the weighted mean of per-image values."""
        deviations = self.by_group(self.weights * (values - self.weights @ values))
        units = len(deviations)
        return math.sqrt(deviations @ deviations * units / max(1, units - 1))

    def differences(self, other: "Mistakes") -> np.ndarray:
        if not np.array_equal(self.rows, other.rows):
            raise ValueError("a paired comparison needs the same images on both sides")
        return self.wrong - other.wrong

    def paired_standard_error(self, other: "Mistakes") -> float:
        return self.standard_error_of(self.differences(other))
