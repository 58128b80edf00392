"""Where a project keeps its files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

PARAMS = Path("params.yaml")
FINGERPRINTS = Path("data/fingerprints")
DECODED = Path("data/decoded")
SPLIT = Path("data/split")
MODELS = Path("models")
REPORTS = Path("reports")

# Set for the stages of `fitgap retrain --dry-run`.
DRY_RUN = "FITGAP_DRY_RUN"
# Within the workspace.
KEPT_IMAGES = "images"
STAGE_OUTPUTS = (FINGERPRINTS, DECODED, SPLIT, MODELS, REPORTS)

_project: ContextVar[Path | None] = ContextVar("project", default=None)


@contextmanager
def working_in(folder: Path) -> Iterator[None]:
    """Makes this the project, without changing the working folder of the whole process."""
    token = _project.set(folder.resolve())
    try:
        yield
    finally:
        _project.reset(token)


def here(path: Path) -> Path:
    """One of the paths above, in the project that is being run."""
    return (_project.get() or Path()) / path


def home() -> Path:
    """The real project, even while `dvc exp run --temp` works in a copy without ignored files."""
    return _project.get() or Path(os.environ.get("DVC_ROOT", ".")).resolve()


def versions(path: Path) -> list[Path]:
    """Its place in an experiment's own copy, if one is running, and then in the real project."""
    copy, real, path = here(Path()).resolve(), home(), Path(os.path.normpath(path))
    within = next((one for one in (copy, real) if path.is_relative_to(one)), None)
    if copy == real or within is None:
        return [path]
    return [folder / path.relative_to(within) for folder in (copy, real)]


def _unseen_by_git(folder: Path) -> Path:
    if not (folder / ".gitignore").is_file():
        folder.mkdir(exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
    return folder


def workspace() -> Path:
    """What fitgap keeps between runs, outside the stages' outputs."""
    return _unseen_by_git(home() / ".fitgap")


def is_experiment() -> bool:
    """Whether these results replace none: those of `dvc exp run --temp`, or of a dry run."""
    return DRY_RUN in os.environ or here(Path()).resolve() != home()


def is_fresh() -> bool:
    """Whether nothing that was kept between runs may be used."""
    return os.environ.get("FITGAP_FRESH", "0") not in ("", "0")


def gate_folder() -> Path:
    """Not among the reports, which depend on the project's files alone."""
    return _unseen_by_git(here(Path("gate")))


def scratch() -> Path:
    """For large temporary files: the system's own folder is often held in memory."""
    folder = workspace() / "scratch"
    folder.mkdir(exist_ok=True)
    return folder
