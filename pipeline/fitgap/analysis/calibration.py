"""One temperature that makes a model's probabilities say how often it is right."""

import numpy as np
import scipy

MOST_SCORES_FITTED = 2_000_000


def log_probabilities(loss: str, scores: np.ndarray, temperature: float = 1) -> np.ndarray:
    """From stored scores (images, classes), as `learning.measures.probabilities` gives them."""
    scaled = scores.astype(np.float64) / temperature
    one_against_the_rest = loss == "logistic" and scores.shape[1] > 2
    return scipy.special.log_softmax(
        scipy.special.log_expit(scaled) if one_against_the_rest else scaled, 1
    )


def fitted_temperature(
    loss: str, scores: np.ndarray, labels: np.ndarray, balanced: bool = False
) -> float:
    """By the likelihood of held-out labels; if `balanced`, with each class counting equally."""
    step = 1 + scores.size // MOST_SCORES_FITTED
    scores, labels = scores[::step], labels[::step]
    weights = 1 / np.bincount(labels)[labels] if balanced else None
    # As in Platt's scaling: no mistake among a few images must not make a model certain.
    unseen = 1 / (len(labels) + 2)

    def surprise(log_temperature: float) -> float:
        logs = log_probabilities(loss, scores, np.exp(log_temperature))
        own = logs[np.arange(len(labels)), labels]
        others = (logs.sum(1) - own) / (logs.shape[1] - 1)
        return -float(np.average((1 - unseen) * own + unseen * others, weights=weights))

    return float(f"{np.exp(scipy.optimize.minimize_scalar(surprise, bounds=(-4, 4)).x):.4g}")
