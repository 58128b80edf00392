"""Where a project keeps its files. Stages run in the project's folder."""

import os
from pathlib import Path

PARAMS = Path("params.yaml")
FINGERPRINTS = Path("data/fingerprints")
DECODED = Path("data/decoded")
SPLIT = Path("data/split")
MODELS = Path("models")
REPORTS = Path("reports")

STAGE_OUTPUTS = (FINGERPRINTS, DECODED, SPLIT, MODELS, REPORTS)


def home() -> Path:
    """The real project, even while `dvc exp run --temp` works in a copy without ignored files."""
    return Path(os.environ.get("DVC_ROOT", ".")).resolve()
