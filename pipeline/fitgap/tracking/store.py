"""The MLflow store, and the project's experiment in it."""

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

from fitgap.errors import UserError
from fitgap.project import paths
from fitgap.text.credentials import without_credentials
from fitgap.tracking import local
from fitgap.tracking.address import artifact_folder, store_file, tracking_uri

STORE_ERRORS = (MlflowException, SQLAlchemyError, sqlite3.Error, OSError)


def project_lock(name: str) -> FileLock:
    """Keeps two processes of one project from doing the same thing at once."""
    return FileLock(paths.workspace() / f"{name}.lock")


def failure(error: Exception) -> str:
    reason = without_credentials(str(error)).partition("\n")[0][:200]
    return f"MLflow at {without_credentials(tracking_uri())} failed: {reason}"


@contextmanager
def explained_failures() -> Iterator[None]:
    try:
        yield
    except STORE_ERRORS as error:
        raise UserError(
            f"{failure(error)}\nModels and reports are safe on disk. Check the store or "
            "MLFLOW_TRACKING_URI; the next dvc repro fills the gap without training."
        ) from error


class Store:
    def __init__(self, experiment: str) -> None:
        self.name, file = experiment, store_file()
        # Two processes that create one store at the same time would race.
        with project_lock("store"):
            if file and not file.exists():
                local.create(file)
            self.client = MlflowClient(tracking_uri())
            self.experiment_id = self._open(experiment)

    def _open(self, name: str) -> str:
        found = self.client.get_experiment_by_name(name)
        if found is None:
            served = tracking_uri().startswith(("http", "databricks"))
            artifacts = None if served else artifact_folder().as_uri()
            # Without this tag the UI opens the experiment in its GenAI view, which shows no runs.
            kind = {"mlflow.experimentKind": "custom_model_development"}
            return self.client.create_experiment(name, artifacts, kind)
        if found.lifecycle_stage == "deleted":
            self.client.restore_experiment(found.experiment_id)
        file, old, new = store_file(), found.artifact_location, artifact_folder().as_uri()
        moved = old != new and old.startswith("file:") and old.endswith("/mlartifacts")
        if moved and file and file.is_relative_to(paths.home()):
            local.move_artifacts(file, old, new)
        return found.experiment_id

    def discard(self, run_id: str) -> None:
        """Ended first, so that it is not shown as running even among the deleted runs."""
        self.client.set_terminated(run_id, "KILLED")
        self.client.delete_run(run_id)

    def runs(self) -> list[Run]:
        """fitgap's own runs, oldest first."""
        runs: list[Run] = []
        token = None
        while True:
            page = self.client.search_runs(
                [self.experiment_id], "tags.`fitgap.study` != ''", page_token=token
            )
            runs += page
            if not (token := page.token):
                return runs[::-1]

    def start(self, name: str, tags: Mapping[str, str], params: Mapping[str, str]) -> str:
        run_id = self.client.create_run(
            self.experiment_id, tags=dict(tags), run_name=name
        ).info.run_id
        self.client.log_batch(run_id, params=[Param(key, text) for key, text in params.items()])
        return run_id

    def log(self, run_id: str, points: Iterable[tuple[str, Any, int]]) -> None:
        """Points are (name, value, step). The client cuts them into batches that a server takes."""
        now = int(1000 * time.time())
        self.client.log_batch(run_id, [Metric(name, at, now, step) for name, at, step in points])

    def tag(self, run_id: str, tags: Mapping[str, str]) -> None:
        if tags:
            self.client.log_batch(run_id, tags=[RunTag(key, text) for key, text in tags.items()])
