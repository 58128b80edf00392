"""Where stacks train: in this process, or in a process for each GPU. `cluster.py` adds Ray."""

import dataclasses
import functools
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from fitgap.config import paths
from fitgap.config.user_code import StoredCode
from fitgap.errors import UserError
from fitgap.models.devices import has_bfloat16
from fitgap.training import hardware
from fitgap.training.fit import StackJob, TrialOutput, fit
from fitgap.training.module import Metrics

# Is given a job's index, a member's index in that job's stack, and a new row of its history.
JobLogger = Callable[[int, int, Metrics], None]
# Is given a job's index, and the epochs or solver iterations that it has done.
JobProgress = Callable[[int, float], None]
# Each job's index with its outputs, in the order in which they finish.
FinishedJobs = Iterator[tuple[int, list[TrialOutput]]]


class Workers(Protocol):
    # Where this process computes features.
    device: str
    # How many stacks can train at once, and the memory that each may fill.
    slots: int
    max_stack_bytes: int
    # Decides `precision: auto`, and with it the trials' ids.
    has_bfloat16: bool
    # For the console, such as "the CPU".
    description: str

    def run(
        self, jobs: Sequence[StackJob], log_epoch: JobLogger, report_progress: JobProgress
    ) -> FinishedJobs: ...


class ThisProcess:
    """Trains one stack after another."""

    def __init__(self, device: str) -> None:
        self.device, self.slots = device, 1
        self.max_stack_bytes = hardware.max_stack_bytes(device)
        self.has_bfloat16 = has_bfloat16(device)
        self.description = "the GPU" if device == "cuda" else "the CPU"

    def run(
        self, jobs: Sequence[StackJob], log_epoch: JobLogger, report_progress: JobProgress
    ) -> FinishedJobs:
        # MPS lacks float64, in which every trial is measured.
        device = "cpu" if self.device == "mps" else self.device
        for index, job in enumerate(jobs):
            log_job = functools.partial(log_epoch, index)
            yield index, fit(job, device, log_job, functools.partial(report_progress, index))


def without_table(job: StackJob) -> StackJob:
    """Returns the job as it is sent to a worker, which gets the shared table by other means."""
    return dataclasses.replace(job, table=np.empty(0))


def as_completed(
    futures: list[Future[Any]], epochs: Any, log_epoch: JobLogger, report_progress: JobProgress
) -> FinishedJobs:
    """Waits for the jobs. `epochs` is a queue on which workers put the arguments of `log_epoch`."""
    pending = {future: index for index, future in enumerate(futures)}
    failures = []
    while pending:
        done = wait(pending, timeout=1, return_when=FIRST_COMPLETED).done
        while not epochs.empty():
            job, member, metrics = epochs.get()
            log_epoch(job, member, metrics)
            report_progress(job, metrics["epoch"])
        for future in done:
            index = pending.pop(future)
            # After a failure the other stacks go on, since their trials will be cached.
            if failure := future.exception():
                failures.append(failure)
            else:
                yield index, future.result()
    if failures:
        raise failures[0]


# Set in each worker process: the queue for `as_completed`, and the user's modules.
_epochs: Any = None
_user_code: Any = None


def _start_worker(free_gpus: Any, epochs: Any, threads: int, user_files: dict[str, bytes]) -> None:
    global _epochs, _user_code
    _epochs, _user_code = epochs, StoredCode(user_files)
    os.environ["CUDA_VISIBLE_DEVICES"] = free_gpus.get()
    hardware.use_threads(threads)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Ends this worker when the main process is killed, so that its GPU is freed."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _fit_in_worker(index: int, job: StackJob, table: Path, device: str) -> list[TrialOutput]:
    job = dataclasses.replace(job, table=np.load(table, "r"))
    with _user_code.imported():
        return fit(job, device, lambda member, metrics: _epochs.put((index, member, metrics)))


class GpuProcesses:
    """Trains a stack on each GPU of this machine. `one_process_per_gpu` makes it."""

    def __init__(self, device: str, pool: ProcessPoolExecutor, epochs: Any, slots: int) -> None:
        self.device, self.slots = device, slots
        self.max_stack_bytes = hardware.max_stack_bytes(device, slots)
        self.has_bfloat16 = has_bfloat16(device)
        self.description = f"{slots} GPUs"
        self._pool, self._epochs = pool, epochs

    def run(
        self, jobs: Sequence[StackJob], log_epoch: JobLogger, report_progress: JobProgress
    ) -> FinishedJobs:
        with tempfile.TemporaryDirectory(dir=paths.scratch_dir()) as tables:
            futures = []
            for index, job in enumerate(jobs):
                table = Path(tables, f"{id(job.table)}.npy")
                if not table.exists():
                    np.save(table, job.table)
                arguments = (index, without_table(job), table, self.device)
                futures.append(self._pool.submit(_fit_in_worker, *arguments))
            try:
                yield from as_completed(futures, self._epochs, log_epoch, report_progress)
            except BrokenProcessPool:
                raise UserError(
                    "A training process was killed, perhaps for lack of memory. Run dvc repro to "
                    "go on; CUDA_VISIBLE_DEVICES=0 keeps to one GPU."
                ) from None


@contextmanager
def one_process_per_gpu(
    device: str, gpus: Sequence[str], user_files: dict[str, bytes]
) -> Iterator[GpuProcesses]:
    """Starts the workers. `gpus` are their values of CUDA_VISIBLE_DEVICES."""
    context = multiprocessing.get_context("spawn")
    free_gpus, epochs = context.SimpleQueue(), context.Queue()
    for gpu in gpus:
        free_gpus.put(gpu)
    threads = max(1, torch.get_num_threads() // len(gpus))
    other_children = multiprocessing.active_children()
    pool = ProcessPoolExecutor(
        len(gpus), context, _start_worker, (free_gpus, epochs, threads, user_files)
    )
    try:
        yield GpuProcesses(device, pool, epochs, len(gpus))
    finally:
        # After Ctrl-C the pool would wait for its stacks to finish.
        for worker in set(multiprocessing.active_children()).difference(other_children):
            worker.kill()
        pool.shutdown(cancel_futures=True)
