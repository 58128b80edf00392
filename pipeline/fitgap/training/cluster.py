"""Trains on a Ray cluster. Ray places the stacks, moves the data and retries lost work."""

import dataclasses
import logging
import math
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
from fitgap.training import hardware
from fitgap.training.fit import StackJob, TrialOutput, fit
from fitgap.training.workers import (
    FinishedJobs,
    JobLogger,
    JobProgress,
    as_completed,
    without_table,
)
from fitgap.utils.console import mask_credentials

MAX_RETRIES = 3
# Ray does not say how much memory a GPU has.
ASSUMED_GPU_BYTES = 8 * 2**30


@dataclasses.dataclass(frozen=True)
class TaskContext:
    """What every Ray task of a study needs besides its job."""

    device: str
    threads: int
    # The fingerprint of fitgap's training code on the driver.
    fitgap_code: str
    user_files: dict[str, bytes]
    # For the arguments of a `JobLogger`.
    epochs: Queue


def _fit_on_node(
    index: int, job: StackJob, table: np.ndarray, context: TaskContext
) -> list[TrialOutput]:
    if fingerprints.package_code(fingerprints.TRAINING_CODE) != context.fitgap_code:
        raise UserError("A Ray node has another version of fitgap. Install the same on every node.")
    hardware.use_threads(context.threads)
    with StoredCode(context.user_files).imported():
        return fit(
            dataclasses.replace(job, table=table),
            context.device,
            lambda member, metrics: context.epochs.put((index, member, metrics)),
        )


class RayCluster:
    def __init__(self, run: RunConfig, user_files: dict[str, bytes]) -> None:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        on_gpu = run.device != "cpu" and any(node["Resources"].get("GPU") for node in nodes)
        if run.device == "cuda" and not on_gpu:
            raise UserError("params.yaml: run.device: cuda, but the Ray cluster has no GPU.")
        self.description = f"Ray's {'GPUs' if on_gpu else 'CPUs'}"
        threads = run.workers or 1
        self._task_resources = {"num_cpus": threads, "num_gpus": int(on_gpu)}

        self.slots = 0
        slot_bytes = ASSUMED_GPU_BYTES if on_gpu else math.inf
        for resources in (node["Resources"] for node in nodes):
            gpus = resources.get("GPU", 0) if on_gpu else math.inf
            if slots := int(min(resources.get("CPU", 0) // threads, gpus)):
                self.slots += slots
                slot_bytes = min(slot_bytes, resources["memory"] / slots)
        if not self.slots:
            raise UserError(
                f"params.yaml: run.workers: no node of the Ray cluster has {threads} CPUs for a "
                "stack. Lower it, or add a node."
            )
        self.max_stack_bytes = int(slot_bytes // 2)
        local_device = "cpu" if run.device == "cpu" else "auto"
        self.device = hardware.choose_device(run.model_copy(update={"device": local_device}))
        remote_has_bfloat16 = ray.remote(**self._task_resources)(has_bfloat16)
        self.has_bfloat16 = on_gpu and ray.get(remote_has_bfloat16.remote("cuda"))

        # The queue lives on the head node, so that it outlasts a lost worker.
        head = next(node for node in nodes if "node:__internal_head__" in node["Resources"])
        on_head = NodeAffinitySchedulingStrategy(head["NodeID"], soft=False)
        self._context = TaskContext(
            device="cuda" if on_gpu else "cpu",
            threads=threads,
            fitgap_code=fingerprints.package_code(fingerprints.TRAINING_CODE),
            user_files=user_files,
            epochs=Queue(actor_options={"num_cpus": 0, "scheduling_strategy": on_head}),
        )
        # Each table with its reference in Ray's object store, by the table's id. Holding the
        # table keeps its id from being used again.
        self._tables: dict[int, tuple[np.ndarray, Any]] = {}

    def run(
        self, jobs: Sequence[StackJob], log_epoch: JobLogger, report_progress: JobProgress
    ) -> FinishedJobs:
        # `num_gpus` must be set here for Ray to start a new process for each task, on its GPU.
        task = ray.remote(max_retries=MAX_RETRIES, **self._task_resources)(_fit_on_node)
        futures = []
        for index, job in enumerate(jobs):
            if id(job.table) not in self._tables:
                self._tables[id(job.table)] = job.table, ray.put(job.table)
            _, table = self._tables[id(job.table)]
            # Workers share no disk, so a stack that is retried starts again.
            remote_job = dataclasses.replace(without_table(job), checkpoint=None)
            futures.append(task.remote(index, remote_job, table, self._context).future())
        try:
            yield from as_completed(futures, self._context.epochs, log_epoch, report_progress)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, UserError):
                raise UserError(str(cause)) from None
            raise UserError(
                f"A stack failed on the Ray cluster: {error}\n"
                "Finished trials are kept, and the next dvc repro goes on from them."
            ) from None


@contextmanager
def connect(run: RunConfig, user_files: dict[str, bytes]) -> Iterator[RayCluster]:
    try:
        ray.init(run.ray_address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RayError, RuntimeError, ValueError) as error:
        address = mask_credentials(str(run.ray_address))
        reason = mask_credentials(str(error)).partition("\n")[0]
        raise UserError(
            f"params.yaml: run.ray_address: {address} cannot be joined: {reason}\n"
            "Start the cluster, or remove the key."
        ) from None
    try:
        yield RayCluster(run, user_files)
    finally:
        ray.shutdown()
