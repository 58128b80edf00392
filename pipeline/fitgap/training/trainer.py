"""Gets planned trials their results: from what is kept where it can, and else by training."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from fitgap.kept import Kept
from fitgap.labels import count
from fitgap.learning.fit import Outcome
from fitgap.progress import say
from fitgap.results import Arrays, Result, Trial
from fitgap.training import stacking
from fitgap.training.inputs import Inputs
from fitgap.training.job import Job
from fitgap.training.plan import Planned, Planner
from fitgap.training.workers import Task, Workers

# Only their models are ever drawn.
DRAWN_ROLES = ("holdout", "refit")


class Watcher(Protocol):
    """Is told of training as it happens."""

    def epoch(self, trial: Trial, record: dict[str, float]) -> None: ...

    def finished(self, result: Result) -> None: ...


def _ids(stack: Sequence[Planned]) -> list[str]:
    return [planned.trial.id for planned in stack]


class StackTrainer:
    def __init__(
        self,
        planner: Planner,
        folder: Path,
        workers: Workers,
        kept: Kept,
        checkpoint_seconds: float,
        watcher: Watcher | None = None,
    ) -> None:
        self.name, self.dataset, self.folder = planner.study.name, planner.dataset, folder
        self.workers, self.kept, self.watcher = workers, kept, watcher
        self.checkpoint_seconds = checkpoint_seconds
        self.inputs = Inputs(
            self.dataset, planner.used_rows, planner.split.seed, workers.device, kept
        )
        self._trial_bytes = functools.cache(stacking.trial_bytes)

    def train(self, plan: Sequence[Planned], phase: str) -> list[Result]:
        """The results, in the plan's order."""
        title = f"{self.name}, {phase}"
        fetched = (self.kept.fetch(trial, self.folder) for trial in _ids(plan))
        results = {result.trial.id: result for result in fetched if result}
        if results:
            say(f"{title}: {count(len(results), 'trial')} kept from before")
        stacks = self._stacks(plan, set(results))
        tasks = []
        for number, stack in enumerate(stacks, 1):
            self.kept.begin(_ids(stack))
            part = f", stack {number} of {len(stacks)}" if len(stacks) > 1 else ""
            tasks.append(self._task(stack, title + part))
        for number, outcomes in self.workers.run(tasks):
            results |= {result.trial.id: result for result in self._save(stacks[number], outcomes)}
            self.kept.end(_ids(stacks[number]))
        return [results[trial] for trial in _ids(plan)]

    def _stacks(self, plan: Sequence[Planned], done: set[str]) -> list[list[Planned]]:
        """Interrupted stacks as they were, then new ones for the other trials."""
        free = dict(zip(_ids(plan), plan, strict=True))
        resumed = []
        for trials in self.kept.unfinished():
            if done.issuperset(trials):
                self.kept.end(trials)
            elif all(trial in free for trial in trials):
                resumed.append([free.pop(trial) for trial in trials])
        rest = [planned for trial, planned in free.items() if trial not in done]
        return [*resumed, *stacking.stacks(rest, self.workers.slots, self.workers.room, self._size)]

    def _size(self, planned: Planned) -> int:
        recipe = planned.trial.recipe.model_copy(update={"weight_decay": 1})
        images = sum(map(len, planned.sides.by_name().values()))
        shape = self.inputs.table(recipe).shape[1:]
        return self._trial_bytes(recipe, shape, images, len(self.dataset.classes))

    def _task(self, stack: list[Planned], title: str) -> Task:
        first, recipe = stack[0], stack[0].trial.recipe
        job = Job(
            recipes=[planned.trial.recipe for planned in stack],
            sides=self.inputs.sides(recipe, first.sides),
            classes=len(self.dataset.classes),
            seed=first.trial.seed,
            last_epoch=first.last_epoch,
            grid=self.inputs.grid(recipe) if first.trial.role in DRAWN_ROLES else None,
            checkpoint=self.kept.checkpoint(_ids(stack)),
            checkpoint_seconds=self.checkpoint_seconds,
        )

        def listener(position: int, record: dict[str, float]) -> None:
            if self.watcher:
                self.watcher.epoch(stack[position].trial, record)

        return Task(title, job, self.inputs.table(recipe), listener)

    def _save(self, stack: list[Planned], outcomes: list[Outcome]) -> list[Result]:
        places: dict[str, Arrays] = {
            side: {"row": rows, "identity": self.dataset.identities[rows]}
            for side, rows in stack[0].sides.by_name().items()
        }
        if (points := self.inputs.grid_points(stack[0].trial.recipe)) is not None:
            places["grid"] = {"point": points}
        results = []
        for planned, outcome in zip(stack, outcomes, strict=True):
            result = Result.save(
                self.folder,
                planned.trial,
                status=outcome.status,
                parameters=outcome.parameters,
                measures=outcome.measures,
                history=outcome.history,
                weights=outcome.weights,
                predictions={side: own | places[side] for side, own in outcome.predictions.items()},
            )
            self.kept.add(result)
            if self.watcher:
                self.watcher.finished(result)
            results.append(result)
        return results
