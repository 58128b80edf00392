"""Model selection: groups a study's trials into settings, and picks the winner on validation.

A setting is one point of the sweep, with a trial for each seed and fold. Settings compete only if
they solve the same problem, which is the same train_size, label_noise and dimensions.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fitgap.analysis.uncertainty import (
    DECIMALS,
    ROUNDING_ERROR,
    Estimate,
    Mistakes,
    estimate_error,
)
from fitgap.config.params import Protocol
from fitgap.config.recipe import Recipe
from fitgap.results import Arrays, Result

# A recipe's values for `PROBLEM_KEYS`.
Problem = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Scorer:
    """Turns predictions into `Mistakes`, weighted by a metric."""

    # "error" or "balanced_error".
    metric: str
    # The group of each image in the data set. Groups widen intervals, and change no error.
    groups: np.ndarray | None = None
    # Whether it scores the outer folds of nested cross-validation, which widens intervals too.
    cross_validated: bool = False

    def mistakes(self, predictions: Arrays) -> Mistakes:
        rows = predictions["row"]
        mistakes = Mistakes.of(
            predictions["label"],
            predictions["predicted"],
            balanced=self.metric == "balanced_error",
            rows=rows,
            groups=None if self.groups is None else self.groups[rows],
        )
        return replace(mistakes, cross_validated=self.cross_validated)

    def mistakes_per_trial(self, trials: Sequence[Arrays]) -> list[Mistakes]:
        """Score several seeds or folds, weighted so that `Mistakes.mean` can merge them."""
        per_trial = [self.mistakes(predictions) for predictions in trials]
        if self.metric != "balanced_error":
            return per_trial
        # Balance the classes over all folds together, since one fold may lack a class.
        counts = np.bincount(np.concatenate([predictions["label"] for predictions in trials]))
        class_weight = len(trials) / np.count_nonzero(counts)
        return [
            replace(mistakes, weights=class_weight / counts[predictions["label"]])
            for mistakes, predictions in zip(per_trial, trials, strict=True)
        ]

    def mean_mistakes(self, trials: Sequence[Arrays]) -> Mistakes:
        """Score several seeds or folds as one model."""
        return Mistakes.mean(self.mistakes_per_trial(trials))


@dataclass(frozen=True)
class Candidate:
    """All that selection may know of a setting. It holds no test result."""

    mistakes: Mistakes
    loss: float
    # Losses can be compared only if they are of the same kind.
    loss_kind: Hashable
    weight_decay: float
    parameters: int


def select(candidates: Sequence[Candidate], rule: str) -> int:
    """Return the index of the winner under a `select` rule of params.yaml.

    Ties go to the stronger decay, then to the smaller model, then to the first.
    """
    errors = [candidate.mistakes.error for candidate in candidates]
    order = sorted(
        range(len(candidates)),
        key=lambda index: (-candidates[index].weight_decay, candidates[index].parameters),
    )
    lowest_error = min(errors)
    best = next(index for index in order if errors[index] <= lowest_error + ROUNDING_ERROR)
    if rule == "error":
        return best

    close = []
    for index in order:
        margin = candidates[index].mistakes.paired_standard_error(candidates[best].mistakes)
        # A single extra mistake lies at exactly one standard error, and counts as close.
        if errors[index] <= lowest_error + margin + ROUNDING_ERROR:
            close.append(index)
    if rule == "one_standard_error":
        return close[0]

    if len({candidates[index].loss_kind for index in close}) == 1:
        return min(close, key=lambda index: candidates[index].loss)
    strongest_decay = candidates[close[0]].weight_decay
    strongest = [index for index in close if candidates[index].weight_decay == strongest_decay]
    return min(strongest, key=lambda index: round(errors[index], DECIMALS))


class Setting:
    """One point of a sweep, with its trials for all seeds and folds."""

    def __init__(self, results: list[Result], scorer: Scorer) -> None:
        self.results = results
        self.scorer = scorer
        self._mistakes: dict[str, Mistakes] = {}
        self._estimates: dict[str, Estimate] = {}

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
        """Return a stored measure, such as "train_loss", for each trial."""
        return np.array([result.measure(measure) for result in self.results])

    def mean(self, measure: str) -> float:
        """Return the mean of a stored measure over the trials."""
        if measure == "validation_balanced_error" and len(self.results) > 1 and not self.diverged:
            # A fold's own balanced error ignores the classes that the fold lacks.
            return self.validation_error
        return float(self.values(measure).mean())

    def standard_deviation(self, measure: str) -> float:
        """Return a measure's standard deviation over the trials, or NaN for a single trial."""
        if len(self.results) == 1:
            return math.nan
        return float(self.values(measure).std(ddof=1))

    def mistakes(self, split: str) -> Mistakes:
        """Return the mistakes on a split, averaged over the trials."""
        if split == "validation":
            return self.validation.mistakes
        if split not in self._mistakes:
            predictions = [result.predictions(split) for result in self.results]
            self._mistakes[split] = self.scorer.mean_mistakes(predictions)
        return self._mistakes[split]

    def estimate(self, split: str) -> Estimate:
        """Return the error on a split, with its 95% interval."""
        if split not in self._estimates:
            self._estimates[split] = estimate_error(self.mistakes(split))
        return self._estimates[split]

    @property
    def validation_error(self) -> float:
        """The error that settings, cures and studies are chosen by.

        It is by the scorer's metric, and averaged over all seeds and folds.
        """
        return self.validation.mistakes.error

    @cached_property
    def validation(self) -> Candidate:
        trials = [result.predictions("validation") for result in self.results]
        per_trial = self.scorer.mistakes_per_trial(trials)
        losses = [
            mistakes.weights @ predictions["loss"]
            for mistakes, predictions in zip(per_trial, trials, strict=True)
        ]
        return Candidate(
            mistakes=Mistakes.mean(per_trial),
            loss=float(np.mean(losses)),
            loss_kind=self.recipe.loss,
            weight_decay=self.recipe.weight_decay,
            parameters=self.results[0].parameters,
        )


