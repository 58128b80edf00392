"""`cures: true`: trains the winner's learning curve and its cures, within a budget.

They get the winner's own training and validation images, and no test image at all.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from fitgap.analysis import choice
from fitgap.analysis.choice import Setting
from fitgap.analysis.cures import CURES, DOUBTFUL, ENCODER, ENCODER_SIDES, Cure, cured
from fitgap.config.recipe import Recipe
from fitgap.data.splitting import NO_ROWS, Splits
from fitgap.errors import UserError
from fitgap.models.networks import build_network
from fitgap.results import Result, Role, Trial
from fitgap.training import doubtful
from fitgap.training.costs import Costs
from fitgap.training.plan import Planned
from fitgap.training.trainer import StackTrainer
from fitgap.utils.files import digest

# Times the cost of the study itself.
BUDGET = 4
SOME_DECAY, ROUNDS_PAST_AN_EDGE, STILL_FALLING = 1e-3, 2, 0.04
CURVE_PARTS, FEWEST_OF_A_CLASS = (8, 4, 2), 2
# Only the last epoch is compared, so a few are measured.
MEASURED_EPOCHS = 3
TOO_DEAR = f"it did not fit into {BUDGET} times the cost of the study"
NEEDS_A_DOWNLOAD = "it needs a download, which only your own images get unasked"

Resamples = dict[int | None, Splits]


def _rounded(decay: float) -> float:
    return float(f"{decay:.2g}")


def _first_decays(cure: Cure, winners: float) -> Sequence[float]:
    if not winners:
        return cure.decays or [0, SOME_DECAY]
    return cure.decays or [_rounded(winners / cure.step), winners, _rounded(winners * cure.step)]


def _past_the_edge(settings: Sequence[Setting], best: Setting) -> float | None:
    """A further decay, if the best is the first or the last and the loss was still falling."""
    line = sorted(settings, key=lambda one: one.recipe.weight_decay)
    if len(line) < 2 or best not in (line[0], line[-1]):
        return None
    beside = line[1] if best is line[0] else line[-2]
    decay, other = best.recipe.weight_decay, beside.recipe.weight_decay
    falling = beside.diverged or best.validation.loss < (1 - STILL_FALLING) * beside.validation.loss
    # Once the training images are fitted, a weaker decay only takes longer.
    if not falling or (decay < other and best.mean("train_error") == 0):
        return None
    return _rounded(decay * (decay / other if other else 10))


def _seldom_measured(recipe: Recipe) -> Recipe:
    if recipe.optimizer == "exact" or recipe.early_stopping:
        return recipe
    every = max(recipe.evaluate_every, recipe.epochs // MEASURED_EPOCHS)
    return recipe.model_copy(update={"evaluate_every": every})


def _of_cure(trial: Trial, cure: str | None) -> Trial:
    # Where no label is left out, that cure's trial would have the id of one of weight decay's.
    own = {"id": "t" + digest(trial.id, cure)} if cure == DOUBTFUL else {}
    return trial.model_copy(update={"cure": cure} | own)


class Treatment:
    def __init__(self, trainer: StackTrainer, winner: Setting, study: Sequence[Result]) -> None:
        self.trainer, self.planner, self.winner = trainer, trainer.planner, winner
        planner = self.planner
        self.budget = BUDGET * Costs(planner.dataset, len(planner.used_rows)).study(study)
        # So no test image even gets a cure's features.
        trainer.inputs = trainer.inputs.without(planner.splits.test)
        self.costs = Costs(planner.dataset, len(trainer.inputs.used))
        # Between them, they have judged as many labels as the study can.
        self.judges = [one for one in study if one.trial.role == "doubt"] or winner.results
        folds = planner.folds(planner.splits)
        self.resamples: Resamples = {
            number if folds else None: dataclasses.replace(splits, test=NO_ROWS)
            for number, splits in enumerate(folds or [planner.splits])
        }
        self.results: list[Result] = []
        self.untried: dict[str, str] = {}
        # Of each cure that is being tried.
        self._splits_of: dict[str, Resamples] = {}

    def run(self) -> None:
        self._train(self._paid_for(self._curve()), "learning curve")
        self._train([one for name in CURES for one in self._first_round(name)], "cures")
        for number in range(2, 2 + ROUNDS_PAST_AN_EDGE):
            plan = [one for name in self._splits_of for one in self._next_round(name)]
            self._train(plan, f"cures, round {number}")

    def _train(self, plan: Sequence[Planned], phase: str) -> list[Result]:
        self.results += (trained := self.trainer.train(plan, phase))
        return trained

    def _plan(
        self, role: Role, recipes: Sequence[Recipe], resamples: Resamples, cure: str | None = None
    ) -> list[Planned]:
        recipes = list(map(_seldom_measured, recipes))
        return [
            dataclasses.replace(one, trial=_of_cure(one.trial, cure))
            for fold, splits in resamples.items()
            for one in self.planner.sweep(role, splits, fold, recipes=recipes)
        ]

    def _cost(self, plan: Sequence[Planned]) -> float:
        return sum(
            self.costs.trial(one.trial.recipe, len(one.splits.train), len(one.splits.non_test))
            for one in plan
        )

    def _paid_for(self, plan: list[Planned], features: float = 0) -> list[Planned]:
        """The whole plan, or else none of it."""
        if (cost := self._cost(plan) + features) > self.budget:
            return []
        self.budget -= cost
        return plan

    def _curve(self) -> list[Planned]:
        """With fewer images the same prior is a stronger decay, so both are tried."""
        recipe, planner, labels = self.winner.recipe, self.planner, self.planner.dataset.labels
        resamples = [planner.cut(splits, recipe.train_size) for splits in self.resamples.values()]
        whole, recipes = min(len(splits.train) for splits in resamples), list[Recipe]()
        for part in CURVE_PARTS:
            size = whole // part
            classes = (len(set(labels[planner.cut(splits, size).train])) for splits in resamples)
            if size >= FEWEST_OF_A_CLASS * len(planner.dataset.classes) and min(classes) > 1:
                decays = dict.fromkeys([recipe.weight_decay, _rounded(part * recipe.weight_decay)])
                fewer = recipe.model_copy(update={"train_size": size})
                recipes += map(fewer.with_decay, decays)
        return self._plan("curve", recipes, self.resamples) if recipes else []

    def _first_round(self, name: str) -> list[Planned]:
        dataset, winner = self.planner.dataset, self.winner.recipe
        recipe = cured(name, winner, dataset.inputs.shape[1:], self.planner.study.settings)
        if not recipe or (name == DOUBTFUL and not doubtful.applies(dataset, self.judges)):
            return []
        recipe = self._affordable(recipe) if name == ENCODER else recipe
        features = self.costs.further_features(recipe, winner)
        if name == ENCODER and not dataset.is_user_data:
            self.untried[name] = NEEDS_A_DOWNLOAD
            return []
        self.untried[name] = TOO_DEAR
        if features > self.budget:
            return []
        recipes = list(map(recipe.with_decay, _first_decays(CURES[name], winner.weight_decay)))
        try:
            if recipe.fine_tunes:
                # It refuses more blocks than the network has.
                build_network(recipe, (), len(dataset.classes), seed=0)
            plan = self._paid_for(self._plan("cure", recipes, self.resamples, name), features)
        except UserError as error:
            self.untried[name] = f"it could not start: {str(error).partition('. ')[0].rstrip('.')}"
            return []
        resamples = self._screened() if plan and name == DOUBTFUL else self.resamples
        if not plan or not resamples:
            return []
        del self.untried[name]
        self._splits_of[name] = resamples
        return self._plan("cure", recipes, resamples, name)

    def _affordable(self, encoder: Recipe) -> Recipe:
        """With the largest images that leave some of the budget to the other cures."""
        sized = [encoder.model_copy(update={"encoder_size": side}) for side in ENCODER_SIDES]
        fitting = (one for one in sized if self.costs.features([one]) <= self.budget / 2)
        return next(fitting, sized[-1])

    def _screened(self) -> Resamples:
        """Empty if the budget does not reach."""
        plan = [
            one
            for fold, splits in self.resamples.items()
            for one in doubtful.screening(self.planner, self.winner.results[0], splits, fold)
        ]
        judges, screened = self._train(self._paid_for(plan), "screening labels"), {}
        for fold, splits in self.resamples.items() if judges else ():
            own = [one for one in judges if one.trial.fold == fold]
            kept = np.setdiff1d(splits.train, doubtful.flagged(self.planner.dataset, own))
            screened[fold] = dataclasses.replace(splits, train=kept)
        return screened

    def _next_round(self, name: str) -> list[Planned]:
        own = (one for one in self.results if one.trial.cure == name)
        (settings,) = choice.by_problem(own, self.winner.judge).values()
        best = choice.winner(settings, self.planner.protocol.select)
        if not best or not (decay := _past_the_edge(settings, best)):
            return []
        recipes = [best.recipe.with_decay(decay)]
        return self._paid_for(self._plan("cure", recipes, self._splits_of[name], name))


def treat(
    trainer: StackTrainer, results: Sequence[Result], delivered: Result | None
) -> tuple[tuple[Result, ...], dict[str, str]]:
    """The trials, and the cures that were left untried with the reason of each."""
    protocol = trainer.planner.protocol
    if not protocol.cures or delivered is None:
        return (), {}
    wanted = (choice.selection_role(protocol), delivered.trial.setting)
    own = [one for one in results if (one.trial.role, one.trial.setting) == wanted]
    winner = Setting(own, choice.Judge(trainer.dataset, protocol.metric))
    treatment = Treatment(trainer, winner, results)
    treatment.run()
    return tuple(treatment.results), treatment.untried
