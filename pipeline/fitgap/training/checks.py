"""Trials that test the data, not a setting: the delivered one again, on other splits."""

import numpy as np

from fitgap.data import splitting
from fitgap.data.dataset import TEST
from fitgap.data.splitting import NO_ROWS, Splits
from fitgap.results import Result, Role
from fitgap.training.plan import Planned, Planner

FOLDS = 5
FEWEST_TO_DOUBT = 20


def _with_siblings_ignored(planner: Planner, delivered: Result) -> list[Splits]:
    """The split that would have been made without them, to show what they were worth."""
    dataset, split = planner.dataset, planner.split
    if not dataset.apart or not dataset.siblings_matter or TEST in dataset.given:
        return []
    splits = splitting.holdout_split(dataset.apart, split)
    if planner.nested:
        folds = splitting.folds(dataset.apart, splits, planner.protocol.folds or FOLDS, split)
        return [Splits(fold.train, NO_ROWS, fold.validation) for fold in folds]
    refitted = delivered.trial.role == "refit"
    return [Splits(splits.non_test if refitted else splits.train, NO_ROWS, splits.test)]


def _each_held_out(planner: Planner, delivered: Result) -> list[Splits]:
    """So that a model which has not seen it judges every label. Only solving is that cheap."""
    dataset, within = planner.dataset, Splits(planner.splits.non_test, NO_ROWS, NO_ROWS)
    wanted = dataset.is_user_data and delivered.recipe.optimizer == "exact"
    enough = len(np.unique(dataset.split_keys[within.train])) >= FEWEST_TO_DOUBT
    if planner.protocol.folds or not wanted or not enough:
        return []
    return splitting.folds(dataset, within, FOLDS, planner.split)


def plan(planner: Planner, delivered: Result | None) -> list[Planned]:
    # A study that withholds images or spoils labels is about that, and not about these data.
    if delivered is None or delivered.recipe.train_size or delivered.recipe.label_noise:
        return []
    recipe, seed = delivered.recipe, delivered.trial.seed
    last_epoch = int(delivered.measure("epoch")) if recipe.early_stopping else None
    resamples: dict[Role, list[Splits]] = {
        "mixed": _with_siblings_ignored(planner, delivered),
        "doubt": _each_held_out(planner, delivered),
    }
    return [
        planner.trial(recipe, role, splits, seed, fold, None, last_epoch)
        for role, own in resamples.items()
        for fold, splits in enumerate(own)
    ]
