"""The cure that leaves out doubtful labels.

A split's training images are screened by models that saw only other training images. Models that
had seen its validation labels would drop just the images that disagree with them.
"""

from collections.abc import Sequence

import numpy as np

from fitgap.analysis.doubts import doubts
from fitgap.data import splitting
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import NO_ROWS, Splits
from fitgap.results import Result
from fitgap.training.checks import FEWEST_TO_DOUBT
from fitgap.training.plan import Planned, Planner

FOLDS = 3
# Fewer could not move an error measurably.
LEAST_SHARE = 0.01


def flagged(dataset: Dataset, judges: Sequence[Result]) -> np.ndarray:
    """Those of their validation rows whose labels look wrong."""
    scored = [(one, own) for one in judges if (own := one.scores("validation")) is not None]
    if not scored:
        return NO_ROWS
    rows = np.concatenate([one.predictions("validation")["row"] for one, _ in scored])
    scores, labels = np.concatenate([own for _, own in scored]), dataset.labels[rows]
    if judges[0].recipe.class_weight == "adjusted":
        scores = scores + np.log(np.bincount(labels, minlength=scores.shape[1]).clip(1))
    found = doubts(scores, labels, np.ones(len(rows), bool)).flagged
    # A whole class that looks wrong is only too rare to learn.
    return rows[found & np.isin(labels, labels[~found])]


def applies(dataset: Dataset, judges: Sequence[Result]) -> bool:
    """Made-up noise and a published benchmark's labels are not the user's to mend."""
    recipe, sound = judges[0].recipe, [one for one in judges if not one.diverged]
    if not sound or not dataset.is_user_data or recipe.label_noise or recipe.train_size:
        return False
    judged = sum(len(one.predictions("validation")["row"]) for one in sound)
    trained = sound[0].predictions("train")["row"]
    enough = len(np.unique(dataset.split_keys[trained])) >= FEWEST_TO_DOUBT
    return enough and len(flagged(dataset, sound)) >= LEAST_SHARE * judged


def screening(planner: Planner, winner: Result, splits: Splits, fold: int | None) -> list[Planned]:
    within = Splits(splits.train, NO_ROWS, NO_ROWS)
    inner = splitting.folds(planner.dataset, within, FOLDS, planner.split)
    return [planner.trial(winner.recipe, "screen", own, winner.trial.seed, fold) for own in inner]
