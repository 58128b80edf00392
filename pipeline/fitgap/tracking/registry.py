"""A study's registered model in MLflow, and its champion."""

import re
from pathlib import Path

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from fitgap.errors import Damaged, UserError, listing
from fitgap.results import Result, StudyResults
from fitgap.tracking.address import store_file, tracking_uri
from fitgap.tracking.model import ARTIFACT, STUDY_FOLDER
from fitgap.tracking.store import Store
from fitgap.tracking.trials import CURRENT, DELIVERED, MODEL, RESULT, STUDY, commit

ALIAS = "champion"
REPLACED, ROLLED_BACK = "fitgap.replaced", "fitgap.rolled_back"


class Registry:
    def __init__(self, experiment: str, study: str) -> None:
        self.experiment, self.study = experiment, study
        # The name goes into a URI and into a search.
        self.name = re.sub(r"[^\w.-]+", "-", f"{experiment}-{study}")
        file = store_file()
        if file and not file.exists():
            raise UserError(f"There is no MLflow store at {file} yet. Run dvc repro.")
        # Opening a local store mends its paths, if the project has moved.
        self.client = Store(experiment).client if file else MlflowClient(tracking_uri())
        try:
            self._aliases = self.client.get_registered_model(self.name).aliases
            self._registered = True
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            self._aliases, self._registered = {}, False
        self.versions: dict[str, ModelVersion] = {}
        token = None
        while self._registered:
            page = self.client.search_model_versions(f"name = '{self.name}'", page_token=token)
            self.versions |= {str(one.version): one for one in page}
            if not (token := page.token):
                break

    def champion(self) -> str | None:
        return str(self._aliases[ALIAS]) if ALIAS in self._aliases else None

    def holds(self, version: str, model: Result) -> bool:
        tags = self.versions[version].tags
        return (tags.get(DELIVERED), tags.get(MODEL)) == (model.trial.id, model.digest)

    def rolled_back(self, model: Result) -> str | None:
        """Another machine gives the same trial other bytes, and an upgrade gives it another id."""
        for number, version in self.versions.items():
            tags = version.tags
            same = tags.get(DELIVERED) == model.trial.id or tags.get(MODEL) == model.digest
            if same and ROLLED_BACK in tags:
                return None if number == self.champion() else number
        return None

    def download(self, version: str, folder: Path) -> StudyResults:
        if DELIVERED not in self.versions[version].tags:
            raise UserError(
                f"Version {version} of {self.name} is the champion, but not a model of fitgap's. "
                f"Remove its alias {ALIAS}, or name another run.experiment."
            )
        place = self.client.get_model_version_download_uri(self.name, version)
        try:
            fetched = download_artifacts(
                f"{place}/{STUDY_FOLDER}", dst_path=str(folder), tracking_uri=tracking_uri()
            )
            return StudyResults.load(Path(fetched))
        except (MlflowException, OSError, Damaged):
            raise UserError(
                f"The files of the champion, version {version} of {self.name}, cannot be fetched "
                f"whole. Restore MLflow's artifacts, or remove the alias {ALIAS} to start anew."
            ) from None

    def promote(self, study: StudyResults, errors: dict[str, float], previous: str | None) -> str:
        if Registry(self.experiment, self.study).champion() != previous:
            raise UserError("The champion changed while the gate was scoring. Run it again.")
        model = study.model()
        known = (number for number in self.versions if self.holds(number, model))
        version = next(known, None) or self._register(study, errors)
        if previous:
            self.client.set_model_version_tag(self.name, version, REPLACED, previous)
        self.client.set_registered_model_alias(self.name, ALIAS, version)
        return version

    def _register(self, study: StudyResults, errors: dict[str, float]) -> str:
        model = study.model()
        own = {STUDY: study.name, DELIVERED: model.trial.id, MODEL: model.digest}
        whole = [run for run in Store(self.experiment).runs() if RESULT in run.data.tags]
        # An older summary of the same weights can have another temperature.
        whole.sort(key=lambda run: run.data.tags.get(CURRENT) != "true")
        summary = next((run for run in whole if own.items() <= run.data.tags.items()), None)
        if summary is None:
            raise UserError("MLflow does not have this model yet. Run dvc repro, then the gate.")
        if not self._registered:
            self.client.create_registered_model(self.name)
        tags = own | {"fitgap.commit": commit() or "none", "fitgap.data": study.data_digest}
        tags |= {name: f"{error:.6g}" for name, error in errors.items()}
        source = f"{summary.info.artifact_uri}/{ARTIFACT}"
        made = self.client.create_model_version(self.name, source, summary.info.run_id, tags)
        return str(made.version)

    def roll_back(self, to: str | None) -> str:
        """To the champion before this one, unless a version is named. Says what it did."""
        current = self.champion()
        if current is None:
            raise UserError(f"{self.name} has no champion. fitgap gate makes one.")
        target = to or self.versions[current].tags.get(REPLACED)
        if target not in self.versions or target == current:
            others = sorted(set(self.versions) - {current}, key=int)
            cure = f"Name one of {listing(others)} with --to." if others else "It has no other."
            raise UserError(f"There is no version of {self.name} to go back to. {cure}")
        # Marked first: a kill in between must not let the next gate promote it again.
        self.client.set_model_version_tag(self.name, current, ROLLED_BACK, "true")
        self.client.set_registered_model_alias(self.name, ALIAS, target)
        if ROLLED_BACK in self.versions[target].tags:
            self.client.delete_model_version_tag(self.name, target, ROLLED_BACK)
        return (
            f"The champion of {self.name} is now version {target}. "
            f"The gate will not promote version {current} again."
        )
