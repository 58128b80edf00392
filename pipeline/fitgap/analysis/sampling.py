"""Which images of a batch to label, and the batch's error from those few labels.

It is a stratified sample. Doubtful images have a higher chance of being drawn, and each stands for
fewer images, so the weighted error is unbiased however wrong the model's confidences are.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fitgap.analysis.uncertainty import Estimate, Mistakes, estimate_error, wilson_interval

MAX_STRATA, MIN_DRAWS_PER_STRATUM = 5, 5
# This share of the labels is spread evenly, since a model can be sure and wrong on drifted images.
EVEN_SHARE = 0.5
# Jeffreys' half a mistake, shared among the strata: a stratum that showed none may yet hold some.
PRIOR_MISTAKES = 0.5


class Draw(NamedTuple):
    row: int
    # Counted from 1, with the most doubtful images first.
    stratum: int
    stratum_size: int


def draw_sample(
    probabilities: np.ndarray, predicted: np.ndarray, count: int, balanced: bool, seed: int
) -> list[Draw]:
    """Draw the images to label, in a random order."""
    random, size = np.random.default_rng(seed), len(predicted)
    if size <= count:
        return [Draw(row, 1, size) for row in random.permutation(size).tolist()]

    # What a mistake would add to the error, if the true class were each of the others.
    costs = 1 / probabilities.sum(0).clip(1) if balanced else np.ones(probabilities.shape[1])
    costs = np.where(np.arange(len(costs)) == predicted[:, None], 0, costs)
    expected = (probabilities * costs).sum(1)
    # Neyman's allocation: labels go where the outcome varies most.
    spread = np.sqrt(((probabilities * costs**2).sum(1) - expected**2).clip(1e-12))
    shares = EVEN_SHARE / size + (1 - EVEN_SHARE) * spread / spread.sum()

    left = np.argsort(-expected, kind="stable")
    drawn = []
    num_strata = max(1, min(MAX_STRATA, count // MIN_DRAWS_PER_STRATUM))
    for number, draws in enumerate(map(len, np.array_split(range(count), num_strata)), 1):
        cumulative = shares[left].cumsum()
        end = int(np.searchsorted(cumulative, cumulative[-1] * draws / count)) + 1
        count -= draws
        stratum, left = np.split(left, [min(max(end, draws), len(left) - count)])
        rows = random.choice(stratum, draws, replace=False).tolist()
        drawn += [Draw(row, number, len(stratum)) for row in rows]
    return [drawn[index] for index in random.permutation(len(drawn))]


def allow_for_blanks(weights: np.ndarray, has_label: np.ndarray) -> np.ndarray | None:
    """Return a sample's weights with those of its blank rows passed to others of their stratum.

    Returns None if a stratum has no label, since nothing then speaks for its images.
    """
    strata = np.unique_inverse(weights)[1]
    labelled = np.bincount(strata, has_label)
    if not labelled.all():
        return None
    return np.where(has_label, weights * (np.bincount(strata) / labelled)[strata], 0)


@dataclass(frozen=True, eq=False)
class Sample:
    """The labelled images of a batch. Each array has an entry for each of them."""

    labels: np.ndarray
    # How many images it stands for. Equal weights make a stratum.
    weights: np.ndarray
    groups: np.ndarray | None = None

    @property
    def is_whole_batch(self) -> bool:
        return bool((self.weights == 1).all())

    def estimate(
        self, events: np.ndarray, among: np.ndarray | None = None, balanced: bool = False
    ) -> Estimate | None:
        """Estimate the share of `among` that is in `events`, or its mean over the classes."""
        among = np.ones(len(events), bool) if among is None else among
        if not among.any():
            return None
        if not self.is_whole_batch:
            parts = [among]
            if balanced:
                parts = [among & (self.labels == label) for label in np.unique(self.labels[among])]
            return mean_of([self._estimate_from_strata(events, part) for part in parts]).rounded()
        labels, groups = self.labels[among], None if self.groups is None else self.groups[among]
        predicted = np.where(events[among], -1, labels)
        mistakes = Mistakes.of(labels, predicted, balanced=balanced, groups=groups)
        return estimate_error(mistakes).rounded()

    def _estimate_from_strata(self, events: np.ndarray, among: np.ndarray) -> Estimate:
        """Return the weighted share, with Wilson's interval at the design's effective size."""
        total = self.weights @ among
        value = float(self.weights @ (events & among) / total)
        weights, strata, counts = np.unique(self.weights, return_inverse=True, return_counts=True)
        deviations = among * (events - value)
        deviations -= (np.bincount(strata, deviations) / counts)[strata]
        prior = PRIOR_MISTAKES / len(counts)
        # Images that were all labelled count as they would in a test set.
        unlabelled_shares = np.where(weights > 1, 1 - 1 / weights, 1)
        squares = np.bincount(strata, deviations**2) + prior
        variance = (unlabelled_shares * (weights / total) ** 2) @ squares
        pull = prior * weights.sum() / total
        smoothed = (value + pull) / (1 + 2 * pull)
        return wilson_interval(value, float(smoothed * (1 - smoothed) / variance))


def mean_of(shares: Sequence[Estimate]) -> Estimate:
    """Return the mean of independent shares. Their margins add as squares, on each side apart."""
    mean = sum(share.value for share in shares) / len(shares)
    below = math.hypot(*(share.value - share.low for share in shares)) / len(shares)
    above = math.hypot(*(share.high - share.value for share in shares)) / len(shares)
    return Estimate(mean, mean - below, mean + above)
