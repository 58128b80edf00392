"""Trains a study: the sweep, then whatever depends on its winner."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from fitgap import choice
from fitgap.data.splitting import NO_ROWS, Sides
from fitgap.learning.fit import Outcome, fit
from fitgap.learning.stack import stack_key
from fitgap.progress import progress, say
from fitgap.results import Arrays, Result, Role, StudyResults, Trial
from fitgap.training.inputs import Inputs
from fitgap.training.plan import Planned, Planner

MOST_TRIALS_A_STACK = 32


class Watcher(Protocol):
    """Is told of training as it happens."""

    def epoch(self, trial: Trial, record: dict[str, float]) -> None: ...

    def finished(self, result: Result) -> None: ...


def stacks(plan: Sequence[Planned]) -> Iterator[list[Planned]]:
    grouped: dict[Any, list[Planned]] = defaultdict(list)
    for planned in plan:
        grouped[planned.lockstep, stack_key(planned.trial.recipe)].append(planned)
    for group in grouped.values():
        for start in range(0, len(group), MOST_TRIALS_A_STACK):
            yield group[start : start + MOST_TRIALS_A_STACK]


class Runner:
    def __init__(
        self, planner: Planner, folder: Path, device: str, watcher: Watcher | None = None
    ) -> None:
        self.planner, self.folder, self.device, self.watcher = planner, folder, device, watcher
        self.study, self.dataset = planner.study, planner.dataset
        self.inputs = Inputs(self.dataset, planner.split.seed, device)

    def run(self) -> StudyResults:
        planner, study, dataset = self.planner, self.study, self.dataset
        holdout = self._train(planner.sweep("holdout", planner.sides), "plain split")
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
            study.name, study.protocol, study.swept, dataset.classes, dataset.digest, results
        )
        stored.save(self.folder)
        return stored

    def _cross_validate(
        self, role: Role, within: Sides, outer_fold: int | None = None
    ) -> list[Result]:
        plan = [
            planned
            for fold, sides in enumerate(self.planner.folds(within))
            for planned in self.planner.sweep(role, sides, fold, outer_fold)
        ]
        return self._train(plan, "folds" if outer_fold is None else f"outer fold {outer_fold}")

    def _refit(
        self,
        role: Role,
        evidence: list[Result],
        sides: Sides,
        barred: set[str],
        outer_fold: int | None = None,
    ) -> list[Result]:
        protocol = self.study.protocol
        problems = choice.by_problem(evidence, choice.Judge(self.dataset, protocol.metric))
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
        return self._train([planned], "refit" if outer_fold is None else f"outer fold {outer_fold}")

    def _train(self, plan: Sequence[Planned], phase: str) -> list[Result]:
        """The results, in the plan's order."""
        all_stacks = list(stacks(plan))
        results: dict[str, Result] = {}
        for number, stack in enumerate(all_stacks, 1):
            title = f"{self.study.name}, {phase}"
            title += f", stack {number} of {len(all_stacks)}" if len(all_stacks) > 1 else ""
            trials = f"{len(stack)} trials" if len(stack) > 1 else "1 trial"
            say(f"{title}: {trials} on {len(stack[0].sides.train):,} images ({self.device})")
            results |= {result.trial.id: result for result in self._train_stack(stack, title)}
        return [results[planned.trial.id] for planned in plan]

    def _train_stack(self, stack: list[Planned], title: str) -> list[Result]:
        first, recipe = stack[0], stack[0].trial.recipe
        grid = self.inputs.grid(recipe) if first.trial.role in ("holdout", "refit") else None
        examples = self.inputs.examples(recipe, first.sides)
        exact = recipe.optimizer == "exact"
        total, unit = (
            (None, "iterations") if exact else (first.last_epoch or recipe.epochs, "epochs")
        )
        with progress(title, total, unit) as advance:

            def listener(position: int, record: dict[str, float]) -> None:
                if self.watcher:
                    self.watcher.epoch(stack[position].trial, record)

            outcomes = fit(
                [planned.trial.recipe for planned in stack],
                examples,
                len(self.dataset.classes),
                seed=first.trial.seed,
                device=self.device,
                listener=listener,
                advance=advance,
                last_epoch=first.last_epoch,
                probes={"grid": grid[1]} if grid else None,
            )
        places: dict[str, Arrays] = {"grid": {"point": grid[0]}} if grid else {}
        for side, rows in first.sides.by_name().items():
            places[side] = {"row": rows, "identity": self.dataset.identities[rows]}
        pairs = zip(stack, outcomes, strict=True)
        return [self._save(planned.trial, outcome, places) for planned, outcome in pairs]

    def _save(self, trial: Trial, outcome: Outcome, places: dict[str, Arrays]) -> Result:
        result = Result.save(
            self.folder,
            trial,
            status=outcome.status,
            parameters=outcome.parameters,
            measures=outcome.measures,
            history=outcome.history,
            weights=outcome.weights,
            predictions={side: own | places[side] for side, own in outcome.predictions.items()},
        )
        if self.watcher:
            self.watcher.finished(result)
        return result
