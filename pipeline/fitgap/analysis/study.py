"""One study's results, read for the report: winners, the delivered model, and its errors."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from fitgap.analysis import choice, classes, held_out
from fitgap.analysis.calibration import log_probabilities
from fitgap.analysis.choice import Judge, Setting
from fitgap.analysis.cures import CURES
from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.uncertainty import interval
from fitgap.config.recipe import PROBLEM_KEYS, Recipe
from fitgap.data.dataset import Dataset
from fitgap.data.leaks import Copies
from fitgap.data.splitting import Splits
from fitgap.errors import UserError
from fitgap.results import Arrays, Result, StudyResults

# From this share of a side's images, leaks are told beside the verdict.
ALARMING_SHARE = 0.01


def _agree(one: Recipe, other: Recipe, keys: Iterable[str]) -> bool:
    return all(getattr(one, key) == getattr(other, key) for key in keys)


class StudyAnalysis:
    def __init__(
        self,
        stored: StudyResults,
        dataset: Dataset,
        splits: Splits,
        copies: Copies | None = None,
        positive: str | None = None,
    ) -> None:
        if stored.data_digest != dataset.digest:
            raise UserError(f"models/{stored.name} was trained on other data. Run dvc repro.")
        self.stored, self.dataset, self.splits = stored, dataset, splits
        self.copies = copies or Copies(dataset, np.empty((0, 2), np.uint64))
        self.positive = dataset.positive_class(positive)
        self.name, self.protocol, self.swept = stored.name, stored.protocol, stored.swept
        self.judge = Judge(dataset, self.protocol.metric)
        self.balanced = self.protocol.metric == "balanced_error"
        self.metric_words = self.protocol.metric.replace("_", " ")
        self.loss_measure = "balanced_loss" if self.balanced else "loss"
        self.delivered = stored.delivered
        self._temperatures = {stored.delivered: stored.temperature}
        self.nested = not len(splits.test)
        self.barred = choice.diverged_settings(stored.results)

        problems = choice.by_problem(self.in_role(choice.selection_role(self.protocol)), self.judge)
        self.settings = [setting for settings in problems.values() for setting in settings]
        self.winners = {problem: self.best_of(settings) for problem, settings in problems.items()}
        self.chosen = self.winners[choice.delivered_problem(problems)]
        self.contenders = len(problems[choice.delivered_problem(problems)])

    def checks(self, role: str) -> list[Result]:
        return [one for one in self.stored.checks if one.trial.role == role and not one.diverged]

    @cached_property
    def side_names(self) -> np.ndarray:
        """For each image of the data set."""
        names = np.full(len(self.dataset), "dropped", object)
        for name, rows in self.splits.by_name().items():
            names[rows] = name
        return names

    def side_in_words(self, row: int) -> str:
        """With no test set, every image takes its turn on each side."""
        return "" if self.nested else f" ({self.side_names[row]})"

    def cure_settings(self, name: str) -> list[Setting]:
        trials = (one for one in self.stored.cures if one.trial.cure == name)
        return [one for own in choice.by_problem(trials, self.judge).values() for one in own]

    @cached_property
    def cured(self) -> dict[str, Setting]:
        """Each cure that was tried, with the decay that suits it best."""
        rule = self.protocol.select
        best = {name: choice.winner(self.cure_settings(name), rule) for name in CURES}
        return {name: setting for name, setting in best.items() if setting}

    def in_role(self, role: str) -> list[Result]:
        return [result for result in self.stored.results if result.trial.role == role]

    def best_of(self, settings: list[Setting]) -> Setting | None:
        return choice.winner(settings, self.protocol.select, self.barred)

    @property
    def selected(self) -> set[str]:
        return {winner.id for winner in self.winners.values() if winner}

    def label(self, recipe: Recipe) -> str:
        return recipe.describe(self.swept or ["weight_decay"])

    def values(self, key: str) -> list[Any]:
        return list(dict.fromkeys(getattr(setting.recipe, key) for setting in self.settings))

    def first_trial(self, setting: Setting) -> Result:
        """The first seed on the plain split: never the luckiest."""
        return next(one for one in self.in_role("holdout") if one.trial.setting == setting.id)

    def decay_line(self, setting: Setting) -> list[Setting]:
        """The settings that differ from this one only in their decay, weakest first."""
        others = [key for key in self.swept if key != "weight_decay"]
        line = (one for one in self.settings if _agree(one.recipe, setting.recipe, others))
        return sorted(line, key=lambda one: one.recipe.weight_decay)

    def best_with(self, **values: Any) -> Setting | None:
        """The winner among settings with these values, on the chosen model's problem otherwise."""
        assert self.chosen
        wanted = {key: getattr(self.chosen.recipe, key) for key in PROBLEM_KEYS} | values
        alike = self.chosen.recipe.model_copy(update=wanted)
        matching = [one for one in self.settings if _agree(one.recipe, alike, wanted)]
        return self.chosen if self.chosen in matching else self.best_of(matching)

    @cached_property
    def weakest(self) -> Setting | None:
        """None unless there are two decays to compare."""
        line = self.decay_line(self.chosen) if self.chosen else []
        sound = [one for one in line if one.id not in self.barred]
        return sound[0] if len(sound) > 1 else None

    @cached_property
    def tested(self) -> list[Result]:
        """Whose errors are claimed: the delivered model's or, when nested, every outer fold's."""
        if not self.nested or not self.delivered:
            return [self.delivered] if self.delivered else []
        return self.stored.outer_folds

    def temperature(self, trial: Result) -> float:
        if trial not in self._temperatures:
            fitted = held_out.temperature(trial, self.stored.results, self.protocol)
            self._temperatures[trial] = fitted
        return self._temperatures[trial]

    def test_probabilities(self, trial: Result) -> np.ndarray:
        scores = trial.scores("test")
        assert scores is not None
        return np.exp(log_probabilities(trial.recipe.loss, scores, self.temperature(trial)))

    @cached_property
    def calibrated(self) -> bool:
        return self.protocol.calibrate and bool(self.tested) and self.gives_probabilities

    def _calibrated(self, trial: Result) -> Arrays:
        test = trial.predictions("test")
        if not self.calibrated:
            return test
        return test | {
            "uncalibrated": test["confidence"],
            "confidence": self.test_probabilities(trial).max(1),
        }

    def calibration(self, confidence: str = "confidence") -> classes.Calibration:
        test = self.claimed_predictions or self.test_predictions
        # Such a model's probabilities are for equally common classes.
        evened = bool(self.tested[0].recipe.class_weight)
        weights = Mistakes.of(test["label"], test["predicted"], balanced=evened).weights
        return classes.calibration(test[confidence], test["predicted"] == test["label"], weights)

    @cached_property
    def test_predictions(self) -> Arrays:
        """Empty if there is no error to claim."""
        folds = [self._calibrated(trial) for trial in self.tested]
        if not folds:
            return {}
        joined = {key: np.concatenate([fold[key] for fold in folds]) for key in folds[0]}
        order = np.argsort(joined["row"])
        return {key: values[order] for key, values in joined.items()}

    @cached_property
    def leaked(self) -> np.ndarray:
        """For each of `test_predictions`, whether the model has seen a copy or sibling of it."""
        rows = [
            self.copies.leaks(
                trial.predictions("test")["row"],
                trial.predictions("train")["row"] if self.nested else self.splits.non_test,
            )[:, 0]
            for trial in self.tested
        ]
        return np.isin(self.test_predictions["row"], np.concatenate(rows)) if rows else np.empty(0)

    @cached_property
    def left_out(self) -> int:
        """Leaked images that the claim is without. A published benchmark keeps its few."""
        leaked, searched = int(self.leaked.sum()), self.copies.drawn_by is not None
        return leaked if searched or leaked >= ALARMING_SHARE * len(self.leaked) else 0

    @cached_property
    def claimed_predictions(self) -> Arrays:
        """Empty if there is no error to claim."""
        if not self.left_out:
            return self.test_predictions
        kept = {key: values[~self.leaked] for key, values in self.test_predictions.items()}
        return kept if len(kept["row"]) else {}

    def test_mistakes(self, metric: str | None = None) -> Mistakes:
        judge = dataclasses.replace(self.judge, metric=metric or self.protocol.metric)
        return judge.mistakes(self.test_predictions)

    @cached_property
    def gives_probabilities(self) -> bool:
        return all(trial.recipe.gives_probabilities for trial in self.tested)

    def worst_mistakes(self, count: int) -> np.ndarray:
        """Positions in `test_predictions`. Probabilities round to 1, so margins break ties."""
        test = self.test_predictions
        wrong = np.flatnonzero(test["predicted"] != test["label"])
        return wrong[np.lexsort((test["margin"][wrong], -test["confidence"][wrong]))][:count]

    @cached_property
    def confusion(self) -> np.ndarray:
        test = self.test_predictions
        return classes.confusion(test["label"], test["predicted"], len(self.dataset.classes))

    @cached_property
    def class_counts(self) -> np.ndarray:
        labels = self.dataset.labels[self.splits.train]
        return np.bincount(labels, minlength=len(self.dataset.classes))

    @property
    def judged_side(self) -> str:
        """What figures set against the train error."""
        return "validation" if self.nested else "test"

    def majority_mistakes(self, predictions: Arrays) -> Mistakes:
        answer = np.full_like(predictions["label"], self.class_counts.argmax())
        return self.judge.mistakes(predictions | {"predicted": answer})

    @cached_property
    def baselines(self) -> dict[str, float]:
        """By the study's metric, on the test images."""
        rows = self.splits.non_test if self.nested else self.splits.test
        majority = self.majority_mistakes({"row": rows, "label": self.dataset.labels[rows]})
        lines = {"chance": 1 - 1 / len(self.dataset.classes), "majority class": majority.error}
        bayes = self.dataset.bayes_error(self.chosen.recipe.dimensions if self.chosen else None)
        return lines if bayes is None else lines | {"Bayes error": bayes}

    def noise_floor(self, result: Result) -> float:
        """The train error of a model that is right about every image."""
        train = result.predictions("train")
        return self.judge.mistakes(train | {"predicted": self.dataset.labels[train["row"]]}).error

    def _auc(self) -> float:
        """Model by model, since the scores of different outer folds are on different scales."""
        areas = []
        for test in (trial.predictions("test") for trial in self.tested):
            positive = test["label"] == 1
            areas.append(classes.auc(positive, np.where(positive, 1, -1) * test["margin"]))
        known = [area for area in areas if not math.isnan(area)]
        return sum(known) / len(known) if known else math.nan

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Of the delivered model. NaN where there is none."""
        measure: Callable[[str], float] = (
            self.delivered.measure if self.delivered else lambda _: math.nan
        )
        validation = measure("validation_error")
        if self.chosen and math.isnan(validation):
            # A refit has trained on the validation images, so its setting's error stands in.
            validation = self.chosen.mean("validation_error")
        metrics = {
            "weight_decay": self.delivered.recipe.weight_decay if self.delivered else math.nan,
            "train_error": measure("train_error"),
            "validation_error": validation,
        }
        errors = {
            f"test_{metric}": self.test_mistakes(metric) if self.test_predictions else None
            for metric in ("error", "balanced_error")
        }
        claimed = self.claimed_predictions
        errors["claimed_error"] = self.judge.mistakes(claimed) if claimed else None
        for name, test in errors.items():
            low, high = interval(test) if test else (math.nan, math.nan)
            metrics |= {
                name: test.error if test else math.nan,
                f"{name}_low": low,
                f"{name}_high": high,
            }
        if self.balanced:
            metrics["train_balanced_error"] = measure("train_balanced_error")
        metrics["gap"] = metrics["test_error"] - metrics["train_error"]
        if len(self.dataset.classes) == 2 and self.test_predictions:
            recalls = (1 - classes.class_errors(self.confusion)).tolist()
            sensitivity, specificity = recalls[self.positive], recalls[1 - self.positive]
            metrics |= {"sensitivity": sensitivity, "specificity": specificity, "auc": self._auc()}
        if self.calibrated:
            metrics |= {
                "temperature": self.stored.temperature,
                "calibration_error": self.calibration().expected_error,
                "calibration_error_before": self.calibration("uncalibrated").expected_error,
            }
        return {name: round(amount, 12) for name, amount in metrics.items()}
