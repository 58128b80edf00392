"""Whether something that should not matter gives the label away."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.uncertainty import interval

# Even the far end of a cue's interval must lie this far below the majority class's error.
CLEARLY_BELOW = 0.85


@dataclass(frozen=True)
class Cue:
    # (images, numbers).
    values: np.ndarray
    # It is a shortcut if its error is at most this share of the majority class's.
    at_most: float


@dataclass(frozen=True)
class Shortcut:
    cue: str
    # Both are balanced, so that a rare class counts.
    error: float
    majority_error: float


def _out_of_fold(values: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    from sklearn.tree import DecisionTreeClassifier

    said, classes = np.empty_like(labels), len(np.unique(labels))
    for held in (folds == fold for fold in np.unique(folds)):
        tree = DecisionTreeClassifier(
            max_leaf_nodes=4 * classes, min_samples_leaf=3, class_weight="balanced", random_state=0
        )
        said[held] = tree.fit(values[~held], labels[~held]).predict(values[held])
    return said


def shortcuts(
    cues: Mapping[str, Cue], labels: np.ndarray, folds: np.ndarray, groups: np.ndarray | None
) -> list[Shortcut]:
    """The plainest first."""
    if len(np.unique(folds)) < 2 or len(np.unique(labels)) < 2:
        return []
    majority, found = 1 - 1 / len(np.unique(labels)), []
    for name, cue in cues.items():
        said = _out_of_fold(cue.values, labels, folds)
        mistakes = Mistakes.of(labels, said, balanced=True, groups=groups)
        is_low = mistakes.error <= cue.at_most * majority
        if is_low and interval(mistakes)[1] <= CLEARLY_BELOW * majority:
            found.append(Shortcut(name, mistakes.error, majority))
    return sorted(found, key=lambda one: one.error)
