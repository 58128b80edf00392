"""Which labels are wrong, from the scores of models that were not trained on their images.

The model is that a label is the true class or, with the chance `noise`, any other; and that the
true class follows the softmax of the scores at some temperature. Both numbers are fitted.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

LEAST_NOISE, MOST_NOISE = 0.002, 0.4
# Published data sets have about this share of wrong labels, and any model is sometimes this sure.
USUAL_NOISE = 0.03
# Twice the log-likelihood ratio that chance passes one time in a hundred, on one side.
CLEAR = 5.4
# A model that expects to err more often than this cannot tell its own mistakes from the labels'.
MOST_OWN_ERROR = 0.2
# Nor can one that disputes this share of what guessing would, however sure it is.
MOST_DISPUTED = 0.6
MOST_SCORES_FITTED = 2_000_000


@dataclass(frozen=True)
class Doubts:
    # For each image: the chance that its label is wrong, and the likeliest class.
    doubt: np.ndarray
    suggested: np.ndarray
    # Whether another class is likelier than not, even given the label.
    flagged: np.ndarray
    can_tell: bool
    # Whether clearly more are wrong than is usual.
    many: bool


def _log_chances(
    scores: np.ndarray, labels: np.ndarray, sharpness: float, noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """Of each label and its being right, and of that label and its being wrong."""
    sharpened = np.exp(sharpness) * scores
    own = np.arange(scores.shape[1]) == labels[:, None]
    given, others = sharpened[own], special.logsumexp(np.where(own, -np.inf, sharpened), 1)
    total = np.logaddexp(given, others)
    return np.log1p(-noise) + given - total, np.log(noise / (own.shape[1] - 1)) + others - total


def _fit(scores: np.ndarray, labels: np.ndarray, most_noise: float) -> optimize.OptimizeResult:
    def surprise(numbers: np.ndarray) -> float:
        return -np.logaddexp(*_log_chances(scores, labels, *numbers)).mean()

    bounds = [(-5, 5), (LEAST_NOISE, most_noise)]
    return optimize.minimize(surprise, [0, USUAL_NOISE / 2], method="L-BFGS-B", bounds=bounds)


def doubts(scores: np.ndarray, labels: np.ndarray, may_fit: np.ndarray) -> Doubts:
    """`scores` are (images, classes). Only the images that `may_fit` marks decide the model."""
    scores = scores.astype(np.float64)
    rows = np.flatnonzero(may_fit)
    rows = rows[:: 1 + len(rows) * scores.shape[1] // MOST_SCORES_FITTED]
    free, usual = (_fit(scores[rows], labels[rows], most) for most in (MOST_NOISE, USUAL_NOISE))
    right, wrong = _log_chances(scores, labels, *free.x)
    doubt, suggested = special.expit(wrong - right), scores.argmax(1)
    sureness = special.softmax(np.exp(free.x[0]) * scores[rows], 1).max(1)
    disputed = (suggested != labels)[rows].mean() / (1 - 1 / scores.shape[1])
    can_tell = bool(1 - sureness.mean() <= MOST_OWN_ERROR and disputed <= MOST_DISPUTED)
    many = can_tell and bool(2 * len(rows) * (usual.fun - free.fun) > CLEAR)
    flagged = (doubt > 0.5) & (suggested != labels) & can_tell
    return Doubts(doubt, suggested, flagged, can_tell, many)
