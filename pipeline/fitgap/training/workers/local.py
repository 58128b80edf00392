"""Training in this process, and what the other kinds of workers share."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fitgap.models.devices import has_bfloat16
from fitgap.training import machine
from fitgap.training.fit import Learned, fit
from fitgap.training.job import Job
from fitgap.training.stack import Listener
from fitgap.utils.console import echo, progress
from fitgap.utils.formatting import count


@dataclass(frozen=True)
class Task:
    title: str
    job: Job
    table: np.ndarray
    listener: Listener

    def announce(self, where: str) -> None:
        trials, images = (
            count(len(self.job.recipes), "trial"),
            len(self.job.splits["train"]["rows"]),
        )
        echo(f"{self.title}: {trials} on {images:,} images ({where})")


# Is called with a job's arguments, wherever the job runs.
Work = Callable[..., list[Learned]]
# A task's position, and what its members learned.
Finished = Iterator[tuple[int, list[Learned]]]


class Workers(Protocol):
    # Where this process computes features.
    device: str
    # How many stacks train at once, and the bytes that each may fill.
    slots: int
    room: int
    # Decides `precision: auto`, and with it the trials' ids.
    has_bfloat16: bool

    def run(self, tasks: Sequence[Task], work: Work = fit) -> Finished: ...


class ThisProcess:
    def __init__(self, device: str) -> None:
        self.device, self.slots, self.room = device, 1, machine.room_for_stacks(device)
        self.has_bfloat16 = has_bfloat16(device)
        # MPS lacks float64, in which every trial is measured.
        self._trains_on = "cpu" if device == "mps" else device

    def run(self, tasks: Sequence[Task], work: Work = fit) -> Finished:
        for number, task in enumerate(tasks):
            task.announce(self._trains_on)
            recipe = task.job.recipes[0]
            exact = recipe.optimizer == "exact"
            total = None if exact else task.job.last_epoch or recipe.epochs
            with progress(task.title, total, "iterations" if exact else "epochs") as advance:
                told = {"listener": task.listener, "advance": advance}
                learned = work(**task.job.arguments(task.table, self._trains_on), **told)
            yield number, learned


def as_they_finish(tasks: Sequence[Task], futures: list[Future[Any]], records: Any) -> Finished:
    """`records` is a queue on which the workers put (task, member, record) as they train."""
    pending = {future: number for number, future in enumerate(futures)}
    failures = []
    with progress("Training", len(tasks), "stacks") as advance:
        while pending:
            done = wait(pending, timeout=1, return_when=FIRST_COMPLETED).done
            while not records.empty():
                number, position, record = records.get()
                tasks[number].listener(position, record)
            for future in done:
                number = pending.pop(future)
                # The other stacks go on, since they will be kept.
                if failure := future.exception():
                    failures.append(failure)
                else:
                    yield number, future.result()
            advance(len(tasks) - len(pending))
    if failures:
        raise failures[0]
