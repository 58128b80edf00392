"""The speed of training: against peers on the same work, its overheads, and how it grows.

A comparison with a peer stops with an error if the two reach different results.
"""

import gzip
import json
import statistics
import sys
import time
import timeit
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import KFold

from benchmarks import work
from benchmarks.timing import Timing, format_cost, print_comparison, time_command, time_module
from fitgap.config import paths
from fitgap.config.params import DataConfig
from fitgap.config.recipe import DEFAULT_ENCODER, Recipe
from fitgap.data import sources
from fitgap.data.dataset import SPLITS, Dataset
from fitgap.data.sources.builtin import IDX_FILES, SAMPLE_FOLDER
from fitgap.models.features import build_extractor
from fitgap.results import StudyResults
from fitgap.training.batches import SplitRows
from fitgap.training.fit import StackJob, fit
from fitgap.training.hardware import use_threads

# Each trial's final measures, such as "test_error".
Measures = Sequence[dict[str, float]]

# Another order of batches, or other rounding, moves a convnet's test error by about a point.
ERROR_TOLERANCE = {"linear": 0.01, "convnet": 0.02}
OBJECTIVE_TOLERANCE = 1e-3
DIFFERENT_RESULTS = "fitgap and its peer reached different results."

# The peers' fastest settings that reach the same result.
SKLEARN_SOLVER = "newton-cg"
SKLEARN_TOLERANCE = 5e-5
LOADER_WORKERS = 2

GROWTH_IMAGES = 4_500
GROWTH_TRIALS = 4
GROWTH_STUDIES = {
    "linear by SGD": work.LINEAR,
    "linear, solved": work.SOLVED,
    "convnet": work.CONVNET | {"epochs": 3},
}
FOLDER_SIZES = (50_000, 500_000)
FOLDER_STUDY = work.LINEAR | {"epochs": 2, "sweep": {"weight_decay": [1e-3, 0.1]}}


def plain_loop(root: Path, repeats: int) -> None:
    """Compares one stack with a tuned PyTorch loop that trains the trials in turn."""
    for study in (work.LINEAR, work.CONVNET):
        folder = work.ready_to_train(root / study["model"], study)
        peer, ours = [], []
        for _ in range(repeats):
            peer.append(time_module("benchmarks.peers.loop", cwd=folder))
            ours.append(time_module("benchmarks.ours.stack", *SPLITS, cwd=folder))
        print_comparison(study["model"], {"plain loop": peer, "fitgap": ours})
        _check_same_errors(study["model"], ours[0].output["trials"], peer[0].output["trials"])


def _check_same_errors(model: str, ours: Measures, peer: Measures) -> None:
    difference = max(
        abs(a["test_error"] - b["test_error"]) for a, b in zip(ours, peer, strict=True)
    )
    print(f"  Test errors differ by at most {100 * difference:.2f} points.", flush=True)
    if difference > ERROR_TOLERANCE[model]:
        sys.exit(DIFFERENT_RESULTS)


def usual_recipe(root: Path, repeats: int) -> None:
    """Compares the train stage with torchvision, DataLoader, Lightning and MLFlowLogger."""
    for study in (work.LINEAR, work.CONVNET):
        folder = work.ready_to_train(root / study["model"], study)
        decays = study["sweep"]["weight_decay"]
        # The peer runs once: it takes many minutes, and is already a sum of several processes.
        peer = _time_usual_sweep(folder, decays)
        ours = []
        for _ in range(repeats):
            work.delete_results(folder)
            ours.append(work.time_stage("train", folder))
            _check_all_logged(folder, expected_points=len(decays) * study["epochs"])
        work.delete_results(folder)
        pipeline = time_command("dvc", "repro", cwd=folder)
        print_comparison(
            study["model"],
            {"usual recipe": [peer] * repeats, "train stage": ours, "all of dvc repro": [pipeline]},
        )
        results = StudyResults.load(folder / "models/study").results
        measures = [result.measures for result in results]
        _check_same_errors(study["model"], measures, peer.output["trials"])


def _time_usual_sweep(folder: Path, decays: Sequence[float]) -> Timing:
    # torchvision reads the bundled sample from where it would have downloaded Fashion-MNIST.
    raw = folder / "FashionMNIST/raw"
    raw.mkdir(parents=True, exist_ok=True)
    for name in IDX_FILES:
        content = gzip.decompress((SAMPLE_FOLDER / name).read_bytes())
        (raw / name).with_suffix("").write_bytes(content)
    runs = [
        time_module("benchmarks.peers.usual", decay, LOADER_WORKERS, cwd=folder) for decay in decays
    ]
    return Timing(
        seconds=sum(run.seconds for run in runs),
        peak_bytes=max(run.peak_bytes for run in runs),
        output={"trials": [run.output for run in runs]},
    )


