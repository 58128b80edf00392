"""Gets planned trials their results: from what is kept where it can, and else by training."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

from fitgap.config import paths, user_code
from fitgap.config.params import Params, RunConfig
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import Splits
from fitgap.results import Arrays, Result, Trial
from fitgap.training import machine, stacking
from fitgap.training.cache import TrialCache
from fitgap.training.fit import Learned, fit
from fitgap.training.inputs import Inputs
from fitgap.training.job import Job
from fitgap.training.plan import Planned, Planner
from fitgap.training.workers.gpus import one_process_each
from fitgap.training.workers.local import Task, ThisProcess, Workers
from fitgap.utils.console import echo
from fitgap.utils.formatting import count

# Only their models are ever drawn.
DRAWN_ROLES = ("holdout", "refit")


class Watcher(Protocol):
    """Is told of training as it happens."""

    def log_epoch(self, trial: Trial, record: dict[str, float]) -> None: ...

    def log_result(self, result: Result) -> None: ...


def _ids(stack: Sequence[Planned]) -> list[str]:
    return [planned.trial.id for planned in stack]


class StackTrainer:
    def __init__(
        self,
        planner: Planner,
        folder: Path,
        workers: Workers,
        kept: TrialCache,
        checkpoint_seconds: float,
        watcher: Watcher | None = None,
    ) -> None:
        self.name, self.dataset, self.folder = planner.study.name, planner.dataset, folder
        self.planner, planner.has_bfloat16 = planner, workers.has_bfloat16
        self.workers, self.kept, self.watcher = workers, kept, watcher
        self.checkpoint_seconds = checkpoint_seconds
        self.inputs = Inputs(
            self.dataset,
            planner.used_rows,
            planner.split.seed,
            workers.device,
            kept,
            planner.ids,
            planner.study.settings,
        )
        self._trial_bytes = functools.cache(stacking.trial_bytes)

    def train(self, plan: Sequence[Planned], phase: str) -> list[Result]:
        """The results, in the plan's order."""
        title = f"{self.name}, {phase}"
        fetched = (self._fetch(planned.trial) for planned in plan)
        results = {result.trial.id: result for result in fetched if result}
        if results:
            echo(f"{title}: {count(len(results), 'trial')} kept from before")
        stacks = self._stacks(plan, set(results))
        tasks = []
        for number, stack in enumerate(stacks, 1):
            self.kept.begin(_ids(stack))
            part = f", stack {number} of {len(stacks)}" if len(stacks) > 1 else ""
            tasks.append(self._task(stack, title + part))
        for number, learned in self.workers.run(tasks, fit):
            results |= {result.trial.id: result for result in self._save(stacks[number], learned)}
            self.kept.end(_ids(stacks[number]))
        return [results[trial] for trial in _ids(plan)]

    def _fetch(self, trial: Trial) -> Result | None:
        result = self.kept.fetch(trial.id, self.folder)
        return result and result.described_as(trial)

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
        images = sum(map(len, planned.splits.by_name().values()))
        shape = self.inputs.table(recipe).shape[1:]
        return self._trial_bytes(recipe, shape, images, len(self.dataset.classes))

    def _task(self, stack: list[Planned], title: str) -> Task:
        first, recipe = stack[0], stack[0].trial.recipe
        job = Job(
            recipes=[planned.trial.recipe for planned in stack],
            splits=self.inputs.splits(recipe, first.splits),
            classes=len(self.dataset.classes),
            seed=first.trial.seed,
            last_epoch=first.last_epoch,
            grid=self.inputs.grid(recipe) if first.trial.role in DRAWN_ROLES else None,
            checkpoint=self.kept.checkpoint(_ids(stack)),
            checkpoint_seconds=self.checkpoint_seconds,
        )

        def listener(position: int, record: dict[str, float]) -> None:
            if self.watcher:
                self.watcher.log_epoch(stack[position].trial, record)

        return Task(title, job, self.inputs.table(recipe), listener)

    def _save(self, stack: list[Planned], learned: list[Learned]) -> list[Result]:
        places: dict[str, Arrays] = {
            side: {"row": rows, "identity": self.dataset.identities[rows]}
            for side, rows in stack[0].splits.by_name().items()
        }
        if (points := self.inputs.grid_points(stack[0].trial.recipe)) is not None:
            places["grid"] = {"point": points}
        results = []
        for planned, own in zip(stack, learned, strict=True):
            result = Result.save(
                self.folder,
                planned.trial,
                status=own.status,
                parameters=own.parameters,
                measures=own.measures,
                history=own.history,
                weights=own.weights,
                scores=own.scores,
                predictions={side: one | places[side] for side, one in own.predictions.items()},
            )
            self.kept.add(result)
            if self.watcher:
                self.watcher.log_result(result)
            results.append(result)
        return results


def _workers(run: RunConfig, users_code: dict[str, bytes]) -> AbstractContextManager[Workers]:
    if run.ray_address:
        from fitgap.training.workers.cluster import connected

        return connected(run, users_code)
    device = machine.choose_device(run)
    if device == "mps":
        echo(machine.ON_MPS)
    if device == "cuda" and len(cards := machine.cards()) > 1:
        return one_process_each(device, cards, users_code)
    return nullcontext(ThisProcess(device))


@contextmanager
def open_trainer(
    params: Params, name: str, dataset: Dataset, splits: Splits, watcher: Watcher | None = None
) -> Iterator[StackTrainer]:
    """For one study of a project, on the workers that its `run` section names."""
    machine.use_threads(params.run.workers)
    planners = {
        study.name: Planner(study, dataset, splits, params.split)
        for study in params.studies.values()
    }
    # All studies, so that a mistake in the last is not found after the others have trained.
    for planner in planners.values():
        planner.check()
        for reference in planner.users_code:
            user_code.load_function(reference)
    planner, seconds = planners[name], params.run.checkpoint_seconds
    with _workers(params.run, planner.users_files) as workers:
        folder, cache = paths.in_project(paths.MODELS) / name, TrialCache.in_project()
        yield StackTrainer(planner, folder, workers, cache, seconds, watcher)
