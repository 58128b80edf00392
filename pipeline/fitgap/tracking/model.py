"""A study's delivered model as an MLflow model: code and safetensors, and no pickle."""

import ast
import importlib.metadata
import json
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlflow.pyfunc
import numpy as np
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelOutput, Metric
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema, TensorSpec

from fitgap.config import fingerprints, paths
from fitgap.results import StudyResults
from fitgap.tracking.store import Store

ARTIFACT = "model"
# Within the model, the folder that `StudyResults.load` reads.
STUDY_FOLDER = "artifacts/study"
LOGGED, DATASET = "fitgap.logged_model", "images"
MODEL_METRICS = ("claimed_error", "train_error", "validation_error", "test_error")
ENTRY = Path(__file__).with_name("served.py")
PACKAGES = (
    "mlflow",
    "torch",
    "numpy",
    "pillow",
    "pydantic",
    "safetensors",
    "tifffile",
    "imagecodecs",
)


def _signature(study: StudyResults) -> ModelSignature:
    measure = study.model().recipe.output_name
    numbers = [ColSpec("double", name) for name in (measure, *study.class_columns())]
    images = len(study.input_shape) == 3
    # No schema admits both files and arrays of any size.
    inputs = None if images else Schema([TensorSpec(np.dtype(float), (-1, *study.input_shape))])
    return ModelSignature(inputs, Schema([ColSpec("string", "label"), *numbers]))


def _imported_by(code: dict[str, bytes]) -> list[str]:
    """The installed packages that the user's modules import."""
    modules = set()
    for node in (node for text in code.values() for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.add(node.module)
    tops = {name.partition(".")[0] for name in modules} - {"fitgap"}
    providers = importlib.metadata.packages_distributions() if tops else {}
    return sorted(name.lower() for top in tops for name in providers.get(top, ()))


def _requirements(study: StudyResults) -> list[str]:
    recipe = study.model().recipe
    wanted = {"pillow-heif": True}
    wanted["timm"] = wanted["torchvision"] = bool(recipe.encoder)
    wanted |= dict.fromkeys(_imported_by(study.code), True)
    pinned = []
    for name in dict.fromkeys([*PACKAGES, *(name for name, needed in wanted.items() if needed)]):
        for found in list(importlib.metadata.distributions(name=name))[:1]:
            # A build's own suffix, as in 2.14.1+cpu, is on no index.
            pinned.append(f"{name}=={found.version.partition('+')[0]}")
    return pinned


def _zip_fitgap(path: Path) -> None:
    with zipfile.ZipFile(
        path, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        for file in sorted(fingerprints.PACKAGE.rglob("*.py")):
            archive.write(file, file.relative_to(fingerprints.PACKAGE.parent))


@contextmanager
def _saved(study: StudyResults) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        # MLflow asks for an example; the signature says all that one would.
        warnings.filterwarnings("ignore", category=UserWarning)
        folder = Path(name)
        study.export_model(folder / "study")
        _zip_fitgap(folder / "fitgap.zip")
        mlflow.pyfunc.save_model(
            folder / ARTIFACT,
            # A copy, since MLflow records the path and the installation's is private.
            python_model=str(shutil.copyfile(ENTRY, folder / ENTRY.name)),
            artifacts={"study": str(folder / "study"), "fitgap": str(folder / "fitgap.zip")},
            signature=_signature(study),
            pip_requirements=_requirements(study),
        )
        yield str(folder / ARTIFACT)


def log_model(store: Store, run_id: str, study: StudyResults) -> None:
    """Among the run's artifacts and as a logged model. After a kill it goes on where it was."""
    client, run = store.client, store.client.get_run(run_id)
    begun = client.search_logged_models([store.experiment_id], f"source_run_id = '{run_id}'")
    own = {"fitgap.study": study.name}
    model = next(iter(begun), None) or client.create_logged_model(
        store.experiment_id, study.name, run_id, own, run.data.params
    )
    with _saved(study) as folder:
        # A registered version may already point to those that are there.
        if "fitgap.result" not in run.data.tags:
            client.log_artifacts(run_id, folder, ARTIFACT)
        client.log_model_artifacts(model.model_id, folder)
    source = json.dumps({"uri": paths.DECODED.as_posix()})
    data = Dataset(DATASET, study.data_digest, "local", source)
    client.log_inputs(run_id, [DatasetInput(data, [InputTag("mlflow.data.context", "training")])])
    if not (run.outputs and run.outputs.model_outputs):
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, 0)])
    # With the run's own times and steps, so that its history gains no point.
    linked = {"model_id": model.model_id, "dataset_name": DATASET, "dataset_digest": data.digest}
    shown = (name for name in MODEL_METRICS if name in run.data.metrics)
    latest = (client.get_metric_history(run_id, name)[-1] for name in shown)
    points = [Metric(one.key, one.value, one.timestamp, one.step, **linked) for one in latest]
    client.log_batch(run_id, points)
    client.finalize_logged_model(model.model_id, "READY")
    store.tag(run_id, {LOGGED: model.model_id})
