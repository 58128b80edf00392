"""Several GPUs of one machine, with a process for each."""

import multiprocessing
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fitgap.config import paths
from fitgap.config.user_code import StoredCode
from fitgap.errors import UserError
from fitgap.models.devices import has_bfloat16
from fitgap.training import machine
from fitgap.training.fit import Learned, fit
from fitgap.training.job import Job
from fitgap.training.workers.local import Finished, Task, Work, as_they_finish

# In a worker: the queue on which it reports each epoch, and the user's code.
_records: Any = None
_code: Any = None


def _end_with_parent() -> None:
    """Or a killed run would leave its GPUs busy."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _start_worker(cards: Any, records: Any, threads: int, users_code: dict[str, bytes]) -> None:
    global _records, _code
    _records, _code = records, StoredCode(users_code)
    os.environ["CUDA_VISIBLE_DEVICES"] = cards.get()
    machine.use_threads(threads)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _train(work: Work, number: int, job: Job, table: Path, device: str) -> list[Learned]:
    arguments = job.arguments(np.load(table, "r"), device)
    with _code.imported():
        return work(**arguments, listener=lambda *told: _records.put((number, *told)))


class Processes:
    def __init__(self, device: str, pool: ProcessPoolExecutor, records: Any, slots: int) -> None:
        self.device, self.slots, self.room = device, slots, machine.room_for_stacks(device, slots)
        self._pool, self._records, self.has_bfloat16 = pool, records, has_bfloat16(device)

    def run(self, tasks: Sequence[Task], work: Work = fit) -> Finished:
        with tempfile.TemporaryDirectory(dir=paths.scratch_dir()) as shared:
            futures = []
            for number, task in enumerate(tasks):
                table = Path(shared, f"{id(task.table)}.npy")
                if not table.exists():
                    np.save(table, task.table)
                task.announce(f"{self.device}, one of {self.slots}")
                futures.append(
                    self._pool.submit(_train, work, number, task.job, table, self.device)
                )
            try:
                yield from as_they_finish(tasks, futures, self._records)
            except BrokenProcessPool:
                raise UserError(
                    "A training process was killed, perhaps for lack of memory. Run dvc repro to "
                    "go on; CUDA_VISIBLE_DEVICES=0 keeps to one GPU."
                ) from None


@contextmanager
def one_process_each(
    device: str, cards: Sequence[str], users_code: dict[str, bytes] | None = None
) -> Iterator[Processes]:
    """`cards` are values for CUDA_VISIBLE_DEVICES."""
    spawning = multiprocessing.get_context("spawn")
    free, records = spawning.SimpleQueue(), spawning.Queue()
    for card in cards:
        free.put(card)
    shared = (free, records, max(1, torch.get_num_threads() // len(cards)), users_code or {})
    others = multiprocessing.active_children()
    pool = ProcessPoolExecutor(len(cards), spawning, _start_worker, shared)
    try:
        yield Processes(device, pool, records, len(cards))
    finally:
        # After Ctrl-C the pool would wait for its stacks to finish.
        for worker in set(multiprocessing.active_children()).difference(others):
            worker.kill()
        pool.shutdown(cancel_futures=True)
