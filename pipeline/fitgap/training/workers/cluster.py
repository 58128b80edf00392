"""A Ray cluster. Ray places the stacks, moves the data and retries what a lost worker held."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fitgap.config import fingerprints
from fitgap.config.params import RunConfig
from fitgap.config.user_code import StoredCode
from fitgap.errors import UserError
from fitgap.models.devices import has_bfloat16
from fitgap.training import machine
from fitgap.training.fit import Learned, fit
from fitgap.training.job import Job
from fitgap.training.workers.local import Finished, Task, Work, as_they_finish

RETRIES = 3


@dataclasses.dataclass(frozen=True)
class Briefing:
    """What every task of a study is told."""

    device: str
    threads: int
    fitgap_code: str
    users_code: dict[str, bytes]
    records: Queue


def _train(
    work: Work, number: int, job: Job, table: np.ndarray, briefing: Briefing
) -> list[Learned]:
    if fingerprints.package_code(fingerprints.TRAINING_CODE) != briefing.fitgap_code:
        raise UserError("A Ray node has another version of fitgap. Install the same on every node.")
    machine.use_threads(briefing.threads)
    with StoredCode(briefing.users_code).imported():
        arguments = job.arguments(table, briefing.device)
        return work(**arguments, listener=lambda *told: briefing.records.put((number, *told)))


class Cluster:
    def __init__(self, run: RunConfig, users_code: dict[str, bytes]) -> None:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        offers = [node["Resources"] for node in nodes]
        on_gpu = run.device != "cpu" and any(offer.get("GPU") for offer in offers)
        if run.device == "cuda" and not on_gpu:
            raise UserError("params.yaml: run.device: cuda, but the Ray cluster has no GPU.")
        threads = run.workers or 1
        self._needs = {"num_cpus": threads, "num_gpus": int(on_gpu)}
        at_once = [
            int(min(offer.get("CPU", 0) // threads, offer.get("GPU", 0) if on_gpu else np.inf))
            for offer in offers
        ]
        if not any(at_once):
            raise UserError(
                f"params.yaml: run.workers: no node of the Ray cluster has {threads} CPUs for a "
                "stack. Lower it, or add a node."
            )
        self.device = machine.choose_device(
            RunConfig(device="cpu" if run.device == "cpu" else "auto")
        )
        self.slots = sum(at_once)
        asked = ray.remote(**self._needs)(has_bfloat16)
        self.has_bfloat16 = on_gpu and ray.get(asked.remote("cuda"))
        shares = (
            one["memory"] / slots for one, slots in zip(offers, at_once, strict=True) if slots
        )
        self.room = int(min(*shares, machine.SMALL_GPU if on_gpu else np.inf) // 2)

        head = next(one for one in nodes if "node:__internal_head__" in one["Resources"])
        on_head = NodeAffinitySchedulingStrategy(head["NodeID"], soft=False)
        records = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": on_head})
        code = fingerprints.package_code(fingerprints.TRAINING_CODE)
        self._briefing = Briefing("cuda" if on_gpu else "cpu", threads, code, users_code, records)
        # Ray copies an object to a node once, and the node's workers share it.
        self._sent: dict[int, Any] = {}

    def run(self, tasks: Sequence[Task], work: Work = fit) -> Finished:
        # Only when told of its GPU here does Ray give each task a new process, on its own card.
        train = ray.remote(max_retries=RETRIES, **self._needs)(_train)
        futures = []
        for number, task in enumerate(tasks):
            if id(task.table) not in self._sent:
                self._sent[id(task.table)] = ray.put(task.table)
            task.announce(f"Ray, {self._briefing.device}")
            # Workers share no disk, so a stack that is retried starts again.
            job = dataclasses.replace(task.job, checkpoint=None)
            made = train.remote(work, number, job, self._sent[id(task.table)], self._briefing)
            futures.append(made.future())
        try:
            yield from as_they_finish(tasks, futures, self._briefing.records)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, UserError):
                raise UserError(str(cause)) from None
            raise UserError(
                f"A stack failed on the Ray cluster: {error}\n"
                "Finished trials are kept, and the next dvc repro goes on from them."
            ) from None


@contextmanager
def connected(run: RunConfig, users_code: dict[str, bytes]) -> Iterator[Cluster]:
    try:
        ray.init(run.ray_address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RayError, RuntimeError, ValueError) as error:
        raise UserError(
            f"params.yaml: run.ray_address: {run.ray_address} cannot be joined: "
            f"{str(error).partition(chr(10))[0]}\nStart the cluster, or remove the key."
        ) from None
    try:
        yield Cluster(run, users_code)
    finally:
        ray.shutdown()
