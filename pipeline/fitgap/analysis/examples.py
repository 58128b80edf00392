"""Chooses the images that the report shows."""

from collections import Counter

import numpy as np

from fitgap.analysis.study import StudyAnalysis
from fitgap.data.dataset import Dataset

# How many mistakes get a heatmap, and how many classes a typical right answer.
EXPLAINED_MISTAKES, EXPLAINED_CLASSES = 6, 30


def pick_varied(dataset: Dataset, rows: np.ndarray, count: int) -> list[int]:
    """Returns up to `count` positions in `rows`, which are ordered by priority.

    It takes only the first of each set of siblings or copies, and takes from each class in turn.
    """
    keys = np.where(dataset.has_siblings, dataset.split_keys, dataset.identities)[rows]
    _, first_positions = np.unique(keys, return_index=True)
    class_counts: Counter[int] = Counter()
    rank_in_class = {}
    for position in sorted(first_positions.tolist()):
        label = dataset.labels[rows[position]]
        class_counts[label] += 1
        rank_in_class[position] = class_counts[label]
    return sorted(rank_in_class, key=lambda position: rank_in_class[position])[:count]


def choose_examples(analysis: StudyAnalysis) -> list[int]:
    """Returns the rows of the worst mistakes, and of a typical right answer of each class."""
    test = analysis.test_predictions
    if not test:
        return []
    mistakes = test["row"][analysis.mistake_order]
    rows = mistakes[pick_varied(analysis.dataset, mistakes, EXPLAINED_MISTAKES)].tolist()

    folds = [trial.predictions("test")["row"] for trial in analysis.evaluation.trials]
    right = np.flatnonzero(test["predicted"] == test["label"])
    right = right[np.argsort(test["margin"][right], kind="stable")]
    for label in np.unique(test["label"][right])[:EXPLAINED_CLASSES]:
        candidates = test["row"][right[test["label"][right] == label]]
        # With `deliver: best`, each outer fold may be won by another study. If all studies take a
        # class from the same fold, its winner has the heatmap.
        in_fold = candidates[np.isin(candidates, folds[label % len(folds)])]
        candidates = in_fold if len(in_fold) else candidates
        rows.append(int(candidates[len(candidates) // 2]))
    return rows
