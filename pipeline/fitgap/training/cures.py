"""`cures: true`: trains the best setting's learning curve and its cures, within a budget.

These trials get the best setting's own training and validation images, and no test image at all.
The cures themselves are listed in `analysis/cures.py`.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from fitgap.analysis import selection
from fitgap.analysis.cures import CURES, DOUBTFUL, ENCODER, ENCODER_SIZES, Cure, apply_cure
from fitgap.analysis.data_checks import add_log_prior, find_label_issues
from fitgap.analysis.selection import Scorer, Setting
from fitgap.config.recipe import Recipe
from fitgap.data import splitting
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import NO_ROWS, Splits
from fitgap.errors import UserError
from fitgap.models.networks import build_network
from fitgap.results import Result, Role
from fitgap.training.costs import CURE_BUDGET_FACTOR, CostModel
from fitgap.training.plan import PlannedTrial
from fitgap.training.runner import TrialRunner
from fitgap.utils.files import digest

# Tried beside zero when the best setting has no decay.
SMALL_DECAY = 1e-3
# A cure's range of decays is widened this many times, while its loss falls by this fraction.
MAX_EXTRA_ROUNDS, MIN_LOSS_GAIN = 2, 0.04
# Only a cure's last epoch is compared, so few are evaluated.
EVALUATIONS_PER_TRIAL = 3
# The learning curve trains on the training images divided by these.
CURVE_DIVISORS = (8, 4, 2)
MIN_CURVE_IMAGES_PER_CLASS = 2

SCREENING_FOLDS = 3
MIN_GROUPS_TO_CHECK_LABELS = 20
# Leaving out a smaller fraction of the labels could not move an error measurably.
MIN_FLAGGED_FRACTION = 0.01

OVER_BUDGET = f"it did not fit into {CURE_BUDGET_FACTOR} times the cost of the study"
NEEDS_A_DOWNLOAD = "it needs a download, which only your own images get unasked"

# By the fold's number, or by None for the holdout split.
Folds = dict[int | None, Splits]


def try_cures(
    runner: TrialRunner, results: Sequence[Result], delivered: Result | None
) -> tuple[list[Result], dict[str, str]]:
    """Returns the trials that it trained, and the reason for each cure that it left untried."""
    protocol = runner.planner.protocol
    if not protocol.cures or delivered is None:
        return [], {}
    role = selection.selection_role(protocol)
    best_trials = [
        result
        for result in results
        if result.trial.role == role and result.trial.setting == delivered.trial.setting
    ]
    best = Setting(best_trials, Scorer(protocol.metric, runner.dataset.groups))
    trials = CureTrials(runner, best, results)
    trials.run()
    return trials.results, trials.untried


class CureTrials:
    """Plans and trains the cures of one study, and keeps account of the budget."""

    def __init__(self, runner: TrialRunner, best: Setting, study_results: Sequence[Result]) -> None:
        self.runner, self.planner, self.dataset = runner, runner.planner, runner.dataset
        self.best = best
        study_costs = CostModel.for_dataset(self.dataset, len(self.planner.used_rows))
        self.seconds_left = CURE_BUDGET_FACTOR * study_costs.study_seconds(study_results)
        # No test image even gets a cure's features.
        runner.inputs = runner.inputs.without_rows(self.planner.splits.test)
        self.costs = CostModel.for_dataset(self.dataset, len(runner.inputs.used_rows))

        # The trials whose validation images cover the most labels.
        label_checks = [result for result in study_results if result.trial.role == "doubt"]
        self.label_checks = label_checks or best.results
        folds = self.planner.folds(self.planner.splits)
        self.folds: Folds = {
            number if folds else None: dataclasses.replace(splits, test=NO_ROWS)
            for number, splits in enumerate(folds or [self.planner.splits])
        }
        self.results: list[Result] = []
        self.untried: dict[str, str] = {}
        # Of each cure that is being tried. They differ where labels are left out.
        self._folds_by_cure: dict[str, Folds] = {}

    def run(self) -> None:
        curve = self._plan_learning_curve()
        if self._spend(curve):
            self._train(curve)
        self._train([planned for name in CURES for planned in self._plan_cure(name)])
        for _ in range(MAX_EXTRA_ROUNDS):
            plan = [planned for name in self._folds_by_cure for planned in self._plan_wider(name)]
            self._train(plan)

    def _train(self, plan: Sequence[PlannedTrial]) -> list[Result]:
        results = self.runner.run(plan)
        self.results += results
        return results

    def _spend(self, plan: Sequence[PlannedTrial], feature_seconds: float = 0) -> bool:
        """Takes the plan's cost from the budget, or returns False if too little is left."""
        seconds = feature_seconds + sum(
            self.costs.trial_seconds(p.trial.recipe, len(p.splits.train), len(p.splits.non_test))
            for p in plan
        )
        if seconds > self.seconds_left:
            return False
        self.seconds_left -= seconds
        return True

    def _plan(
        self, role: Role, recipes: Sequence[Recipe], folds: Folds, cure: str | None = None
    ) -> list[PlannedTrial]:
        recipes = [_with_few_evaluations(recipe) for recipe in recipes]
        plan = []
        for fold, splits in folds.items():
            for planned in self.planner.sweep(recipes, role, splits, fold):
                trial = planned.trial.model_copy(update={"cure": cure})
                if cure == DOUBTFUL:
                    # If it leaves out no label, it would otherwise have a weight decay trial's id.
                    trial = trial.model_copy(update={"id": "t" + digest(trial.id, cure)})
                plan.append(dataclasses.replace(planned, trial=trial))
        return plan

    def _plan_learning_curve(self) -> list[PlannedTrial]:
        recipe, limit = self.best.recipe, self.planner.limit_train_size
        folds = [limit(splits, recipe.train_size) for splits in self.folds.values()]
        full_size = min(len(splits.train) for splits in folds)
        recipes: list[Recipe] = []
        for divisor in CURVE_DIVISORS:
            size = full_size // divisor
            if size < MIN_CURVE_IMAGES_PER_CLASS * len(self.dataset.classes):
                continue
            if any(len(set(self.dataset.labels[limit(fold, size).train])) < 2 for fold in folds):
                continue
            # With fewer images the same prior is a stronger decay, so both are tried.
            decays = dict.fromkeys([recipe.weight_decay, _round(divisor * recipe.weight_decay)])
            smaller = recipe.model_copy(update={"train_size": size})
            recipes += [smaller.with_decay(decay) for decay in decays]
        return self._plan("curve", recipes, self.folds)

    def _plan_cure(self, name: str) -> list[PlannedTrial]:
        """Plans a cure at its first decays. If it applies but cannot be tried, notes why."""
        dataset, best = self.dataset, self.best.recipe
        recipe = apply_cure(name, best, dataset.inputs.shape[1:], self.planner.study.settings)
        if not recipe or (
            name == DOUBTFUL and not _has_doubtful_labels(dataset, self.label_checks)
        ):
            return []
        recipe = self.planner.limit_input_size(recipe)
        if name == ENCODER:
            if not dataset.is_user_data:
                return self._skip(name, NEEDS_A_DOWNLOAD)
            recipe = self._with_affordable_size(recipe)
        feature_seconds = self.costs.extra_feature_seconds(recipe, best)
        if feature_seconds > self.seconds_left:
            return self._skip(name, OVER_BUDGET)

        decays = _first_decays(CURES[name], best.weight_decay)
        recipes = [recipe.with_decay(decay) for decay in decays]
        try:
            if recipe.fine_tunes:
                # This refuses more blocks than the network has.
                build_network(recipe, (), len(dataset.classes), seed=0)
            if not self._spend(self._plan("cure", recipes, self.folds, name), feature_seconds):
                return self._skip(name, OVER_BUDGET)
        except UserError as error:
            first_sentence = str(error).partition(". ")[0].rstrip(".")
            return self._skip(name, f"it could not start: {first_sentence}")

        folds = self._folds_without_doubtful_labels() if name == DOUBTFUL else self.folds
        if not folds:
            return self._skip(name, OVER_BUDGET)
        self._folds_by_cure[name] = folds
        return self._plan("cure", recipes, folds, name)

    def _skip(self, name: str, reason: str) -> list[PlannedTrial]:
        self.untried[name] = reason
        return []

    def _with_affordable_size(self, encoder: Recipe) -> Recipe:
        """Gives the encoder the largest images that leave half of the budget to other cures."""
        for size in ENCODER_SIZES:
            sized = encoder.model_copy(update={"encoder_size": size})
            if self.costs.feature_seconds([sized]) <= self.seconds_left / 2:
                break
        return sized

    def _folds_without_doubtful_labels(self) -> Folds:
        """Returns the folds less their doubtful training labels, or none if over budget.

        Each fold's labels are judged by models that saw only its other training images. Models
        that had seen its validation labels would drop just the images that disagree with those.
        """
        planner, best = self.planner, self.best.results[0]
        plan = []
        for fold, splits in self.folds.items():
            within = Splits(splits.train, NO_ROWS, NO_ROWS)
            inner = splitting.folds(self.dataset, within, SCREENING_FOLDS, planner.split_config)
            inner = [planner.copies.without_requested_leaks(s) for s in inner]
            plan += [planner.trial(best.recipe, "screen", s, best.trial.seed, fold) for s in inner]
        if not self._spend(plan):
            return {}
        results = self._train(plan)
        cleaned = {}
        for fold, splits in self.folds.items():
            flagged = _flagged_rows(self.dataset, [r for r in results if r.trial.fold == fold])
            cleaned[fold] = dataclasses.replace(splits, train=np.setdiff1d(splits.train, flagged))
        return cleaned

    def _plan_wider(self, name: str) -> list[PlannedTrial]:
        """Plans one more decay for a cure whose best lies at the edge of its range."""
        results = [result for result in self.results if result.trial.cure == name]
        (settings,) = selection.group_settings(results, self.best.scorer).values()
        best = selection.best_setting(settings, self.planner.protocol.select)
        decay = _decay_past_the_edge(settings, best) if best else None
        if not best or not decay:
            return []
        plan = self._plan("cure", [best.recipe.with_decay(decay)], self._folds_by_cure[name], name)
        return plan if self._spend(plan) else []


