"""Notices that neither the results nor a local store have changed since they last agreed.

Then a run with nothing to do need not import mlflow.
"""

from fitgap import fingerprints, project
from fitgap.files import digest, file_digest
from fitgap.params import Params
from fitgap.tracking.address import store_file


def _state(params: Params) -> str | None:
    store = store_file()
    if store is None or not store.is_file():
        return None
    # A trial.json holds the checksums of its trial's other files.
    paths = [path for name in params.studies for path in (project.MODELS / name).rglob("*.json")]
    paths += [*project.REPORTS.glob("*.json"), *project.REPORTS.rglob("*.png")]
    with store.open("rb") as file:
        # SQLite counts every change in its header.
        header = file.read(100).hex()
    return digest(
        [str(project.home()), str(store), header, store.stat().st_mtime_ns, params.run.experiment],
        fingerprints.package_code(("tracking/*.py",)),
        sorted((path.as_posix(), file_digest(path)) for path in paths),
    )


def is_current(params: Params) -> bool:
    stamp = project.workspace() / "tracked"
    return stamp.is_file() and stamp.read_text(errors="replace") == _state(params)


def renew(params: Params) -> None:
    (project.workspace() / "tracked").write_text(_state(params) or "")
