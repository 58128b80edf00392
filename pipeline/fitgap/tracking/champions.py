"""The project's own record of its champions, so that using one needs no MLflow.

    champions.json       tracked by git; written by the gate and by a rollback
    .fitgap/champions/   a copy of each champion's files, and what the registry last said

Both are keyed by NAME of the registered model EXPERIMENT-NAME: a study's name, or "best".
`fitgap predict` uses this module, so it must not import mlflow.
"""

import os
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from fitgap.config import paths
from fitgap.errors import UserError
from fitgap.results import StudyResults, has_study
from fitgap.tracking import location
from fitgap.utils.files import digest, read_checksummed, write_checksummed, write_json

CHAMPIONS_FILE = "champions.json"


class Champion(BaseModel):
    """An entry of champions.json."""

    model_config = ConfigDict(frozen=True)

    experiment: str
    registered_model: str
    version: str
    # The study that delivered it.
    study: str
    # `Result.digest` of the delivered trial, and `StudyResults.processing_digest`.
    result: str
    processing: str

    def __str__(self) -> str:
        return f"version {self.version} of {self.registered_model}"

    def is_model_of(self, study: StudyResults) -> bool:
        result = study.delivered and study.delivered.digest
        return (result, study.processing_digest) == (self.result, self.processing)


def _read_file() -> dict[str, Champion]:
    path = paths.project_root() / CHAMPIONS_FILE
    if not path.is_file():
        return {}
    try:
        return TypeAdapter(dict[str, Champion]).validate_json(path.read_text("utf-8-sig"))
    except (ValidationError, UnicodeError):
        raise UserError(
            f"{path} is damaged, as after a merge conflict. Restore it with git, or delete it: "
            "fitgap gate writes it again from MLflow's registry."
        ) from None


def recorded(experiment: str) -> dict[str, Champion]:
    """Returns the champions in champions.json. Another run.experiment starts without any."""
    return {name: entry for name, entry in _read_file().items() if entry.experiment == experiment}


def record(name: str, champion: Champion, names_in_use: Collection[str]) -> None:
    """Writes a champion into champions.json, and drops the copies of models that it replaces."""
    before = _read_file()
    entries = {name: champion}
    for other, entry in before.items():
        if entry.registered_model != champion.registered_model:
            entries.setdefault(other, entry)
        elif other in names_in_use:
            # A renamed study's registered model can be rolled back under its old name.
            entries[other] = champion
    if entries != before:
        partial = paths.scratch_dir() / f"{CHAMPIONS_FILE}.{os.getpid()}.part"
        write_json(partial, {key: entries[key].model_dump() for key in sorted(entries)})
        partial.replace(paths.project_root() / CHAMPIONS_FILE)
    remember(champion.experiment, name, champion)
    for folder in {*map(copy_folder, before.values())} - {*map(copy_folder, entries.values())}:
        shutil.rmtree(folder, ignore_errors=True)


# Earlier releases wrote no champions.json, so a missing entry does not show that there is no
# champion. The registry is asked, and its answer is kept, since MLflow takes seconds to import.


def remember(experiment: str, name: str, champion: Champion | None) -> None:
    """Keeps the registry's answer."""
    paths.cache_dir()
    content = champion.model_dump_json() if champion else "null"
    write_checksummed(_answer_file(experiment, name), content.encode())


def must_ask_registry(experiment: str, name: str) -> bool:
    """Returns whether the registry could hold a champion that `find` does not know of."""
    store = location.sqlite_file()
    if name in recorded(experiment) or (store and not store.exists()):
        return False
    return read_checksummed(_answer_file(experiment, name)) is None


def find(experiment: str, name: str) -> Champion | None:
    """Returns the champion in champions.json, or else the one that the registry last named."""
    if champion := recorded(experiment).get(name):
        return champion
    answer = read_checksummed(_answer_file(experiment, name)) or b"null"
    return TypeAdapter[Champion | None](Champion | None).validate_json(answer)


def _folder() -> Path:
    return paths.project_root() / ".fitgap" / "champions"


def _answer_file(experiment: str, name: str) -> Path:
    return _folder() / f"registry-{digest(location.tracking_uri(), experiment, name)}"


def copy_folder(champion: Champion) -> Path:
    # Digested again, since champions.json is text that anyone can edit.
    return _folder() / digest(champion.result, champion.processing)


def has_copy(champion: Champion) -> bool:
    """Returns whether a whole copy of the champion's files is on this machine."""
    if not has_study(copy_folder(champion)):
        return False
    try:
        StudyResults.load(copy_folder(champion))
    except UserError:
        return False
    return True


def keep_copy(champion: Champion, study: StudyResults) -> None:
    """Copies the champion's files to where they outlast the next training."""
    target = copy_folder(champion)
    with tempfile.TemporaryDirectory(dir=paths.scratch_dir()) as staging:
        study.export_model(Path(staging, "model"))
        if not has_copy(champion):
            shutil.rmtree(target, ignore_errors=True)
            target.parent.mkdir(exist_ok=True)
            Path(staging, "model").rename(target)
