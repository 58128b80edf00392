"""Runs a program, and says how long it took and how much memory it held."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

SECONDS_BETWEEN_LOOKS = 0.25


@dataclass(frozen=True)
class Timing:
    seconds: float
    # The most that a process and its children held together.
    peak_bytes: int
    # What the program said of its work.
    said: dict[str, Any] = field(default_factory=dict)


def _watch_memory(root: psutil.Process, seen: list[int], ended: threading.Event) -> None:
    while not ended.wait(SECONDS_BETWEEN_LOOKS):
        with contextlib.suppress(psutil.Error):
            seen.append(sum(one.memory_info().rss for one in (root, *root.children(True))))


def timed(*command: object, cwd: Path) -> Timing:
    """A program that ends by printing JSON with `seconds` has timed its own work."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("MLFLOW_TRACKING_URI", "DVC_ROOT")
    }
    checkout = Path(__file__).parents[1]
    environment["PYTHONPATH"] = f"{checkout}{os.pathsep}{checkout / 'pipeline'}"
    seen, ended = [0], threading.Event()
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = psutil.Popen(
            list(map(str, command)), cwd=cwd, env=environment, stdout=log, stderr=subprocess.STDOUT
        )
        threading.Thread(target=_watch_memory, args=(process, seen, ended), daemon=True).start()
        status = process.wait()
        seconds = time.perf_counter() - start
        ended.set()
        log.seek(0)
        lines = log.read().splitlines()
    if status:
        sys.exit("\n".join([*lines[-30:], f"{command} failed."]))
    said = json.loads(lines[-1]) if lines and lines[-1].startswith("{") else {}
    return Timing(said.get("seconds", seconds), max(seen), said)


def timed_module(name: str, *arguments: object, cwd: Path) -> Timing:
    return timed(sys.executable, "-m", name, *arguments, cwd=cwd)


def spread(values: Sequence[float], unit: str) -> str:
    median = f"{statistics.median(values):.3g}{unit}"
    return median if len(values) == 1 else f"{median} ({min(values):.3g} to {max(values):.3g})"


def cost(timings: Sequence[Timing]) -> str:
    seconds = spread([one.seconds for one in timings], " s")
    peak = max(one.peak_bytes for one in timings)
    return f"{seconds}, {peak / 1e9:.2f} GB" if peak else seconds


def ratios(these: Sequence[Timing], those: Sequence[Timing]) -> list[float]:
    """Round by round, since a shared machine's speed drifts."""
    return [this.seconds / that.seconds for this, that in zip(these, those, strict=True)]


def show(work: str, sides: dict[str, Sequence[Timing]], target: str) -> None:
    """The ratio is the first side's time over the second's."""
    costs = "; ".join(f"{name}: {cost(timings)}" for name, timings in sides.items())
    ratio = spread(ratios(*list(sides.values())[:2]), "x")
    print(f"- {work}: **{ratio}**, target {target}. {costs}", flush=True)
