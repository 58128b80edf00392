"""`fitgap predict`. It checks params.yaml before it imports PyTorch, which takes seconds."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path

from fitgap.commands.project import delivered_study
from fitgap.config import paths
from fitgap.config.parsing import load_params


def print_predictions(sources: Sequence[Path], study: str | None, as_json: bool) -> None:
    """Prints the delivered model's predictions as CSV or as JSON lines."""
    params = load_params()
    folder = paths.study_folder(delivered_study(study, params))

    from fitgap.serving.predict import predict

    if isinstance(sys.stdout, io.TextIOWrapper):
        # File names come out as the bytes that they have on disk, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    predict(folder, sources, sys.stdout, as_json, params.data.columns.get("path"))
