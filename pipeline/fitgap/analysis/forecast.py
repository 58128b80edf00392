"""The error with more images, from the errors with fewer. docs/diagnosis.md gives the method.

With f times the images, the error is today's times `1 - share + share * f ** -power`: a share of
it that images can win back, and how fast. A few points cannot pin both down, so every pair is
weighed by how well it fits them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fitgap.analysis.mistakes import Mistakes

FACTORS = (2, 4)
SHARES, POWERS = np.linspace(0.01, 0.99, 50), np.geomspace(0.1, 1.2, 40)
# Published curves have powers of about 0.2 to 0.7.
USUAL_POWER, POWER_SPREAD = 0.4, 0.45
# No real curve is exactly such a law. This share of the error, for each doubling, allows for that.
MISFIT = 0.035
RANGE, DRAWS = (0.05, 0.95), 4000


@dataclass(frozen=True)
class Forecast:
    factor: int
    error: float
    low: float
    high: float
    # The most that it is likely to win back.
    greatest_gain: float


def _law(factors: np.ndarray, shares: np.ndarray, powers: np.ndarray) -> np.ndarray:
    return 1 - shares[:, None] + shares[:, None] * factors ** -powers[:, None]


def forecasts(sizes: Sequence[int], curve: Sequence[Mistakes]) -> list[Forecast]:
    """`curve` holds the mistakes on the same images, for rising sizes."""
    *smaller, last = curve
    factors, errors = np.array(sizes[:-1]) / sizes[-1], np.array([one.error for one in smaller])
    rises = np.array([one.differences(last) for one in smaller])
    luck = np.array([last.by_group(last.weights * (one - last.weights @ one)) for one in rises])
    misfit = MISFIT * np.maximum(errors, last.weights.mean()) * np.log2(factors)
    covariance = luck @ luck.T + np.diag(misfit**2 + last.weights.mean() ** 2)

    shares, powers = (grid.ravel() for grid in np.meshgrid(SHARES, POWERS))
    misses = last.error * _law(factors, shares, powers) - errors
    surprise = (misses * np.linalg.solve(covariance, misses.T).T).sum(1)
    surprise += (np.log(powers / USUAL_POWER) / POWER_SPREAD) ** 2
    weights = np.exp((surprise.min() - surprise) / 2)

    random = np.random.default_rng(0)
    picks = random.choice(len(weights), DRAWS, p=weights / weights.sum())
    ahead = last.error * _law(np.array(FACTORS), shares[picks], powers[picks])
    # Today's error is itself only measured, even where it is zero.
    today = max(last.standard_error_of(last.wrong), float(last.weights.mean()))
    found = []
    for factor, own in zip(FACTORS, ahead.T, strict=True):
        drawn = own + random.normal(0, np.hypot(today, MISFIT * own * np.log2(factor)))
        low, high = np.quantile(drawn, RANGE).clip(0, 1).tolist()
        gain = last.error - float(np.quantile(own, RANGE[0]))
        found.append(Forecast(factor, float(np.median(own)), low, high, gain))
    return found


def neediest(mistakes: np.ndarray, images: np.ndarray, most: int = 3) -> list[int]:
    """The classes with the most of the error for each training image that they have."""
    need = mistakes / images.clip(1)
    ranked = np.argsort(-need, kind="stable")[:most]
    return [int(at) for at in ranked if need[at] > mistakes.sum() / images.sum()]
