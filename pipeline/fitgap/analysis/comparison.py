"""Models against each other."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from fitgap.analysis.choice import Judge, Setting, selection_role
from fitgap.analysis.promotion import Duel as Comparison
from fitgap.analysis.promotion import Outcome, decide
from fitgap.results import Result, StudyResults

__all__ = ["Comparison", "Outcome", "best_study", "decide"]


def _trials(study: StudyResults, role: str) -> list[Result]:
    wanted = (role, study.model().trial.setting)
    return [each for each in study.results if (each.trial.role, each.trial.setting) == wanted]


def best_study(studies: Sequence[StudyResults]) -> StudyResults:
    """Return the study with the lowest validation error. Ties go to the lower loss."""
    trained = [study for study in studies if study.delivered]
    ungrouped: Any = SimpleNamespace(groups=None)
    balanced = all(study.protocol.metric == "balanced_error" for study in trained)
    judge = Judge(ungrouped, "balanced_error" if balanced else "error")
    role = "fold" if all(study.protocol.folds for study in trained) else "holdout"

    def rank(study: StudyResults) -> tuple[float, float]:
        trials = _trials(study, role) if study.delivered else []
        if not trials or not all(trial.predictions("validation") for trial in trials):
            return math.inf, math.inf
        evidence = _trials(study, selection_role(study.protocol))
        loss = Setting(evidence, Judge(ungrouped, study.protocol.metric)).validation.loss
        return round(Setting(trials, judge).mistakes("validation").error, 12), loss

    return min(studies, key=rank)
