"""Kills `dvc repro`, `gate` and `rollback` fifty times, and checks that a rerun recovers."""

import contextlib
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from mlflow import MlflowClient

from benchmarks import work
from benchmarks.timing import time_command
from fitgap import cli

NUM_KILLS = {"repro": 14, "gate": 18, "rollback": 18}
# How many writes of each command get a kill just before and just after them.
NUM_WRITES = {"gate": 3, "rollback": 4}
REGISTRY_WRITES = (
    "create_registered_model",
    "create_model_version",
    "set_model_version_tag",
    "set_registered_model_alias",
    "set_registered_model_tag",
    "delete_registered_model_tag",
)
STUDY = {"model": "mlp", "hidden": 16, "epochs": 40, "sweep": {"weight_decay": [0, 1e-3]}}
OUTPUT_FILE = "stdout.txt"


@dataclass(frozen=True)
class PipelineState:
    # The contents of models/ and reports/, by relative path.
    files: dict[Path, bytes]
    # Each MLflow run's status, and its fitgap.result tag.
    runs: list[tuple[str, str]]


@dataclass(frozen=True)
class RegistryState:
    """The registry's version numbers."""

    champions: list[int]
    versions: list[int]
    rolled_back: list[int]


def kills(root: Path) -> None:
    rng = random.Random(0)
    fresh = work.make_project(root / "fresh", STUDY, "xor")
    reference = shutil.copytree(fresh, root / "reference")
    recovered = {"repro": _count_repro_recoveries(fresh, reference, rng)}

    # Train ever better models, so that the gate has a champion to replace.
    for train_size in (10, 40, None):
        params = json.loads((reference / "params.yaml").read_text())
        params["studies"]["study"]["train_size"] = train_size
        (reference / "params.yaml").write_text(json.dumps(params))
        time_command("dvc", "repro", cwd=reference)
        if train_size is not None:
            _run_in_fork(reference, "gate")
    for command in ("gate", "rollback"):
        recovered[command] = _count_command_recoveries(command, reference, rng)

    counts = ", ".join(f"{name} {recovered[name]} of {count}" for name, count in NUM_KILLS.items())
    print(f"- Recovered: **{counts}**.")


def _count_repro_recoveries(fresh: Path, reference: Path, rng: random.Random) -> int:
    """Runs the pipeline in `reference`, and counts the killed runs that end in the same state."""
    seconds = time_command("dvc", "repro", cwd=reference).seconds
    expected = _read_pipeline_state(reference)
    recovered = 0
    for index in range(NUM_KILLS["repro"]):
        # One kill in each equal part of the run, so that every stage is hit.
        delay = seconds * (index + rng.random()) / NUM_KILLS["repro"]
        folder = _copy_project(fresh)
        _kill_repro(folder, delay, rng.choice([signal.SIGKILL, signal.SIGTERM]))
        rerun = subprocess.run(["dvc", "repro"], cwd=folder, capture_output=True, text=True)
        if rerun.returncode == 0 and _read_pipeline_state(folder) == expected:
            recovered += 1
        else:
            print(f"  Not recovered from {delay:.1f} s: {rerun.stderr[-300:]}", flush=True)
    return recovered


def _count_command_recoveries(command: str, reference: Path, rng: random.Random) -> int:
    """Runs the command in `reference`, and counts the killed runs that end in the same state."""
    (reference / OUTPUT_FILE).unlink()
    before = shutil.copytree(reference, reference.with_name(f"before-{command}"))
    start = time.perf_counter()
    _run_in_fork(reference, command)
    seconds = time.perf_counter() - start
    expected = _read_registry_state(reference)
    print(f"  After {command}: {expected}")

    recovered = 0
    for index in range(NUM_KILLS[command]):
        folder = _copy_project(before)
        if index < 2 * NUM_WRITES[command]:
            _run_in_fork(folder, command, kill_at_point=index)
        else:
            _run_in_fork(folder, command, kill_after_seconds=rng.random() * seconds)
        # A user would not repeat a rollback that has said it is done.
        output = folder / OUTPUT_FILE
        done = command == "rollback" and output.exists() and "now version" in output.read_text()
        exit_status = 0 if done else _run_in_fork(folder, command)
        if exit_status == 0 and _read_registry_state(folder) == expected:
            recovered += 1
    return recovered


def _copy_project(project: Path) -> Path:
    """Copies a project over the copy that was killed last."""
    copy = project.with_name("killed")
    shutil.rmtree(copy, ignore_errors=True)
    return shutil.copytree(project, copy)


def _kill_repro(folder: Path, delay: float, signal_number: int) -> None:
    process = psutil.Popen(
        ["dvc", "repro"],
        cwd=folder,
        start_new_session=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    with contextlib.suppress(psutil.TimeoutExpired):
        process.wait(delay)
    with contextlib.suppress(psutil.NoSuchProcess):
        processes = [process, *process.children(recursive=True)]
        os.killpg(process.pid, signal_number)
        psutil.wait_procs(processes)


def _run_in_fork(
    folder: Path,
    command: str,
    kill_after_seconds: float | None = None,
    kill_at_point: int | None = None,
) -> int | None:
    """Runs a fitgap command, and returns its exit status.

    It is forked, so that a kill hits its work and not its imports. Point 0 is just before its
    first write to the registry, point 1 just after it, point 2 just before the second, and so on.
    """

    def run() -> None:
        os.chdir(folder)
        points = itertools.count()
        for name in REGISTRY_WRITES:
            write = getattr(MlflowClient, name)
            setattr(MlflowClient, name, _add_kill_points(write, points, kill_at_point))
        sys.argv = ["fitgap", command]
        sys.stdout = (folder / OUTPUT_FILE).open("w")
        cli.main()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(kill_after_seconds)
    process.kill()
    process.join()
    return process.exitcode


def _add_kill_points(
    write: Callable[..., Any], points: Iterator[int], kill_at_point: int | None
) -> Callable[..., Any]:
    def pass_point() -> None:
        if next(points) == kill_at_point:
            os.kill(os.getpid(), signal.SIGKILL)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        pass_point()
        result = write(*args, **kwargs)
        pass_point()
        return result

    return wrapper


def _read_pipeline_state(folder: Path) -> PipelineState:
    outputs = [*(folder / "models").rglob("*"), *(folder / "reports").rglob("*")]
    files = {path.relative_to(folder): path.read_bytes() for path in outputs if path.is_file()}
    with work.open_mlflow_copy(folder) as client:
        runs = [
            (run.info.status, run.data.tags.get("fitgap.result", ""))
            for run in work.list_runs(client)
        ]
    return PipelineState(files, sorted(runs))


def _read_registry_state(folder: Path) -> RegistryState:
    with work.open_mlflow_copy(folder) as client:
        models = client.search_registered_models()
        versions = client.search_model_versions()
    return RegistryState(
        champions=sorted(int(version) for model in models for version in model.aliases.values()),
        versions=sorted(int(version.version) for version in versions),
        rolled_back=sorted(
            int(version.version) for version in versions if "fitgap.rolled_back" in version.tags
        ),
    )
