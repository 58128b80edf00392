"""Where the MLflow store and its artifacts are.

The training process uses this module, so it must not import mlflow.
"""

import os
from pathlib import Path
from urllib.parse import unquote

from fitgap.config import paths

SQLITE_PREFIX = "sqlite:///"


def configured_uri() -> str | None:
    """Return the store that the user has named, if any."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def tracking_uri() -> str:
    """Return the store in use: the user's, or else mlflow.db in the project."""
    return configured_uri() or sqlite_uri(paths.project_root() / "mlflow.db")


def sqlite_uri(path: Path) -> str:
    # SQLAlchemy reads % as an escape, and ? as the start of a query.
    return SQLITE_PREFIX + path.as_posix().replace("%", "%25").replace("?", "%3F")


def sqlite_file() -> Path | None:
    """Return the store's file, or None if the store is not SQLite."""
    uri = tracking_uri()
    if not uri.startswith(SQLITE_PREFIX):
        return None
    return Path(unquote(uri.removeprefix(SQLITE_PREFIX).partition("?")[0])).resolve()


def artifact_folder() -> Path:
    return paths.project_root() / "mlartifacts"


def is_server() -> bool:
    """Return whether the store is a tracking server, which keeps the artifacts too."""
    return tracking_uri().startswith(("http", "databricks"))


def is_in_project() -> bool:
    """Return whether the store is a file in the project, and so moves with it."""
    file = sqlite_file()
    return file is not None and file.is_relative_to(paths.project_root())


def is_bare_database() -> bool:
    """Return whether the store is a database outside the project, with no server in front."""
    return not is_server() and not is_in_project()
