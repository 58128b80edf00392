"""95% intervals on an error, and paired tests between two. docs/estimates.md gives the reasons."""

import math
import statistics
from dataclasses import dataclass

import numpy as np
import scipy

from fitgap.analysis.mistakes import Mistakes

SIGNIFICANCE = 0.05
Z = statistics.NormalDist().inv_cdf(1 - SIGNIFICANCE / 2)
RESAMPLES = 2000
# Keeps the table of resampled groups near 30 MB.
CELLS_A_PASS = 4_000_000
# Beyond this many groups a formula gives what resampling would, and at once.
MOST_RESAMPLED = 2000


@dataclass(frozen=True)
class Estimate:
    """A measured number and the ends of its interval."""

    value: float
    low: float
    high: float


def wilson(error: float, count: float, z: float = Z) -> tuple[float, float]:
    error = min(1.0, max(0.0, error))
    centre = error + z**2 / (2 * count)
    reach = z * math.sqrt(error * (1 - error) / count + (z / count) ** 2 / 4)
    scale = 1 + z**2 / count
    low, high = (centre - reach) / scale, (centre + reach) / scale
    return min(error, max(0.0, low)), max(error, min(1.0, high))


def _passes(units: int) -> list[int]:
    size = max(1, CELLS_A_PASS // units)
    return [min(size, RESAMPLES - done) for done in range(0, RESAMPLES, size)]


def _variance_over_groups(mistakes: Mistakes) -> float:
    wrong = mistakes.by_group(mistakes.weights * mistakes.wrong)
    weights, units = mistakes.by_group(mistakes.weights), len(wrong)
    if units > MOST_RESAMPLED:
        return mistakes.standard_error_of(mistakes.wrong) ** 2
    random = np.random.default_rng(0)
    picks = (random.integers(units, size=(size, units)) for size in _passes(units))
    errors = np.concatenate([wrong[pick].sum(1) / weights[pick].sum(1) for pick in picks])
    return float(errors.var()) * units / (units - 1)


def _independent_count(mistakes: Mistakes) -> float:
    """How many equally weighted images would pin the error down as well as these do."""
    weights, strata, counts = np.unique(mistakes.weights, return_inverse=True, return_counts=True)
    # A rare class with no mistakes yet is still uncertain, so every rate is drawn off 0 and 1.
    prior = Z**2 / 2 / len(weights)
    rates = (np.bincount(strata, mistakes.wrong) + prior) / (counts + 2 * prior)
    mean_rate = (weights * counts) @ rates
    return float(mean_rate * (1 - mean_rate) / ((weights**2 * counts) @ (rates * (1 - rates))))


def interval(mistakes: Mistakes) -> tuple[float, float]:
    """Wilson's interval. For groups it is widened by what resampling them shows."""
    error, count = mistakes.error, _independent_count(mistakes)
    if mistakes.groups is None:
        return wilson(error, count)
    groups = len(np.unique(mistakes.groups))
    if groups < 2:
        return 0.0, 1.0
    variance = _variance_over_groups(mistakes)
    # With no mistake at all, nothing shows how alike a group's images are: assume wholly.
    resampled = error * (1 - error) / variance if variance > 1e-20 else groups
    t = float(scipy.special.stdtrit(groups - 1, 1 - SIGNIFICANCE / 2))
    return wilson(error, min(count, resampled), t)


@dataclass(frozen=True)
class Comparison:
    # The first error less the second.
    difference: float
    p_value: float

    @property
    def measurable(self) -> bool:
        return self.p_value < SIGNIFICANCE

    @property
    def first_is_better(self) -> bool:
        return self.measurable and self.difference < 0

    def among(self, comparisons: int) -> "Comparison":
        """For one that was picked from this many for its result: Bonferroni's correction."""
        return Comparison(self.difference, min(1.0, self.p_value * max(1, comparisons)))


def compare(first: Mistakes, second: Mistakes) -> Comparison:
    """Two-sided: if the models were alike, each image's or group's difference could swap sign."""
    by_unit = first.by_group(first.weights * first.differences(second))
    by_unit = by_unit[abs(by_unit) > 1e-15]
    units, difference = len(by_unit), float(by_unit.sum())
    if not units:
        return Comparison(0.0, 1.0)
    if np.ptp(abs(by_unit)) < 1e-15:
        # All of one size, so the swaps are coin tosses: McNemar's exact test.
        fewer = int(min((by_unit > 0).sum(), (by_unit < 0).sum()))
        return Comparison(difference, min(1.0, 2 * float(scipy.special.bdtr(fewer, units, 0.5))))
    random = np.random.default_rng(0)
    signs = (2.0 * random.integers(2, size=(size, units)) - 1 for size in _passes(units))
    as_large = sum(int((abs(sign @ by_unit) >= abs(difference) - 1e-12).sum()) for sign in signs)
    return Comparison(difference, (as_large + 1) / (RESAMPLES + 1))


@dataclass(frozen=True)
class Change:
    """In an error, so below zero is better."""

    size: float
    low: float
    high: float
    p_value: float

    @property
    def verdict(self) -> str:
        return "helps" if self.high < 0 else "hurts" if self.low > 0 else "cannot tell"


def change(after: Mistakes, before: Mistakes, among: int = 1, folds: bool = False) -> Change:
    """With an interval so wide that `among` of them all hold 95 times in 100."""
    by_unit = after.by_group(after.weights * after.differences(before))
    # As if one more image had changed each way, or a few alike answers would seem certain.
    spread = math.sqrt(by_unit @ by_unit + 2 * float(np.mean(after.weights**2)))
    # Folds train on each other, so a chance likeness of two images counts once for each of them.
    spread *= math.sqrt(2) if folds else 1
    size, freedom = float(by_unit.sum()), max(1, len(by_unit) - 1)
    reach = spread * float(scipy.special.stdtrit(freedom, 1 - SIGNIFICANCE / 2 / among))
    p_value = 2 * among * float(scipy.special.stdtr(freedom, -abs(size) / spread))
    return Change(size, max(-1.0, size - reach), min(1.0, size + reach), min(1.0, p_value))
