"""Fifty seeded kills of `dvc repro`, `gate` and `rollback`, each followed by the same command."""

import contextlib
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from mlflow import MlflowClient

from benchmarks import work
from benchmarks.timing import timed
from fitgap import cli

KILLS = {"repro": 14, "gate": 18, "rollback": 18}
WRITES = (
    *("create_registered_model", "create_model_version", "set_model_version_tag"),
    *("set_registered_model_alias", "set_registered_model_tag", "delete_registered_model_tag"),
)
STUDY = {"model": "mlp", "hidden": 16, "epochs": 40, "sweep": {"weight_decay": [0, 1e-3]}}


def _asked(folder: Path, query: str) -> list[Any]:
    with contextlib.closing(sqlite3.connect(folder / "mlflow.db")) as store:
        return sorted(store.execute(query).fetchall())


def _results(folder: Path) -> Any:
    files = (path for top in ("models", "reports") for path in (folder / top).rglob("*"))
    runs = _asked(
        folder,
        "SELECT status, (SELECT coalesce(max(value), '') FROM tags WHERE run_uuid = runs.run_uuid "
        "AND key = 'fitgap.result') FROM runs WHERE lifecycle_stage = 'active'",
    )
    return {str(one.relative_to(folder)): one.read_bytes() for one in files if one.is_file()}, runs


def _registry(folder: Path) -> Any:
    versions = _asked(folder, "SELECT version FROM model_versions")
    barred = _asked(folder, "SELECT version FROM model_version_tags WHERE key LIKE '%rolled_back'")
    return _asked(folder, "SELECT version FROM registered_model_aliases"), versions, barred


def _kill_repro(folder: Path, seconds: float, how: int) -> None:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(["dvc", "repro"], cwd=folder, start_new_session=True, **quiet)
    with contextlib.suppress(psutil.TimeoutExpired):
        process.wait(seconds)
    with contextlib.suppress(psutil.NoSuchProcess):
        started = [process, *process.children(recursive=True)]
        os.killpg(process.pid, how)
        psutil.wait_procs(started)


def _dying(write: Callable[..., Any], moments: Any, fatal: int) -> Callable[..., Any]:
    def method(*arguments: Any, **keys: Any) -> Any:
        for step in (lambda: None, lambda: write(*arguments, **keys)):
            made = step()
            if next(moments) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
        return made

    return method


def _command(folder: Path, name: str, seconds: float | None = None, moment: int = -1) -> int | None:
    """In a fork, so that a kill falls in its work and not among its imports."""

    def run() -> None:
        os.chdir(folder)
        moments = itertools.count()
        for write in WRITES:
            setattr(MlflowClient, write, _dying(getattr(MlflowClient, write), moments, moment))
        sys.argv, sys.stdout = ["fitgap", name], (folder / "said").open("w")
        cli.main()

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    process.join(seconds)
    process.kill()
    process.join()
    return process.exitcode


def kills(root: Path, _: int) -> None:
    seeded, recovered = random.Random(0), dict.fromkeys(KILLS, 0)
    start = work.make_project(root / "start", STUDY, "xor")

    def copy(source: Path) -> Path:
        shutil.rmtree(root / "killed", ignore_errors=True)
        return shutil.copytree(source, root / "killed")

    unbroken = shutil.copytree(start, root / "unbroken")
    seconds, wanted = timed("dvc", "repro", cwd=unbroken).seconds, _results(unbroken)
    for number in range(KILLS["repro"]):
        # One in each stretch of the run, so that every stage is hit.
        moment = seconds * (number + seeded.random()) / KILLS["repro"]
        _kill_repro(folder := copy(start), moment, seeded.choice([signal.SIGKILL, signal.SIGTERM]))
        again = subprocess.run(["dvc", "repro"], cwd=folder, capture_output=True, text=True)
        recovered["repro"] += (sound := not again.returncode and _results(folder) == wanted)
        if not sound:
            print(f"  Not recovered from {moment:.1f} s: {again.stderr[-300:]}", flush=True)

    # Ever better models, so that the gate has a champion to replace.
    for images in (10, 40, None):
        params = json.loads((unbroken / "params.yaml").read_text())
        params["studies"]["study"]["train_size"] = images
        (unbroken / "params.yaml").write_text(json.dumps(params))
        timed("dvc", "repro", cwd=unbroken)
        if images:
            _command(unbroken, "gate")
    for name, writes in (("gate", 3), ("rollback", 4)):
        (unbroken / "said").unlink()
        before, began = shutil.copytree(unbroken, root / name), time.perf_counter()
        _command(unbroken, name)
        seconds, wanted = time.perf_counter() - began, _registry(unbroken)
        print(f"  After {name}: the champion, the versions and the barred are {wanted}")
        for number in range(KILLS[name]):
            at_a_write = {"moment": number} if number < 2 * writes else {}
            _command(
                folder := copy(before), name, **at_a_write or {"seconds": seeded.random() * seconds}
            )
            # Nobody repeats a rollback that has said it is done.
            done = name == "rollback" and "now version" in "".join(
                map(Path.read_text, folder.glob("said"))
            )
            status = 0 if done else _command(folder, name)
            recovered[name] += not status and _registry(folder) == wanted
    told = ", ".join(f"{name} {recovered[name]} of {count}" for name, count in KILLS.items())
    print(f"- Recovered: **{told}**, target all.")
