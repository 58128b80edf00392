"""Whole commands, as a user waits for them, against those of the first release."""

import io
import json
import subprocess
import tarfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import Timing, show, timed
from fitgap.project.files import read_json

CHECKOUT, FIRST_RELEASE = Path(__file__).parents[1], "4a8540d"
FILES = 100_000

Runner = Callable[..., Timing]


def released(folder: Path) -> Path:
    """The first release's package, out of this repository's history."""
    command = ["git", "archive", FIRST_RELEASE, "pipeline"]
    packed = subprocess.run(command, cwd=CHECKOUT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder / "pipeline"


def _projects(root: Path, *options: str) -> dict[str, tuple[Path, Runner]]:
    """One for each version, made by its own `fitgap init`."""
    made = {}
    root.mkdir(exist_ok=True)
    for name, package in ((FIRST_RELEASE, released(root)), ("now", CHECKOUT / "pipeline")):
        # An installed package has its bytecode.
        timed("python", "-m", "compileall", "-q", package, cwd=root)
        start, folder = ("env", f"PYTHONPATH={package}"), root / name
        timed(*start, "fitgap", "init", folder, *options, cwd=root)
        made[name] = folder, lambda *command, at=folder, by=start: timed(*by, *command, cwd=at)
    return made


def _repro(title: str, rounds: list[dict[str, tuple[Path, Runner]]], target: str) -> None:
    timings = [{name: run("dvc", "repro") for name, (_, run) in own.items()} for own in rounds]
    show(title, {name: [own[name] for own in timings] for name in rounds[0]}, target)
    for name, (folder, _) in rounds[0].items():
        studies = read_json(folder / "reports/metrics.json").values()
        errors = ", ".join(f"{one['test_error']:.1%}" for one in studies)
        print(f"  Test errors of {name}: {errors}", flush=True)


def classroom(root: Path, repeats: int) -> None:
    rounds = [_projects(root / str(at), "--example", "classroom") for at in range(repeats)]
    _repro("classroom, from nothing", rounds, "2x")
    for params in root.glob("*/*/params.yaml"):
        params.write_text(params.read_text().replace("0.1, 1, 10]", "0.1, 1, 10, 30]"))
    _repro("The same, with one more decay", rounds, "2x")


def default(root: Path, repeats: int) -> None:
    _repro("The default project", [_projects(root / str(at)) for at in range(repeats)], "1x")


def idle(root: Path, repeats: int) -> None:
    random = np.random.default_rng(0)
    for number in range(FILES):
        path = root / f"images/{number % 10}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(8, 8), dtype=np.uint8)).save(path)
    projects = _projects(root)
    params = {"data": {"source": str(root / "images")}, "studies": {"a": {"train_size": 100}}}
    for folder, _ in projects.values():
        (folder / "params.yaml").write_text(json.dumps(params))
    with ThreadPoolExecutor() as both:
        list(both.map(lambda project: project[1]("dvc", "repro"), projects.values()))
    _repro(f"Nothing to do, {FILES:,} files", [projects] * repeats, "5x")
