"""The studies that are timed, and the projects and files that fitgap and its peers run them in."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from mlflow import MlflowClient
from mlflow.entities import Run
from PIL import Image
from ruamel.yaml import YAML
from scipy.sparse.csgraph import connected_components

from benchmarks.timing import Timing, time_command
from fitgap.commands import init
from fitgap.config import paths
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import Splits
from fitgap.utils.escaping import write_csv

# A study's section of params.yaml.
StudyKeys = dict[str, Any]

SAMPLE = "fashion-mnist-sample"
# Photos are resized to this for the pretrained encoder.
ENCODER_SIZE = 112
# The tiles' PNG files are segmentation masks.
TILE_MASKS = ("*.png",)
DEFAULT_STUDIES = YAML(typ="safe").load(init.params_text(None, None))["studies"]
DECAYS = np.geomspace(1, 1e-4, 8).tolist()
LINEAR: StudyKeys = {
    "model": "linear",
    "optimizer": "sgd",
    "learning_rate": 0.01,
    "batch_size": 100,
    "epochs": 30,
    "sweep": {"weight_decay": DECAYS},
}
CONVNET: StudyKeys = DEFAULT_STUDIES["convnet"]
SOLVED: StudyKeys = {"optimizer": "exact", "tolerance": 1e-3, "sweep": {"weight_decay": DECAYS}}


def make_project(folder: Path, study: StudyKeys, source: str = SAMPLE) -> Path:
    """Creates a project whose one study is named "study"."""
    init.create_project(folder)
    params = {"data": {"source": source}, "studies": {"study": study}, "run": {"device": "cpu"}}
    (folder / paths.PARAMS).write_text(json.dumps(params))
    return folder


def time_stage(name: str, folder: Path) -> Timing:
    return time_command("fitgap", "stage", name, cwd=folder)


def ready_to_train(folder: Path, study: StudyKeys, source: str = SAMPLE) -> Path:
    """Creates a project, and runs the stages before `train`.

    For the programs in `ours` and `peers` it also writes study.json, and data.npz with `images`,
    `labels` and the row numbers of each split.
    """
    make_project(folder, study, source)
    for name in ("source", "download", "split"):
        time_stage(name, folder)
    dataset, splits = Dataset.load(folder / paths.DECODED), Splits.load(folder / paths.SPLIT)
    arrays: dict[str, Any] = {"images": dataset.inputs, "labels": dataset.labels}
    arrays.update(splits.by_name())
    np.savez(folder / "data.npz", **arrays)
    (folder / "study.json").write_text(json.dumps(study))
    return folder


def delete_results(folder: Path) -> None:
    """Deletes a project's results, caches and MLflow store, so that all is trained again."""
    for name in (".fitgap", "models", "reports", "mlartifacts", ".dvc/cache"):
        if (folder / name).exists():
            shutil.rmtree(folder / name)
    for path in [folder / "dvc.lock", *folder.glob("*.db*")]:
        path.unlink(missing_ok=True)


@contextmanager
def open_mlflow_copy(folder: Path) -> Iterator[MlflowClient]:
    """Yields a client of a copy of the project's MLflow store.

    MLflow keeps a connection open for each URI, which would go stale when the store is replaced.
    """
    with tempfile.TemporaryDirectory() as copy:
        for path in folder.glob("mlflow.db*"):
            shutil.copy(path, copy)
        uri = f"sqlite:///{copy}/mlflow.db"
        yield MlflowClient(tracking_uri=uri, registry_uri=uri)


def list_runs(client: MlflowClient) -> list[Run]:
    """Returns the runs of all experiments, without the deleted ones."""
    experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
    return client.search_runs(experiment_ids)


def write_tile_manifest(tiles: Path, manifest: Path) -> Path:
    """Writes a manifest of the magnetic tiles, with 214 approximate groups.

    Photos with close frame numbers and similar aspect ratios are taken to show one tile.
    """
    files = sorted(tiles.glob("*/Imgs/*.jpg"))
    frames = np.array([int(re.split("[_.]", file.name)[2]) for file in files])
    log_ratios = np.log([np.divide(*Image.open(file).size) for file in files])
    close_frames = abs(frames[:, None] - frames) < 200
    similar_shapes = abs(log_ratios[:, None] - log_ratios) < 0.25
    _, groups = connected_components(close_frames & similar_shapes)
    rows = [
        {"path": file, "label": file.parts[-3], "group": group}
        for file, group in zip(files, groups, strict=True)
    ]
    write_csv(manifest, ["path", "label", "group"], rows)
    return manifest
