"""Trains a study: the sweep, then whatever depends on its winner."""

import statistics

from fitgap import choice
from fitgap.data.splitting import NO_ROWS, Sides
from fitgap.results import Result, Role, StudyResults
from fitgap.training.plan import Planner
from fitgap.training.trainer import StackTrainer


class Runner:
    def __init__(self, planner: Planner, trainer: StackTrainer) -> None:
        self.planner, self.trainer = planner, trainer
        self.study, self.dataset = planner.study, planner.dataset
        self.judge = choice.Judge(self.dataset, self.study.protocol.metric)

    def run(self) -> StudyResults:
        planner, study, dataset = self.planner, self.study, self.dataset
        holdout = self.trainer.train(planner.sweep("holdout", planner.sides), "plain split")
        folds = self._cross_validate("fold", planner.sides)
        results = holdout + folds
        if planner.refits:
            everything = Sides(planner.sides.non_test, NO_ROWS, planner.sides.test)
            barred = choice.diverged_settings(results)
            results += self._refit("refit", folds or holdout, everything, barred)
        if planner.nested:
            # The whole procedure, selection included, is repeated without each outer fold.
            for fold, outer in enumerate(planner.outer_splits()):
                inner = self._cross_validate("inner", Sides(outer.train, NO_ROWS, NO_ROWS), fold)
                results += inner + self._refit("outer", inner, outer, set(), fold)
        stored = StudyResults(
            name=study.name,
            protocol=study.protocol,
            swept=study.swept,
            classes=dataset.classes,
            data_digest=dataset.digest,
            input_shape=dataset.inputs.shape[1:],
            results=results,
            delivered=choice.delivered(results, study.protocol, self.judge),
            code=planner.users_files,
        )
        stored.save(self.trainer.folder)
        return stored

    def _cross_validate(
        self, role: Role, within: Sides, outer_fold: int | None = None
    ) -> list[Result]:
        plan = [
            planned
            for fold, sides in enumerate(self.planner.folds(within))
            for planned in self.planner.sweep(role, sides, fold, outer_fold)
        ]
        return self.trainer.train(
            plan, "folds" if outer_fold is None else f"outer fold {outer_fold}"
        )

    def _refit(
        self,
        role: Role,
        evidence: list[Result],
        sides: Sides,
        barred: set[str],
        outer_fold: int | None = None,
    ) -> list[Result]:
        protocol = self.study.protocol
        problems = choice.by_problem(evidence, self.judge)
        best = choice.winner(problems[choice.delivered_problem(problems)], protocol.select, barred)
        if best is None:
            return []
        recipe, last_epoch = best.recipe, None
        if recipe.early_stopping:
            last_epoch = int(statistics.median_high(best.values("epoch")))
        if not self.planner.refits:
            # The estimate must be of what is delivered, and only a refit outgrows train_size.
            sides = self.planner.cut(sides, recipe.train_size)
        planned = self.planner.trial(
            recipe, role, sides, protocol.seed, None, outer_fold, last_epoch
        )
        return self.trainer.train(
            [planned], "refit" if outer_fold is None else f"outer fold {outer_fold}"
        )
