"""The studies of one project against each other."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import TypeVar

import numpy as np

from fitgap.analysis.claim import join_by_row, take_images
from fitgap.analysis.selection import Scorer, Setting, selection_role
from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.uncertainty import DECIMALS, Mistakes, PairedTest, paired_test
from fitgap.data.splitting import NO_ROWS
from fitgap.results import Result, StudyResults

# With more studies than this, each is compared only with the first.
MAX_STUDIES_FOR_ALL_PAIRS = 5

T = TypeVar("T")


@dataclass(frozen=True)
class StudyPair:
    """Two studies' errors on the same images."""

    first: str
    second: str
    first_error: float
    second_error: float
    metric: str
    # Corrected for the number of comparisons.
    test: PairedTest


class StudyRanking:
    """The studies' delivered settings, scored on the same validation images by the same metric.

    It uses the folds if every study has folds, and the balanced error if every study does. With
    `outer_fold`, it repeats the choice on that fold's inner folds, without its test images.
    """

    def __init__(
        self,
        studies: Sequence[StudyResults],
        groups: np.ndarray | None = None,
        outer_fold: int | None = None,
    ) -> None:
        self.studies, self.outer_fold = studies, outer_fold
        trained = [study for study in studies if study.delivered]
        all_balanced = all(study.protocol.metric == "balanced_error" for study in trained)
        self.metric = "balanced_error" if all_balanced else "error"
        role = "fold" if all(study.protocol.folds for study in trained) else "holdout"
        scorer = Scorer(self.metric, groups)

        # By study name. A study is missing if it has no model, or no such validation images.
        validated = {}
        for study in trained:
            trials = [trial.predictions("validation") for trial in self._winners(study, role)]
            if trials and all(trials):
                validated[study.name] = trials
        # Studies with different folds can leave out different images as leaks.
        rows = [join_by_row(trials)["row"] for trials in validated.values()]
        shared = reduce(np.intersect1d, rows) if rows else NO_ROWS
        self.mistakes: dict[str, Mistakes] = {}
        for name, trials in validated.items():
            trials = [take_images(trial, np.isin(trial["row"], shared)) for trial in trials]
            if trials := [trial for trial in trials if len(trial["row"])]:
                self.mistakes[name] = scorer.mean_mistakes(trials)

    def _winners(self, study: StudyResults, role: str) -> list[Result]:
        """Return the trials that validate a study's chosen setting."""
        chosen = study.require_delivered()
        if self.outer_fold is not None:
            chosen, role = study.outer_folds[self.outer_fold], "inner"
        wanted = (role, chosen.trial.setting, self.outer_fold)
        return [
            result
            for result in study.results
            if (result.trial.role, result.trial.setting, result.trial.outer_fold) == wanted
        ]

    @cached_property
    def best(self) -> StudyResults:
        """The study with the lowest error. A tie goes to the lower loss, then to the first."""
        errors = {name: round(mistakes.error, DECIMALS) for name, mistakes in self.mistakes.items()}
        if not errors:
            return self.studies[0]
        tied = [study for study in self.studies if errors.get(study.name) == min(errors.values())]
        return tied[0] if len(tied) == 1 else min(tied, key=self._validation_loss)

    def _validation_loss(self, study: StudyResults) -> float:
        trials = self._winners(study, selection_role(study.protocol))
        return Setting(trials, Scorer(study.protocol.metric)).validation.loss


def best_study(studies: Sequence[StudyResults]) -> StudyResults:
    """Return the study that `deliver: best` picks. It needs all trials, but not the data."""
    return StudyRanking(studies).best


def choose_within_outer_folds(
    studies: Sequence[StudyResults], best: StudyResults
) -> dict[Result, StudyResults]:
    """Return the trial, with its study, that `deliver: best` would pick in each outer fold.

    With no test set, `best` won on all the images, so its own outer folds would flatter it.
    """

    def test_rows(study: StudyResults) -> list[list[int]]:
        return [trial.predictions("test")["row"].tolist() for trial in study.outer_folds]

    rivals = [study for study in studies if study.delivered and test_rows(study) == test_rows(best)]
    winners = [StudyRanking(rivals, outer_fold=fold).best for fold in range(len(best.outer_folds))]
    return {study.outer_folds[fold]: study for fold, study in enumerate(winners)}


def _pairs(studies: Sequence[T]) -> list[tuple[T, T]]:
    if len(studies) > MAX_STUDIES_FOR_ALL_PAIRS:
        return [(studies[0], other) for other in studies[1:]]
    return list(itertools.combinations(studies, 2))


def compare_on_test(analyses: Sequence[StudyAnalysis]) -> tuple[StudyPair, ...]:
    """Test the studies in pairs, on the images that both claims rest on. No choice may use this."""
    pairs = _pairs([analysis for analysis in analyses if analysis.claim])
    results = []
    for first, second in pairs:
        first_test, second_test = first.test_predictions, second.test_predictions
        first_shared = np.isin(first_test["row"], second_test["row"])
        second_shared = np.isin(second_test["row"], first_test["row"])
        if not first_shared.any():
            continue
        metric = "balanced_error" if first.balanced and second.balanced else "error"
        scorer = Scorer(metric, first.dataset.groups)
        first_mistakes = scorer.mistakes(take_images(first_test, first_shared))
        second_mistakes = scorer.mistakes(take_images(second_test, second_shared))
        pair = StudyPair(
            first=first.name,
            second=second.name,
            first_error=first_mistakes.error,
            second_error=second_mistakes.error,
            metric=metric,
            test=paired_test(first_mistakes, second_mistakes).corrected(len(pairs)),
        )
        results.append(pair)
    return tuple(results)
