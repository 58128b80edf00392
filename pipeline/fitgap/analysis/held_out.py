"""What a trial's setting said of images that it was not trained on, and so its temperature."""

from collections.abc import Sequence

import numpy as np

from fitgap.analysis.calibration import fitted_temperature
from fitgap.analysis.choice import selection_role
from fitgap.config.params import Protocol
from fitgap.results import Result


def held_out(
    trial: Result, results: Sequence[Result], protocol: Protocol
) -> tuple[np.ndarray, np.ndarray] | None:
    """Scores and labels, never of its test images. None if format 1 stored them."""
    own = trial.trial
    role = "inner" if own.role == "outer" else selection_role(protocol)
    wanted = (role, own.setting, own.outer_fold, own.seed)
    alike = [
        one
        for one in results
        if (one.trial.role, one.trial.setting, one.trial.outer_fold, one.trial.seed) == wanted
    ]
    scores = [found for one in alike if (found := one.scores("validation")) is not None]
    if len(scores) < len(alike):
        return None
    labels = [one.predictions("validation")["label"] for one in alike]
    return np.concatenate(scores), np.concatenate(labels)


def temperature(trial: Result | None, results: Sequence[Result], protocol: Protocol) -> float:
    wanted = trial and protocol.calibrate and trial.recipe.gives_probabilities
    found = held_out(trial, results, protocol) if trial and wanted else None
    if not trial or not found:
        return 1.0
    return fitted_temperature(trial.recipe.loss, *found, bool(trial.recipe.class_weight))
