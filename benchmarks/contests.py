"""fitgap against a peer on the same work. A contest in which the results differ is void."""

import gzip
import sqlite3
import statistics
import sys
import timeit
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from benchmarks import work
from benchmarks.timing import Timing, show, timed, timed_module
from fitgap.data.dataset import SPLITS, Dataset
from fitgap.data.sources.public import IDX_FILES, SAMPLE_FOLDER
from fitgap.results import StudyResults
from fitgap.training.products import row_products

Trials = Sequence[dict[str, float]]

# Another order of batches, or other rounding, moves a convnet's test error by about a point.
SAME_ERROR = {"linear": 0.01, "convnet": 0.02}
SAME_OBJECTIVE = 1e-3
# The quickest ways that reach the same result; docs/speed.md lists the others.
SCIKIT_LEARN = ("newton-cg", 5e-5)
LOADER_WORKERS = 2


def _require_same_errors(model: str, ours: Trials, theirs: Trials) -> None:
    pairs = zip(ours, theirs, strict=True)
    apart = max(abs(one["test_error"] - other["test_error"]) for one, other in pairs)
    print(f"  Test errors differ by at most {100 * apart:.2f} points.", flush=True)
    if apart > SAME_ERROR[model]:
        sys.exit("The two sides reached different results.")


def plain_loop(root: Path, repeats: int) -> None:
    for study, target in ((work.LINEAR, "3x"), (work.CONVNET, "1.5x")):
        folder, theirs, ours = work.ready_to_train(root / study["model"], study), [], []
        for _ in range(repeats):
            theirs.append(timed_module("benchmarks.peers.loop", cwd=folder))
            ours.append(timed_module("benchmarks.ours.stack", *SPLITS, cwd=folder))
        show(study["model"], {"plain loop": theirs, "fitgap": ours}, target)
        _require_same_errors(study["model"], ours[0].said["trials"], theirs[0].said["trials"])


def _require_tracked(folder: Path, points: int) -> None:
    with closing(sqlite3.connect(folder / "mlflow.db")) as store:
        (logged,) = store.execute(
            "SELECT count(*) FROM metrics WHERE key = 'test_error'"
        ).fetchone()
    if logged != points:
        sys.exit(f"MLflow has {logged} of {points} test errors, so tracking was not all timed.")


def _usual_sweep(folder: Path, decays: Sequence[float]) -> Timing:
    raw = folder / "FashionMNIST/raw"
    raw.mkdir(parents=True, exist_ok=True)
    for name in IDX_FILES:
        unpacked = gzip.decompress((SAMPLE_FOLDER / name).read_bytes())
        (raw / name).with_suffix("").write_bytes(unpacked)
    runs = [
        timed_module("benchmarks.peers.usual", one, LOADER_WORKERS, cwd=folder) for one in decays
    ]
    seconds, peak = sum(one.seconds for one in runs), max(one.peak_bytes for one in runs)
    return Timing(seconds, peak, {"trials": [one.said for one in runs]})


def usual_recipe(root: Path, repeats: int) -> None:
    """The peer runs once: it takes many minutes, and is itself a sum of several processes."""
    for study, target in ((work.LINEAR, "30x"), (work.CONVNET, "5x")):
        folder = work.ready_to_train(root / study["model"], study)
        decays = study["sweep"]["weight_decay"]
        theirs, ours = _usual_sweep(folder, decays), []
        for _ in range(repeats):
            work.forget_training(folder)
            ours.append(work.stage("train", folder))
            _require_tracked(folder, len(decays) * study["epochs"])
        work.forget_training(folder)
        whole = [timed("dvc", "repro", cwd=folder)]
        sides = {"usual recipe": [theirs] * repeats, "train stage": ours, "all of dvc repro": whole}
        show(study["model"], sides, target)
        trials = [result.measures for result in StudyResults.load(folder / "models/study").results]
        _require_same_errors(study["model"], trials, theirs.said["trials"])


def _best_product_rate(side: int = 3072) -> float:
    square = torch.rand(side, side)
    ways = (lambda: square @ square, lambda: row_products(square, square))
    return 2 * side**3 / min(min(timeit.repeat(way, number=1, repeat=5)) for way in ways)


def solver(root: Path, repeats: int) -> None:
    folder, theirs, ours = work.ready_to_train(root / "all", work.SOLVED, "fashion-mnist"), [], []
    data = dict(np.load(folder / "data.npz"))
    data["train"] = np.union1d(data["train"], data["validation"])
    np.savez(folder / "data.npz", **data)
    for _ in range(repeats):
        theirs.append(timed_module("benchmarks.peers.solver", *SCIKIT_LEARN, cwd=folder))
        ours.append(timed_module("benchmarks.ours.stack", "train", cwd=folder))
    show("solver", {f"scikit-learn, {SCIKIT_LEARN[0]}": theirs, "fitgap": ours}, "12x")

    trials = ours[0].said["trials"]
    pairs = zip(trials, theirs[0].said["trials"], strict=True)
    apart = max(abs(one["objective"] / other["objective"] - 1) for one, other in pairs)
    print(f"  Objectives differ by at most {apart:.3%}.")
    if apart > SAME_OBJECTIVE:
        sys.exit("The two sides reached different results.")

    # An iteration is two products. Setting up and measuring count as time, but not as work.
    classes = len(Dataset.load(folder / "data/decoded").classes)
    an_iteration = 4 * len(data["train"]) * data["images"][0].size * classes
    done = an_iteration * sum(trial["epoch"] for trial in trials)
    rate, best = done / statistics.median(one.seconds for one in ours), _best_product_rate()
    print(f"  {rate / 1e9:.0f} GFLOP/s: {rate / best:.0%} of a square product's {best / 1e9:.0f}.")
