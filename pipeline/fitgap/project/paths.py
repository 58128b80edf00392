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


def _unseen_by_git(folder: Path) -> Path:
    if not (folder / ".gitignore").is_file():
        folder.mkdir(exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
    return folder


def workspace() -> Path:
    """What fitgap keeps between runs, outside the stages' outputs."""
    return _unseen_by_git(home() / ".fitgap")


def gate_folder() -> Path:
    """Not among the reports, which depend on the project's files alone."""
    return _unseen_by_git(Path("gate"))


def scratch() -> Path:
    """For large temporary files: the system's own folder is often held in memory."""
    folder = workspace() / "scratch"
    folder.mkdir(exist_ok=True)
    return folder
