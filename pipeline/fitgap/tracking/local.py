"""Care for a SQLite store: making it safely, and following its project to a new folder."""

import contextlib
import sqlite3
import tempfile
from pathlib import Path

from mlflow.store.db.utils import _initialize_tables
from sqlalchemy import NullPool, create_engine, event

from fitgap.errors import UserError
from fitgap.tracking.address import artifact_folder, sqlite_uri

ARTIFACT_COLUMNS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "logged_models": ["artifact_location"],
    "model_versions": ["source", "storage_location"],
}


def create(path: Path) -> None:
    """In one move: MLflow cannot open a store whose making was cut short."""
    with tempfile.TemporaryDirectory(prefix=f"{path.name}-", dir=path.parent) as folder:
        unfinished = Path(folder, "new.db")
        engine = create_engine(sqlite_uri(unfinished), poolclass=NullPool)
        event.listen(engine, "connect", lambda made, _: made.execute("PRAGMA synchronous = OFF"))
        _initialize_tables(engine)
        # What a killed writer left beside a deleted store would be replayed into the new one.
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
        unfinished.replace(path)


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(
        f"{path} is damaged ({cause}), and dvc repro cannot mend it. It alone holds your earlier "
        "runs and names the champion, so restore it from a backup if there is one. If not, rename "
        "it and keep it: dvc repro then logs the current results to a new store, and the "
        "champion's files stay in mlartifacts/."
    )


def check(path: Path) -> None:
    """MLflow would try a damaged file for minutes, and then not name the cause."""
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=30)) as database:
            database.execute("SELECT count(*) FROM sqlite_master").fetchone()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise
        raise _damaged(path, str(error)) from None
    # To SQLite an empty file is a new store, but this one has had runs.
    if not path.stat().st_size and any(artifact_folder().glob("*")):
        raise _damaged(path, "it is empty")


def move_artifacts(path: Path, old: str, new: str) -> None:
    """MLflow stores absolute paths, and has no call that changes them."""
    with contextlib.closing(sqlite3.connect(path, timeout=30)) as database, database:
        for table, columns in ARTIFACT_COLUMNS.items():
            for column in columns:
                database.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                    {"old": old, "new": new},
                )
