"""The claim: the error that a study's final, selected model can be expected to make on new images.

`evaluate_study` computes it, and nothing else does. The console, the report, MLflow, the promotion
check (`fitgap gate`) and the Python interface all show the same `Claim`. docs/methods/claim.md
explains it for users.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fitgap.analysis.selection import Scorer
from fitgap.analysis.uncertainty import Estimate, estimate_error
from fitgap.data.leaks import Copies
from fitgap.data.splitting import Splits
from fitgap.results import Arrays, Result, StudyResults

# Leaks matter once they reach this share of a split's images.
NOTABLE_LEAK_SHARE = 0.01


@dataclass(frozen=True)
class Claim:
    """An error on images that neither training nor selection has seen."""

    # "error" or "balanced_error".
    metric: str
    # With its 95% interval.
    error: Estimate
    # The number of images that it is measured on.
    images: int
    # Whether they come from nested cross-validation, because there is no test set.
    cross_validated: bool
    # Test images that do not count, because the model has seen an exact or near duplicate.
    leaked_left_out: int


@dataclass(frozen=True, eq=False)
class ScoredTestSet:
    """A claim, and the test predictions behind it."""

    # None if training diverged, or if every test image has leaked.
    claim: Claim | None
    # The trials that were tested.
    trials: list[Result]
    # Their predictions for every test image, sorted by row. Empty if training diverged.
    predictions: Arrays
    # Masks over `predictions`: the images that have leaked, and those that count in the claim.
    leaked: np.ndarray
    claimed: np.ndarray


def evaluate_study(study: StudyResults, copies: Copies, splits: Splits) -> ScoredTestSet:
    """Compute a study's claim from its stored test predictions."""
    cross_validated = len(splits.test) == 0

    # 1. Take the test predictions of the selected ("delivered") model. With no test set, take
    # those of the outer folds, each of which repeated the selection without its own test images.
    if study.delivered is None:
        trials = []
    elif cross_validated:
        trials = study.outer_folds
    else:
        trials = [study.delivered]
    if not trials:
        no_images = np.zeros(0, bool)
        return ScoredTestSet(None, trials, {}, leaked=no_images, claimed=no_images)
    predictions = join_by_row([trial.predictions("test") for trial in trials])

    # 2. Find the test images of which the model has seen an exact or near duplicate.
    leaked = np.zeros(len(predictions["row"]), bool)
    for trial in trials:
        seen = trial.predictions("train")["row"] if cross_validated else splits.non_test
        leaked_rows, _seen_rows = copies.leaks(trial.predictions("test")["row"], seen).T
        leaked |= np.isin(predictions["row"], leaked_rows)

    # 3. Leave them out. A built-in data set with its published split keeps a few leaks, so that
    # its error can be compared with other people's. A search for siblings redraws that split.
    is_benchmark = not copies.dataset.is_user_data and not copies.siblings_searched
    if is_benchmark and leaked.sum() < NOTABLE_LEAK_SHARE * len(leaked):
        claimed = np.ones_like(leaked)
    else:
        claimed = ~leaked
    if not claimed.any():
        return ScoredTestSet(None, trials, predictions, leaked, claimed)

    # 4. Score the rest by the study's metric. The interval allows for groups of related images.
    scorer = Scorer(study.protocol.metric, copies.dataset.groups)
    mistakes = scorer.mistakes(take_images(predictions, claimed))
    claim = Claim(
        metric=scorer.metric,
        # Rounded only so that the order of a sum cannot change the stored digits.
        error=estimate_error(mistakes).rounded(),
        images=int(claimed.sum()),
        cross_validated=cross_validated,
        leaked_left_out=int((~claimed).sum()),
    )
    return ScoredTestSet(claim, trials, predictions, leaked, claimed)


def join_by_row(folds: Sequence[Arrays]) -> Arrays:
    """Concatenate the predictions of disjoint folds, and sort them by their row in the data set."""
    joined = {key: np.concatenate([fold[key] for fold in folds]) for key in folds[0]}
    return take_images(joined, np.argsort(joined["row"]))


def take_images(predictions: Arrays, index: np.ndarray) -> Arrays:
    """Index every array of the predictions with one mask or one array of positions."""
    return {key: values[index] for key, values in predictions.items()}
