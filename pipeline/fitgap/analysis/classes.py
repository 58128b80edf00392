"""Class by class: confusion, the two-class measures, and calibration."""

import math
from dataclasses import dataclass

import numpy as np

CALIBRATION_BINS = 10


def confusion(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts, with a row for each true class and a column for each predicted one."""
    cells = labels.astype(np.int64) * classes + predicted
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def class_errors(counts: np.ndarray) -> np.ndarray:
    """From a confusion matrix. NaN for a class with no image."""
    totals = counts.sum(1)
    return 1 - counts.diagonal() / np.where(totals, totals, np.nan)


def auc(positive: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive outscores a negative, with ties counted half."""
    # It takes seconds to import, and only two classes need it.
    from sklearn.metrics import roc_auc_score

    both = positive.any() and not positive.all()
    return float(roc_auc_score(positive, scores)) if both else math.nan


@dataclass(frozen=True)
class Calibration:
    """One entry for each bin of confidence that holds an image."""

    confidence: np.ndarray
    accuracy: np.ndarray
    counts: np.ndarray
    # Of the bins, where images do not count equally.
    weights: np.ndarray | None = None

    @property
    def expected_error(self) -> float:
        weights = self.counts if self.weights is None else self.weights
        return float(np.average(abs(self.accuracy - self.confidence), weights=weights))


def calibration(
    confidence: np.ndarray, right: np.ndarray, weights: np.ndarray | None = None
) -> Calibration:
    bins = (confidence * CALIBRATION_BINS).astype(int).clip(0, CALIBRATION_BINS - 1)
    _, slots, counts = np.unique(bins, return_inverse=True, return_counts=True)
    weights = np.ones(len(right)) if weights is None else weights
    totals = np.bincount(slots, weights)
    means = (np.bincount(slots, weights * values) / totals for values in (confidence, right))
    return Calibration(next(means), next(means), counts, totals)
