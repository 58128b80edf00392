"""What each stage depends on, and a guard that DVC records a result only beside its own inputs.

DVC reads a stage's dependencies after the stage has ended. Were they edited meanwhile, it would
take the old result for that of the new ones, and never run the stage for them.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fitgap.config import fingerprints, paths
from fitgap.config.params import Params
from fitgap.config.parsing import load_params
from fitgap.errors import UserError
from fitgap.utils.files import digest, read_json


def dependencies(params: Params, stage: str) -> dict[str, Any]:
    """All but the source's content. `stage` is split, report, download or train-STUDY."""
    kind, _, name = stage.partition("-")
    own: dict[str, Any] = {"code": fingerprints.package_code(fingerprints.STAGE_CODE[kind])}
    # The split section is folded in because DVC refuses a params key that is left out.
    if kind in ("split", "train"):
        own["split"] = params.split.model_dump()
    if kind == "train" and (study := params.studies.get(name)):
        recipes = [recipe.model_dump(mode="json") for recipe in study.settings]
        own["user_code"] = fingerprints.users_files(study.settings)
        own["params"] = digest(study.protocol.model_dump(), study.swept, recipes)
    if kind == "report":
        own["params"] = list(params.studies)
        own["use"] = [params.deliver, params.data.positive, params.data.recall]
    return own


def check(stage: str, used: dict[str, Any]) -> None:
    """Refuses if the source stage recorded anything else than what this stage has used."""
    path = paths.FINGERPRINTS / f"{stage}.json"
    if "DVC_STAGE" in os.environ and path.is_file():
        # DVC follows `params` by itself, also when a stage is run without the source stage.
        _require(
            stage, all(read_json(path).get(key) == used[key] for key in used.keys() - {"params"})
        )


@contextmanager
def unchanged(params: Params, stage: str) -> Iterator[None]:
    check(stage, used := dependencies(params, stage))
    yield
    if "DVC_STAGE" in os.environ:
        _require(stage, dependencies(load_params(), stage) == used)


def _require(stage: str, same: bool) -> None:
    if not same:
        edited = "the source's files" if stage == "download" else "code"
        raise UserError(
            f"params.yaml or {edited} changed during this run, so the result of "
            f"{stage.replace('-', '@', 1)} is not recorded. Run dvc repro again: finished trials "
            "are kept."
        )
