"""Groups a study's results into settings, and finds each problem's winner."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.selection import Candidate, select
from fitgap.config.params import Protocol
from fitgap.config.recipe import Recipe
from fitgap.data.dataset import Dataset
from fitgap.results import Arrays, Result

Problem = tuple[Any, ...]


@dataclass(frozen=True)
class Judge:
    """Scores predictions by a study's metric."""

    dataset: Dataset
    metric: str

    def mistakes(self, predictions: Arrays) -> Mistakes:
        rows, groups = predictions["row"], self.dataset.groups
        return Mistakes.of(
            predictions["label"],
            predictions["predicted"],
            balanced=self.metric == "balanced_error",
            rows=rows,
            groups=None if groups is None else groups[rows],
        )

    def pooled(self, trials: Sequence[Arrays]) -> list[Mistakes]:
        """For `Mistakes.mean`. Classes are balanced over all folds, since one may lack a class."""
        each = [self.mistakes(one) for one in trials]
        if self.metric != "balanced_error":
            return each
        counts = np.bincount(np.concatenate([one["label"] for one in trials]))
        share = len(trials) / np.count_nonzero(counts)
        pairs = zip(each, trials, strict=True)
        return [replace(own, weights=share / counts[one["label"]]) for own, one in pairs]


@dataclass(frozen=True, eq=False)
class Setting:
    """One point of a sweep, with its trials in one role: over all seeds and folds."""

    results: list[Result]
    judge: Judge

    @property
    def id(self) -> str:
        return self.results[0].trial.setting

    @property
    def recipe(self) -> Recipe:
        return self.results[0].recipe

    @property
    def diverged(self) -> bool:
        return any(result.diverged for result in self.results)

    def values(self, measure: str) -> np.ndarray:
        return np.array([result.measure(measure) for result in self.results])

    def mean(self, measure: str) -> float:
        """A balanced error on validation is that of all folds pooled."""
        if measure == "validation_balanced_error" and len(self.results) > 1 and not self.diverged:
            return self.validation.mistakes.error
        return float(self.values(measure).mean())

    def mistakes(self, side: str) -> Mistakes:
        return Mistakes.mean(self.judge.pooled([one.predictions(side) for one in self.results]))

    @cached_property
    def validation(self) -> Candidate:
        predictions = [result.predictions("validation") for result in self.results]
        mistakes = self.judge.pooled(predictions)
        losses = [one.weights @ own["loss"] for one, own in zip(mistakes, predictions, strict=True)]
        return Candidate(
            mistakes=Mistakes.mean(mistakes),
            loss=float(np.mean(losses)),
            loss_kind=self.recipe.loss,
            weight_decay=self.recipe.weight_decay,
            parameters=self.results[0].parameters,
        )


def selection_role(protocol: Protocol) -> str:
    return "fold" if protocol.cross_validates else "holdout"


def by_problem(results: Iterable[Result], judge: Judge) -> dict[Problem, list[Setting]]:
    grouped: dict[Problem, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        grouped[result.trial.problem][result.trial.setting].append(result)
    return {
        problem: [Setting(trials, judge) for trials in settings.values()]
        for problem, settings in grouped.items()
    }


def winner(settings: Sequence[Setting], rule: str, barred: Iterable[str] = ()) -> Setting | None:
    """None if every setting has a trial that diverged."""
    sound = [one for one in settings if not one.diverged and one.id not in barred]
    return sound[select([one.validation for one in sound], rule)] if sound else None


def diverged_settings(results: Iterable[Result]) -> set[str]:
    """Those barred from winning: a setting that diverged on the plain split has no model."""
    before_choice = (result for result in results if result.trial.role in ("holdout", "fold"))
    return {result.trial.setting for result in before_choice if result.diverged}


def delivered_problem(problems: Iterable[Problem]) -> Problem:
    """The most data, the least noise and the most dimensions."""

    def richness(problem: Problem) -> tuple[float, float, float]:
        train_size, label_noise, dimensions = problem
        return train_size or math.inf, -label_noise, dimensions or math.inf

    return max(problems, key=richness)


def delivered(results: Sequence[Result], protocol: Protocol, judge: Judge) -> Result | None:
    """The winner's refit, or else its first seed on the plain split: never the luckiest."""
    evidence = (one for one in results if one.trial.role == selection_role(protocol))
    problems = by_problem(evidence, judge)
    settings = problems[delivered_problem(problems)]
    best = winner(settings, protocol.select, diverged_settings(results))
    sound = [one for one in results if best and one.trial.setting == best.id and not one.diverged]
    in_order = (one for role in ("refit", "holdout") for one in sound if one.trial.role == role)
    return next(in_order, None)
