"""python -m benchmarks [CASE ...]: prints each case's figures as Markdown."""

import argparse
import platform
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import joblib

from benchmarks import contests, growth, overheads

CASES: dict[str, Callable[[Path, int], None]] = {
    "start-up": overheads.start_up,
    "tracking": overheads.tracking,
    "loop": contests.plain_loop,
    "solver": contests.solver,
    "usual": contests.usual_recipe,
    "growth": growth.sweeps,
    "folder": growth.folders,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"all by default: {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "mlflow", "scikit-learn"))
    print(f"{joblib.cpu_count()} {platform.machine()} cores, {libraries}", flush=True)
    for name in given.cases or CASES:
        print(f"\n## {name}\n", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](Path(folder), given.repeats)


main()
