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
def use_project(folder: Path) -> Iterator[None]:
    """Makes this the project, without changing the working folder of the whole process."""
    token = _project.set(folder.resolve())
    try:
        yield
    finally:
        _project.reset(token)


def in_project(path: Path) -> Path:
    """One of the paths above, in the project that is being run."""
    return (_project.get() or Path()) / path


def project_root() -> Path:
    """The real project, even while `dvc exp run --temp` works in a copy without ignored files."""
    return _project.get() or Path(os.environ.get("DVC_ROOT", ".")).resolve()


def candidates(path: Path) -> list[Path]:
    """Its place in an experiment's own copy, if one is running, and then in the real project."""
    copy, real, path = in_project(Path()).resolve(), project_root(), Path(os.path.normpath(path))
    within = next((one for one in (copy, real) if path.is_relative_to(one)), None)
    if copy == real or within is None:
        return [path]
    return [folder / path.relative_to(within) for folder in (copy, real)]


def _unseen_by_git(folder: Path) -> Path:
    if not (folder / ".gitignore").is_file():
        folder.mkdir(exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
    return folder


def cache_dir() -> Path:
    """What fitgap keeps between runs, outside the stages' outputs."""
    return _unseen_by_git(project_root() / ".fitgap")


def is_experiment() -> bool:
    """Whether these results replace none: those of `dvc exp run --temp`, or of a dry run."""
    return DRY_RUN in os.environ or in_project(Path()).resolve() != project_root()


def ignores_caches() -> bool:
    """Whether nothing that was kept between runs may be used."""
    return os.environ.get("FITGAP_FRESH", "0") not in ("", "0")


def gate_folder() -> Path:
    """Not among the reports, which depend on the project's files alone."""
    return _unseen_by_git(in_project(Path("gate")))


def scratch_dir() -> Path:
    """For large temporary files: the system's own folder is often held in memory."""
    folder = cache_dir() / "scratch"
    folder.mkdir(exist_ok=True)
    return folder
