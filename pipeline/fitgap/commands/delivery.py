"""Which study a command means."""

from pathlib import Path

from fitgap.config import paths
from fitgap.config.params import BEST, Params
from fitgap.config.parsing import study_named
from fitgap.errors import UserError
from fitgap.utils.files import read_json


def delivered_study(name: str | None, params: Params, project: Path = Path()) -> str:
    """The one that is named, or else the one that `deliver` picks."""
    if name is not None or params.deliver != BEST:
        return study_named(name, params)
    summary = project / paths.REPORTS / "summary.json"
    told = read_json(summary) if summary.is_file() else {}
    if told.get("chosen_among") != list(params.studies):
        raise UserError(
            "deliver: best needs the results of every study in params.yaml. Run dvc repro, or "
            "name a study."
        )
    return str(told["study"])


def line_of_versions(name: str | None, params: Params) -> str:
    """What follows the experiment in the registered model's name."""
    return BEST if name is None and params.deliver == BEST else study_named(name, params)


def forget_verdict() -> None:
    """Before anything can fail, so that the last verdict is never taken for this one."""
    for name in ("verdict.json", "verdict.md", "summary.md"):
        paths.in_project(Path("gate", name)).unlink(missing_ok=True)
