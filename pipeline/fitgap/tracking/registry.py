"""A study's registered model in MLflow, and its champion."""

import errno
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from fitgap.errors import DamagedFileError, NewerFormatError, UserError, join_names
from fitgap.results import Result, StudyResults
from fitgap.tracking import artifact_store, lines
from fitgap.tracking.address import is_bare_database, store_file, tracking_uri
from fitgap.tracking.commits import COMMIT, FIND
from fitgap.tracking.lines import ALIAS
from fitgap.tracking.model import ARTIFACT, STUDY_FOLDER
from fitgap.tracking.store import Store, is_refused_write
from fitgap.tracking.summaries import WEIGHTS
from fitgap.tracking.sync import note_commits
from fitgap.tracking.trials import CURRENT, DATA, DELIVERED, KIND, MODEL, RESULT, STUDY
from fitgap.utils.console import mask_credentials

REPLACED, ROLLED_BACK = "fitgap.replaced", "fitgap.rolled_back"
# On the registered model while a rollback is under way: from which version, and to which.
ROLLING_BACK = "fitgap.rolling_back"


class Registry:
    def __init__(self, experiment: str, study: str) -> None:
        self.experiment, self.study = experiment, study
        file = store_file()
        if file and not file.exists():
            raise UserError(f"There is no MLflow store at {file} yet. Run dvc repro.")
        # Opening a local store mends its paths, if the project has moved.
        self.client = Store(experiment).client if file else MlflowClient(tracking_uri())
        line = lines.line_of(self.client, name := lines.line_name(experiment, study))
        self.name, self._registered = line.name if line else name, bool(line)
        self._aliases: dict[str, str] = line.aliases if line else {}
        self._tags: dict[str, str] = line.tags if line else {}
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

    def serve(self, study: str) -> None:
        """Makes this the line that the study's versions join."""
        own = lines.line_name(self.experiment, study)
        for earlier in self.client.search_registered_models(f"tags.`{lines.SERVES}` = '{own}'"):
            self.client.delete_registered_model_tag(earlier.name, lines.SERVES)
        self.client.set_registered_model_tag(self.name, lines.SERVES, own)

    def serves(self, study: str) -> bool:
        """Whether the study's versions join this line in place of their own."""
        return self._tags.get(lines.SERVES) == lines.line_name(self.experiment, study)

    def _weights(self, version: str) -> str | None:
        if known := self.versions[version].tags.get(WEIGHTS):
            return known
        # An earlier release did not note them.
        with suppress(UserError), tempfile.TemporaryDirectory() as folder:
            return self.download(version, Path(folder)).model().weights_digest
        return None

    def rolled_back(self, model: Result) -> str | None:
        """By its weights or, since another machine rounds them differently, by its trial."""
        for number, version in self.versions.items():
            if ROLLED_BACK in version.tags and number != self.champion():
                same = version.tags.get(DELIVERED) == model.trial.id
                if same or self._weights(number) == model.weights_digest:
                    return number
        return None

    def download(self, version: str, folder: Path) -> StudyResults:
        own = self.versions[version]
        if DELIVERED not in own.tags:
            raise UserError(
                f"Version {version} of {self.name} is the champion, but not a model of fitgap's. "
                "Give this project a run.experiment of its own."
            )
        try:
            if is_bare_database() and (kept := artifact_store.fetch(str(own.run_id), folder)):
                return StudyResults.load(kept)
            place = self.client.get_model_version_download_uri(self.name, version)
            fetched = download_artifacts(
                f"{place}/{STUDY_FOLDER}", dst_path=str(folder), tracking_uri=tracking_uri()
            )
            return StudyResults.load(Path(fetched))
        except (MlflowException, OSError, UserError) as error:
            if isinstance(error, NewerFormatError):
                raise
            # A refused permission can be the reader's, but the other reasons are a write's.
            if is_refused_write(error) and os.strerror(errno.EACCES) not in str(error):
                reason = next(filter(is_refused_write, str(error).splitlines()))
                raise OSError(errno.EIO, reason[-150:]) from error
            cause = (
                "a file fails its checksum" if isinstance(error, DamagedFileError) else str(error)
            )
            raise UserError(
                f"The files of the champion, version {version} of {self.name}, cannot be fetched "
                f"whole: {mask_credentials(cause).splitlines()[0][:200]}\nIt stays the "
                f"champion. Try again, or restore {mask_credentials(str(own.source))}. If that "
                "is gone for good, another run.experiment starts anew and leaves this one as it is."
            ) from None

    def promote(self, study: StudyResults, errors: dict[str, float], previous: str | None) -> str:
        if Registry(self.experiment, self.study).champion() != previous:
            raise UserError("The champion changed while the gate was scoring. Run it again.")
        model = study.model()
        known = (number for number in self.versions if self.holds(number, model))
        version = next(known, None) or self._register(study, errors)
        if previous:
            self.client.set_model_version_tag(self.name, version, REPLACED, previous)
        if ROLLING_BACK in self._tags:
            self.client.delete_registered_model_tag(self.name, ROLLING_BACK)
        self.client.set_registered_model_alias(self.name, ALIAS, version)
        return version

    def _register(self, study: StudyResults, errors: dict[str, float]) -> str:
        model, store = study.model(), Store(self.experiment)
        own = {STUDY: study.name, MODEL: model.digest}
        summaries = store.runs(f"tags.`{KIND}` = 'summary'")
        whole = [run for run in summaries if RESULT in run.data.tags]
        # An older summary of the same weights can have another temperature.
        whole.sort(key=lambda run: run.data.tags.get(CURRENT) != "true")
        summary = next((run for run in whole if own.items() <= run.data.tags.items()), None)
        if summary is None:
            raise UserError("MLflow does not have this model yet. Run dvc repro, then the gate.")
        note_commits(store, whole)
        if is_bare_database():
            artifact_store.keep(summary.info.run_id, study)
        if not self._registered:
            self.client.create_registered_model(self.name)
        tags = {key: text for key, text in summary.data.tags.items() if key in (COMMIT, FIND)}
        tags |= own | {DELIVERED: model.trial.id, WEIGHTS: model.weights_digest}
        tags |= {DATA: study.data_digest} | {name: f"{at:.6g}" for name, at in errors.items()}
        source = f"{summary.info.artifact_uri}/{ARTIFACT}"
        made = self.client.create_model_version(self.name, source, summary.info.run_id, tags)
        return str(made.version)

    def _from_and_to(self, to: str | None) -> tuple[str, str]:
        current, begun = self.champion(), self._tags.get(ROLLING_BACK, "").split()
        if current is None:
            raise UserError(f"{self.name} has no champion. fitgap gate makes one.")
        # One that was cut short is finished, or running it again would go back twice.
        if current in begun and to in (None, begun[1]):
            return begun[0], begun[1]
        target = to or self.versions[current].tags.get(REPLACED)
        if target not in self.versions or target == current:
            others = sorted(set(self.versions) - {current}, key=int)
            cure = f"Name one of {join_names(others)} with --to." if others else "It has no other."
            raise UserError(f"There is no version of {self.name} to go back to. {cure}")
        return current, target

    def roll_back(self, to: str | None, tell: Callable[[str], None] | None = None) -> str:
        """To the champion before this one, unless a version is named. Says what it did."""
        current, target = self._from_and_to(to)
        # A later version that is restored replaces this one, as if it were promoted.
        if to and int(target) > int(current):
            self.client.set_model_version_tag(self.name, target, REPLACED, current)
        self.client.set_registered_model_tag(self.name, ROLLING_BACK, f"{current} {target}")
        self.client.set_model_version_tag(self.name, current, ROLLED_BACK, "true")
        self.client.set_registered_model_alias(self.name, ALIAS, target)
        if ROLLED_BACK in self.versions[target].tags:
            self.client.delete_model_version_tag(self.name, target, ROLLED_BACK)
        done = (
            f"The champion of {self.name} is now version {target}. "
            f"The gate will not promote version {current} again."
        )
        # Before the mark goes, so that whoever has not been told can safely run it again.
        if tell:
            tell(done)
        self.client.delete_registered_model_tag(self.name, ROLLING_BACK)
        return done
