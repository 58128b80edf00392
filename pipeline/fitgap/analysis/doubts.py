"""Which labels are wrong, from the scores of models that were not trained on their images.

The model is that a label is the true class or, with the chance `noise`, any other; and that the
true class follows the softmax of the scores at some temperature. Both numbers are fitted.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from fitgap.analysis.calibration import MOST_SCORES_FITTED
from fitgap.analysis.uncertainty import wilson

LEAST_NOISE, MOST_NOISE = 0.002, 0.4
# Published data sets have about this share of wrong labels, and any model is sometimes this sure.
USUAL_NOISE = 0.03
# A model that expects to err more often than this cannot tell its own mistakes from the labels'.
MOST_OWN_ERROR = 0.2
# Nor can one that disputes this share of what guessing would, however sure it is.
MOST_DISPUTED = 0.6
# A wrong label that is missed costs more than a look at a right one.
WORTH_A_LOOK = 1 / 3


@dataclass(frozen=True)
class Doubts:
    # For each image: the chance that its label is wrong, and the likeliest class.
    doubt: np.ndarray
    suggested: np.ndarray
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
    given, others = sharpened[own], scipy.special.logsumexp(np.where(own, -np.inf, sharpened), 1)
    total = np.logaddexp(given, others)
    return np.log1p(-noise) + given - total, np.log(noise / (own.shape[1] - 1)) + others - total


def _fitted(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    def surprise(numbers: np.ndarray) -> float:
        return -np.logaddexp(*_log_chances(scores, labels, *numbers)).mean()

    bounds = [(-5, 5), (LEAST_NOISE, MOST_NOISE)]
    return tuple(
        scipy.optimize.minimize(surprise, [0, USUAL_NOISE], method="L-BFGS-B", bounds=bounds).x
    )


def doubts(scores: np.ndarray, labels: np.ndarray, may_fit: np.ndarray) -> Doubts:
    """`scores` are (images, classes). Only the images that `may_fit` marks decide the model."""
    scores, rows = scores.astype(np.float64), np.flatnonzero(may_fit)
    rows = rows[:: 1 + len(rows) * scores.shape[1] // MOST_SCORES_FITTED]
    sharpness, noise = _fitted(scores[rows], labels[rows])
    right, wrong = _log_chances(scores, labels, sharpness, noise)
    doubt, suggested = scipy.special.expit(wrong - right), scores.argmax(1)
    sureness = scipy.special.softmax(np.exp(sharpness) * scores[rows], 1).max(1)
    disputed = (suggested != labels)[rows].mean() / (1 - 1 / scores.shape[1])
    can_tell = bool(1 - sureness.mean() <= MOST_OWN_ERROR and disputed <= MOST_DISPUTED)
    flagged = (doubt > WORTH_A_LOOK) & (suggested != labels) & can_tell
    many = wilson(float((flagged & (doubt > 0.5))[rows].mean()), len(rows))[0] > USUAL_NOISE
    return Doubts(doubt, suggested, flagged, can_tell, many)
