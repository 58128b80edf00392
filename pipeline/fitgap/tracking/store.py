"""The MLflow store, and the project's experiment in it."""

import errno
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from fitgap.config import paths
from fitgap.errors import NO_SPACE_ERRNOS, UserError
from fitgap.tracking import local
from fitgap.tracking.address import artifact_folder, is_served, store_file, tracking_uri
from fitgap.tracking.owned import unless_edited
from fitgap.utils.console import mask_credentials

STORE_ERRORS = (MlflowException, SQLAlchemyError, sqlite3.Error, OSError)
REFUSED_WRITES = (*NO_SPACE_ERRNOS, errno.EFBIG, errno.EROFS, errno.EACCES)
# Modules that MLflow imports only for some stores, where pip knows them by another name.
PACKAGES = {"botocore": "boto3", "psycopg2": "psycopg2-binary"}


def project_lock(name: str) -> FileLock:
    """Keeps two processes of one project from doing the same thing at once."""
    return FileLock(paths.cache_dir() / f"{name}.lock")


def _reason(error: Exception) -> str:
    return mask_credentials(str(error)).partition("\n")[0][:200]


def failure(error: Exception) -> str:
    return f"MLflow at {mask_credentials(tracking_uri())} failed: {_reason(error)}"


def is_refused_write(error: object) -> bool:
    """Whether a disk refused a write. MLflow often keeps only an error's text."""
    reasons = [*map(os.strerror, REFUSED_WRITES), "disk is full", "disk I/O error"]
    return any(reason in str(error) for reason in reasons)


@contextmanager
def explained_failures() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = PACKAGES.get(error.name or "", error.name)
        raise UserError(
            f"MLflow needs a package to reach its store or its artifacts: pip install {package}"
        ) from error
    except STORE_ERRORS as error:
        # Such an error names its own file and cause, which need not be MLflow's.
        if (
            getattr(error, "filename", None)
            and getattr(error, "errno", None) not in NO_SPACE_ERRNOS
        ):
            raise
        if is_refused_write(error) and (getattr(error, "errno", None) or not is_served()):
            raise UserError(
                f"This machine could not write a file: {_reason(error)}\nNothing is lost. Free "
                "some space (fitgap prune may help) or allow the write, and run the command again."
            ) from error
        raise UserError(
            f"{failure(error)}\nModels and reports are safe on disk. Check the store or "
            "MLFLOW_TRACKING_URI, and run the command again: it fills the gap without training."
        ) from error


def all_runs(client: MlflowClient, experiment_id: str, only: str) -> list[Run]:
    """By id, since a run that is added between two pages can make a row repeat."""
    runs: dict[str, Run] = {}
    token = None
    while True:
        order = ["attributes.start_time ASC"]
        page = client.search_runs([experiment_id], only, order_by=order, page_token=token)
        runs |= {run.info.run_id: run for run in page}
        if not (token := page.token):
            return list(runs.values())


class Store:
    def __init__(self, experiment: str) -> None:
        self.name, file = experiment, store_file()
        # Two processes that create one store at the same time would race.
        with project_lock("store"):
            if file and not file.exists():
                local.create(file)
            elif file:
                local.check(file)
            self.client = MlflowClient(tracking_uri())
            self.experiment_id = self._open(experiment)

    def _open(self, name: str) -> str:
        found = self.client.get_experiment_by_name(name)
        if found is None:
            root = os.environ.get("MLFLOW_DEFAULT_ARTIFACT_ROOT") or artifact_folder().as_uri()
            artifacts = None if is_served() else root
            # Without this tag the UI opens the experiment in its GenAI view, which shows no runs.
            kind = {"mlflow.experimentKind": "custom_model_development"}
            return self.client.create_experiment(name, artifacts, kind)
        if found.lifecycle_stage == "deleted":
            self.client.restore_experiment(found.experiment_id)
        file, old, new = store_file(), found.artifact_location, artifact_folder().as_uri()
        moved = old != new and old.startswith("file:") and old.endswith("/mlartifacts")
        if moved and file and file.is_relative_to(paths.project_root()):
            local.move_artifacts(file, old, new)
        return found.experiment_id

    def discard(self, run_id: str) -> None:
        """Ended first, so that it is not shown as running even among the deleted runs."""
        self.client.set_terminated(run_id, "KILLED")
        try:
            self.client.delete_run(run_id)
        except MlflowException as error:
            # A server can let a user edit runs and not delete them. The views then hide it.
            if error.error_code != "PERMISSION_DENIED":
                raise
            self.tag(run_id, {"fitgap.current": "false"})
            self.client.delete_tag(run_id, "fitgap.study")

    def runs(self, only: str = "tags.`fitgap.study` != ''") -> list[Run]:
        """fitgap's own runs, oldest first."""
        return all_runs(self.client, self.experiment_id, only)

    def start(self, name: str, tags: Mapping[str, str], params: Mapping[str, str]) -> str:
        made = self.client.create_run(self.experiment_id, tags=dict(tags), run_name=name).info
        self.client.log_batch(made.run_id, params=[Param(*pair) for pair in params.items()])
        return made.run_id

    def log(self, run_id: str, points: Iterable[tuple[str, Any, int]]) -> None:
        """Points are (name, value, step). The client cuts them into batches that a server takes."""
        now = int(1000 * time.time())
        self.client.log_batch(run_id, [Metric(name, at, now, step) for name, at, step in points])

    def tag(self, run_id: str, tags: Mapping[str, str]) -> None:
        if tags:
            self.client.log_batch(run_id, tags=[RunTag(key, text) for key, text in tags.items()])

    def retag(self, run: Run, tags: Mapping[str, str], editable: Mapping[str, str] = {}) -> None:
        """Writes what has changed. Of `editable`, nothing that the user has edited."""
        changed = {key: text for key, text in tags.items() if run.data.tags.get(key) != text}
        changed |= unless_edited(editable, run.data.tags)
        self.tag(run.info.run_id, changed)
        run.data.tags.update(changed)