def _check_all_logged(folder: Path, expected_points: int) -> None:
    with work.open_mlflow_copy(folder) as client:
        points = sum(
            len(client.get_metric_history(run.info.run_id, "test_error"))
            for run in work.list_runs(client)
        )
    if points != expected_points:
        sys.exit(f"MLflow has {points} of {expected_points} test errors: not all was timed.")


def solver(root: Path, repeats: int) -> None:
    """Compares the exact solver with scikit-learn, on all of Fashion-MNIST's training images."""
    folder = work.ready_to_train(root / "all", work.SOLVED, "fashion-mnist")
    data = dict(np.load(folder / "data.npz"))
    data["train"] = np.union1d(data["train"], data["validation"])
    np.savez(folder / "data.npz", **data)
    peer, ours = [], []
    for _ in range(repeats):
        peer.append(
            time_module("benchmarks.peers.solver", SKLEARN_SOLVER, SKLEARN_TOLERANCE, cwd=folder)
        )
        ours.append(time_module("benchmarks.ours.stack", "train", cwd=folder))
    print_comparison("solver", {f"scikit-learn, {SKLEARN_SOLVER}": peer, "fitgap": ours})

    trials = ours[0].output["trials"]
    pairs = zip(trials, peer[0].output["trials"], strict=True)
    difference = max(abs(a["objective"] / b["objective"] - 1) for a, b in pairs)
    print(f"  Objectives differ by at most {difference:.3%}.")
    if difference > OBJECTIVE_TOLERANCE:
        sys.exit(DIFFERENT_RESULTS)

    # An iteration is two matrix products. Setting up and evaluating count as time, but not as work.
    num_classes = len(Dataset.load(folder / paths.DECODED).classes)
    flops_per_iteration = 4 * len(data["train"]) * data["images"][0].size * num_classes
    flops = flops_per_iteration * sum(trial["epoch"] for trial in trials)
    gflops = flops / statistics.median(timing.seconds for timing in ours) / 1e9
    peak = _measure_peak_gflops()
    print(f"  {gflops:.0f} GFLOP/s: {gflops / peak:.0%} of a square product's {peak:.0f}.")


def _measure_peak_gflops(size: int = 3072) -> float:
    """Returns the speed of a square matrix product, in the faster of two memory layouts."""
    matrix = torch.rand(size, size)
    seconds = timeit.repeat(lambda: matrix @ matrix, number=1, repeat=5)
    seconds += timeit.repeat(lambda: matrix @ matrix.T, number=1, repeat=5)
    return 2 * size**3 / min(seconds) / 1e9


def folds(root: Path, clothing: Path) -> None:
    """Compares five folds of eight decays with scikit-learn's LogisticRegressionCV."""
    sample = sources.read(DataConfig(source=work.SAMPLE))
    _compare_folds("10,000 Fashion-MNIST images", sample.inputs, sample.labels, SKLEARN_SOLVER)
    with paths.use_project(root):
        photos = sources.read(DataConfig(source=str(clothing), image_size=work.ENCODER_SIZE))
    recipe = Recipe(features=DEFAULT_ENCODER, encoder_size=work.ENCODER_SIZE)
    features = build_extractor(recipe, "cpu")(photos.inputs)
    for peer_solver in (SKLEARN_SOLVER, "lbfgs"):
        _compare_folds("The clothing's features", features, photos.labels, peer_solver)


def _compare_folds(title: str, inputs: np.ndarray, labels: np.ndarray, peer_solver: str) -> None:
    use_threads(None)
    fold_rows = list(KFold(5, shuffle=True, random_state=0).split(inputs))

    start = time.perf_counter()
    flat = inputs.reshape(len(inputs), -1).astype(np.float32)
    # As fitgap does: one scale for all pixels, and one for each feature.
    flat = (flat - flat.mean(0)) / (flat.std() if inputs.ndim == 4 else flat.std(0))
    num_train = len(fold_rows[0][0])
    model = LogisticRegressionCV(
        Cs=[1 / (num_train * decay) for decay in work.DECAYS],
        cv=fold_rows,
        refit=False,
        solver=peer_solver,
        tol=SKLEARN_TOLERANCE,
        max_iter=10_000,
        n_jobs=2,
        l1_ratios=(0,),
        scoring="accuracy",
        use_legacy_attributes=False,
    ).fit(flat, labels)
    peer = Timing(time.perf_counter() - start)

    start = time.perf_counter()
    recipes = [Recipe(weight_decay=decay, tolerance=1e-3) for decay in work.DECAYS]
    errors = []
    for train, validation in fold_rows:
        splits = {
            "train": SplitRows(train, labels[train]),
            "validation": SplitRows(validation, labels[validation]),
        }
        job = StackJob(recipes, table=inputs, splits=splits, classes=labels.max() + 1, seed=0)
        errors.append([output.measures["validation_error"] for output in fit(job)])
    ours = Timing(time.perf_counter() - start)

    print_comparison(title, {f"scikit-learn, {peer_solver}": [peer], "fitgap": [ours]})
    peer_errors = 1 - model.scores_.mean(0).ravel()
    difference = abs(np.mean(errors, 0) - peer_errors).max()
    print(f"  Validation errors differ by at most {100 * difference:.2f} points.", flush=True)


