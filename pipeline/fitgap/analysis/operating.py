"""Thresholds for putting a model to work, each chosen on held-out predictions."""

import math

import numpy as np


def threshold_for_recall(positives: np.ndarray, recall: float) -> float:
    """The highest that a new positive's score reaches with at least that chance.

    It falls below each of n scores with the chance 1 / (n + 1). With too few, this is their least.
    """
    spared = math.floor((1 - recall) * (len(positives) + 1) + 1e-9)
    return float(np.sort(positives)[max(0, spared - 1)])


def threshold_for_passing_on(sureness: np.ndarray, share: float) -> float:
    """About that share of images are less sure than this."""
    return float(np.quantile(sureness, share))
