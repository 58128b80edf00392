"""Rewrites the artifact paths in a project's mlflow.db after the project has been moved.

This is the only code that touches MLflow's tables. MLflow makes every local artifact path absolute
when it stores it, and no call or command changes the path of an existing run or model version
(github.com/mlflow/mlflow/issues/3144). Left alone, a moved project's champion would not load, and
new artifacts would go to the old folder.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from fitgap.errors import UserError

# (table, column)
PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def relocate_artifacts(store_file: Path, old_uri: str, new_uri: str) -> None:
    """Make every path under `old_uri` point under `new_uri`, in one transaction.

    A store that lacks one of the expected columns is refused and left unchanged.
    """
    with closing(sqlite3.connect(store_file, timeout=30)) as database, database:
        if not all(_has_column(database, table, column) for table, column in PATH_COLUMNS):
            raise UserError(
                f"The project has moved, and {store_file} still looks for its artifacts in "
                f"{old_uri}. fitgap cannot update the paths in a store of this version of MLflow. "
                "Move the project back, or upgrade fitgap."
            )
        for table, column in PATH_COLUMNS:
            database.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                {"old": old_uri, "new": new_uri},
            )


def _has_column(database: sqlite3.Connection, table: str, column: str) -> bool:
    query = "SELECT 1 FROM pragma_table_info(?) WHERE name = ?"
    return database.execute(query, (table, column)).fetchone() is not None
