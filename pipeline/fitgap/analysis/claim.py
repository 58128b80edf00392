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
    # Their predictions for the images that the claim rests on, sorted by row. Empty with no claim.
    predictions: Arrays


def evaluate_study(
    study: StudyResults, copies: Copies, splits: Splits, outer_folds: list[Result] | None = None
) -> ScoredTestSet:
    """Compute a study's claim from its stored test predictions.

    If the study was itself chosen among others, `outer_folds` has each fold's own choice.
    """
    cross_validated = len(splits.test) == 0

    # 1. Take the test predictions of the selected ("delivered") model. With no test set, take
    # those of the outer folds, each of which repeated the selection without its own test images.
    if study.delivered is None:
        trials = []
    elif cross_validated:
        trials = outer_folds or study.outer_folds
    else:
        trials = [study.delivered]
    if not trials:
        return ScoredTestSet(None, trials, {})

    # 2. Leave out the images of which the model has seen a duplicate. Training does so already,
    # unless that would leave nothing, but the trials of earlier releases were scored on them.
    folds = []
    for trial in trials:
        test = trial.predictions("test")
        seen = trial.predictions("train")["row"] if cross_validated else splits.non_test
        folds.append(
            take_images(test, ~np.isin(test["row"], copies.to_leave_out(test["row"], seen)))
        )
    predictions = join_by_row(folds)
    images = len(predictions["row"])
    if not images:
        return ScoredTestSet(None, trials, {})

    # 3. Score them by the study's metric. The interval allows for groups of related images.
    scorer = Scorer(study.protocol.metric, copies.dataset.groups, cross_validated)
    held_out = copies.dataset.scorable(splits.non_test) if cross_validated else splits.test
    claim = Claim(
        metric=scorer.metric,
        # Rounded only so that the order of a sum cannot change the stored digits.
        error=estimate_error(scorer.mistakes(predictions)).rounded(),
        images=images,
        cross_validated=cross_validated,
        leaked_left_out=len(held_out) - images,
    )
    return ScoredTestSet(claim, trials, predictions)


def join_by_row(folds: Sequence[Arrays]) -> Arrays:
    """Concatenate the predictions of disjoint folds, and sort them by their row in the data set."""
    joined = {key: np.concatenate([fold[key] for fold in folds]) for key in folds[0]}
    return take_images(joined, np.argsort(joined["row"]))


def take_images(predictions: Arrays, index: np.ndarray) -> Arrays:
    """Index every array of the predictions with one mask or one array of positions."""
    return {key: values[index] for key, values in predictions.items()}
