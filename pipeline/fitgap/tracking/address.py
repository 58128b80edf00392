"""Where the MLflow store is. Known without the seconds that importing mlflow takes."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from fitgap.config import paths

SQLITE = "sqlite:///"


def named_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def sqlite_uri(path: Path) -> str:
    # SQLAlchemy takes these two characters for a query and an escape.
    return SQLITE + re.sub("[?%]", lambda sign: quote(sign[0]), path.as_posix())


def tracking_uri() -> str:
    return named_uri() or sqlite_uri(paths.project_root() / "mlflow.db")


def store_file() -> Path | None:
    """None unless the store is SQLite."""
    uri = tracking_uri()
    if not uri.startswith(SQLITE):
        return None
    return Path(unquote(uri.removeprefix(SQLITE).partition("?")[0])).resolve()


def artifact_folder() -> Path:
    return paths.project_root() / "mlartifacts"


def is_served() -> bool:
    return tracking_uri().startswith(("http", "databricks"))


def is_bare_database() -> bool:
    """One that outlasts this checkout, and has no server to keep its artifacts."""
    file = store_file()
    return not is_served() and not (file and file.is_relative_to(paths.project_root()))
