"""Notices that neither the results nor a local store have changed since they last agreed.

Then a run with nothing to do need not import mlflow.
"""

from fitgap.config import fingerprints, paths
from fitgap.config.params import Params
from fitgap.tracking.address import store_file
from fitgap.tracking.commits import commit
from fitgap.utils.files import digest, file_digest


def _state(params: Params) -> str | None:
    store = store_file()
    if store is None or not store.is_file():
        return None
    # A trial.json holds the checksums of its trial's other files.
    files = [path for name in params.studies for path in (paths.MODELS / name).rglob("*.json")]
    files += [*paths.REPORTS.glob("*.json"), *paths.REPORTS.rglob("*.png")]
    with store.open("rb") as file:
        # SQLite counts every change in its header.
        header = file.read(100).hex()
    return digest(
        [
            str(paths.project_root()),
            str(store),
            header,
            store.stat().st_mtime_ns,
            params.run.experiment,
        ],
        fingerprints.package_code(("tracking",)),
        # A new commit may hold the results, and an experiment's are not the current ones.
        [commit(), paths.is_experiment()],
        sorted((path.as_posix(), file_digest(path)) for path in files),
    )


def is_current(params: Params) -> bool:
    stamp = paths.cache_dir() / "tracked"
    return stamp.is_file() and stamp.read_text(errors="replace") == _state(params)


def renew(params: Params) -> None:
    (paths.cache_dir() / "tracked").write_text(_state(params) or "")