def start_up(root: Path, repeats: int) -> None:
    """Times commands that have nothing to do, with the import of MLflow as a yardstick."""
    folder = work.make_project(root / "project", work.LINEAR)
    time_command("dvc", "repro", cwd=folder)
    repro, imports, usage = [], [], []
    for _ in range(repeats):
        repro.append(time_command("dvc", "repro", cwd=folder))
        imports.append(time_command(sys.executable, "-c", "import mlflow", cwd=folder))
        usage.append(time_command("fitgap", "--help", cwd=folder))
    print_comparison("Nothing to do", {"dvc repro": repro, "import mlflow": imports})
    print_comparison("Help", {"fitgap --help": usage, "import mlflow": imports})


def tracking(root: Path, repeats: int) -> None:
    """Times the train stage with and without MLflow."""
    create_store = "from fitgap.tracking.store import Store; Store('fitgap')"
    train_untracked = (
        "from fitgap.config.parsing import load_params; from fitgap.stages import train; "
        "train.run(load_params(), 'study', tracked=False)"
    )
    folder = work.ready_to_train(root / "project", work.CONVNET)
    tracked, untracked = [], []
    for _ in range(repeats):
        work.delete_results(folder)
        # The store exists already, as it does for all but a project's first study.
        time_command(sys.executable, "-c", create_store, cwd=folder)
        tracked.append(work.time_stage("train", folder))
        work.delete_results(folder)
        untracked.append(time_command(sys.executable, "-c", train_untracked, cwd=folder))
    print_comparison("convnet", {"tracked": tracked, "untracked": untracked})


def growth(root: Path, repeats: int) -> None:
    """Times a stack with ten times the images, and with ten times the trials."""
    folder = work.ready_to_train(root / "project", work.LINEAR, "fashion-mnist")
    data = dict(np.load(folder / "data.npz"))

    def time_stack(study: work.StudyKeys, num_images: int, num_trials: int) -> list[Timing]:
        sweep = {"weight_decay": np.geomspace(1, 1e-2, num_trials).tolist()}
        (folder / "study.json").write_text(json.dumps(study | {"sweep": sweep}))
        np.savez(folder / "data.npz", **(data | {"train": data["train"][:num_images]}))
        return [time_module("benchmarks.ours.stack", "train", cwd=folder) for _ in range(repeats)]

    base_name = f"{GROWTH_TRIALS} trials on {GROWTH_IMAGES:,}"
    for name, study in GROWTH_STUDIES.items():
        base = time_stack(study, GROWTH_IMAGES, GROWTH_TRIALS)
        more_images = time_stack(study, 10 * GROWTH_IMAGES, GROWTH_TRIALS)
        print_comparison(name, {"10x the images": more_images, base_name: base})
        more_trials = time_stack(study, GROWTH_IMAGES, 10 * GROWTH_TRIALS)
        print_comparison(name, {"10x the trials": more_trials, base_name: base})


def large_folders(root: Path) -> None:
    """Times every stage once, on large folders of PNG files."""
    fashion = sources.read(DataConfig(source="fashion-mnist"))
    for count in FOLDER_SIZES:
        images = root / f"images-{count}"
        _write_images(fashion, images, count)
        folder = work.make_project(root / f"project-{count}", FOLDER_STUDY, str(images))
        print(f"- {count:,} images, {count * fashion.inputs[0].nbytes / 1e9:.2f} GB of pixels")
        for name in ("source", "download", "split", "train", "report", "track"):
            print(f"  - {name}: {format_cost([work.time_stage(name, folder)])}", flush=True)


def _write_images(dataset: Dataset, folder: Path, count: int) -> None:
    """Writes `count` images, shifted one pixel further on each pass through the data set."""
    for name in dataset.classes:
        (folder / name).mkdir(parents=True)
    for number in range(count):
        shift, row = divmod(number, len(dataset))
        image = Image.fromarray(np.roll(dataset.inputs[row, ..., 0], shift, axis=1))
        class_name = dataset.classes[dataset.labels[row]]
        image.save(folder / class_name / f"{number}.png", compress_level=1)
