"""The sweeps that are timed, as projects for fitgap and as plain files for its peers."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from benchmarks.timing import Timing, timed
from fitgap.commands import init
from fitgap.config import paths
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import Splits

Study = dict[str, Any]

DECAYS = np.geomspace(1, 1e-4, 8).tolist()
LINEAR: Study = {
    "model": "linear",
    "optimizer": "sgd",
    "learning_rate": 0.01,
    "batch_size": 100,
    "epochs": 30,
    "sweep": {"weight_decay": DECAYS},
}
CONVNET: Study = YAML(typ="safe").load(init.params_text(None, None))["studies"]["convnet"]
SOLVED: Study = {"optimizer": "exact", "tolerance": 1e-3, "sweep": {"weight_decay": DECAYS}}


def make_project(folder: Path, study: Study, source: str = "fashion-mnist-sample") -> Path:
    init.create_project(folder)
    params = {"data": {"source": source}, "studies": {"study": study}, "run": {"device": "cpu"}}
    (folder / paths.PARAMS).write_text(json.dumps(params))
    return folder


def stage(name: str, folder: Path) -> Timing:
    return timed("fitgap", "stage", name, cwd=folder)


def ready_to_train(folder: Path, study: Study, source: str = "fashion-mnist-sample") -> Path:
    """Also writes study.json and data.npz, which the peers read."""
    make_project(folder, study, source)
    for name in ("source", "download", "split"):
        stage(name, folder)
    dataset, splits = Dataset.load(folder / paths.DECODED), Splits.load(folder / paths.SPLIT)
    arrays: dict[str, Any] = {"images": dataset.inputs, "labels": dataset.labels}
    np.savez(folder / "data.npz", **arrays, **splits.by_name())
    (folder / "study.json").write_text(json.dumps(study))
    return folder


def forget_training(folder: Path) -> None:
    """So that the next run trains every trial, and makes its MLflow store anew."""
    for name in (".fitgap", "models", "reports", "mlartifacts", "dvc.lock", ".dvc/cache"):
        path = folder / name
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    for path in folder.glob("*.db*"):
        path.unlink()