def selection_role(protocol: Protocol) -> str:
    """Return the role of the trials whose validation results pick the winner."""
    return "fold" if protocol.cross_validates else "holdout"


def group_settings(results: Iterable[Result], scorer: Scorer) -> dict[Problem, list[Setting]]:
    """Group trials of one role into settings, and the settings by their problem."""
    grouped: dict[Problem, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        grouped[result.trial.problem][result.trial.setting].append(result)
    return {
        problem: [Setting(trials, scorer) for trials in settings.values()]
        for problem, settings in grouped.items()
    }


def best_setting(
    settings: Sequence[Setting], rule: str, barred: Collection[str] = ()
) -> Setting | None:
    """Return the winner, or None if every setting diverged or has its id in `barred`."""
    eligible = [
        setting for setting in settings if not setting.diverged and setting.id not in barred
    ]
    if not eligible:
        return None
    return eligible[select([setting.validation for setting in eligible], rule)]


def diverged_settings(results: Iterable[Result]) -> set[str]:
    """Return the ids of the settings that cannot win, because one of their trials diverged."""
    return {
        result.trial.setting
        for result in results
        if result.diverged and result.trial.role in ("holdout", "fold")
    }


def delivered_problem(problems: Iterable[Problem]) -> Problem:
    """Return the problem with the most data, then the least noise, then the most dimensions."""

    def rank(problem: Problem) -> tuple[float, float, float]:
        train_size, label_noise, dimensions = problem
        return train_size or math.inf, -label_noise, dimensions or math.inf

    return max(problems, key=rank)


def delivered_trial(results: Sequence[Result], protocol: Protocol, scorer: Scorer) -> Result | None:
    """Return the trial to deliver: the winner's refit, or else its first seed on the plain split.

    The first seed is taken and not the best one, whose validation error is partly luck.
    """
    role = selection_role(protocol)
    problems = group_settings([result for result in results if result.trial.role == role], scorer)
    settings = problems[delivered_problem(problems)]
    winner = best_setting(settings, protocol.select, diverged_settings(results))
    if winner is None:
        return None
    for role in ("refit", "holdout"):
        for result in results:
            trial = result.trial
            if trial.role == role and trial.setting == winner.id and not result.diverged:
                return result
    return None
