"""`fitgap predict` and `fitgap export`. They find the model before they import PyTorch."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path

from fitgap.commands.in_use import model_in_use
from fitgap.config.parsing import load_params


def print_predictions(
    sources: Sequence[Path], study: str | None, latest: bool, as_json: bool
) -> None:
    """Prints the predictions of the model in use as CSV or as JSON lines."""
    params = load_params()
    folder = model_in_use(study, latest).folder

    from fitgap.serving.predict import predict

    if isinstance(sys.stdout, io.TextIOWrapper):
        # File names come out as the bytes that they have on disk, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    predict(folder, sources, sys.stdout, as_json, params.data.columns.get("path"))


def export_model(file: Path, study: str | None, latest: bool) -> str:
    """Writes the model in use as an ONNX file, and returns a message for the user."""
    model = model_in_use(study, latest)

    from fitgap.serving.export import export

    return export(model.folder, file, model.version)