def _round(decay: float) -> float:
    return float(f"{decay:.2g}")


def _first_decays(cure: Cure, best_decay: float) -> Sequence[float]:
    if cure.decays:
        return cure.decays
    if not best_decay:
        return [0, SMALL_DECAY]
    return [_round(best_decay / cure.step), best_decay, _round(best_decay * cure.step)]


def _decay_past_the_edge(settings: Sequence[Setting], best: Setting) -> float | None:
    """Returns a further decay, if the best is the weakest or strongest and the loss still fell."""
    by_decay = sorted(settings, key=lambda setting: setting.recipe.weight_decay)
    if len(by_decay) < 2 or best not in (by_decay[0], by_decay[-1]):
        return None
    neighbour = by_decay[1] if best is by_decay[0] else by_decay[-2]
    if not neighbour.diverged and (
        best.validation.loss >= (1 - MIN_LOSS_GAIN) * neighbour.validation.loss
    ):
        return None
    decay, neighbour_decay = best.recipe.weight_decay, neighbour.recipe.weight_decay
    # Once the training images are fitted, a weaker decay only takes longer.
    if decay < neighbour_decay and best.mean("train_error") == 0:
        return None
    return _round(decay * (decay / neighbour_decay if neighbour_decay else 10))


def _with_few_evaluations(recipe: Recipe) -> Recipe:
    if recipe.optimizer == "exact" or recipe.early_stopping:
        return recipe
    interval = max(recipe.evaluate_every, recipe.epochs // EVALUATIONS_PER_TRIAL)
    return recipe.model_copy(update={"evaluate_every": interval})


def _flagged_rows(dataset: Dataset, results: Sequence[Result]) -> np.ndarray:
    """Returns those of the trials' validation rows whose labels look wrong."""
    all_rows, all_logits = [], []
    for result in results:
        logits = result.scores("validation")
        if logits is not None:
            all_rows.append(result.predictions("validation")["row"])
            all_logits.append(logits)
    if not all_rows:
        return NO_ROWS
    rows, logits = np.concatenate(all_rows), np.concatenate(all_logits)
    labels = dataset.labels[rows]
    if results[0].recipe.class_weight == "adjusted":
        logits = add_log_prior(logits, np.bincount(labels, minlength=logits.shape[1]))
    flagged = find_label_issues(logits, labels, np.ones(len(rows), bool)).flagged
    # If all of a class looks wrong, it is only too rare to learn.
    return rows[flagged & np.isin(labels, labels[~flagged])]


def _has_doubtful_labels(dataset: Dataset, results: Sequence[Result]) -> bool:
    """Says whether enough labels look wrong to try leaving them out."""
    recipe = results[0].recipe
    trained = [result for result in results if not result.diverged]
    # Made-up noise and a published data set's labels are not the user's to mend.
    if not trained or not dataset.is_user_data or recipe.label_noise or recipe.train_size:
        return False
    train_rows = dataset.scorable(trained[0].predictions("train")["row"])
    if len(np.unique(dataset.split_keys[train_rows])) < MIN_GROUPS_TO_CHECK_LABELS:
        return False
    judged = sum(len(result.predictions("validation")["row"]) for result in trained)
    return len(_flagged_rows(dataset, trained)) >= MIN_FLAGGED_FRACTION * judged
