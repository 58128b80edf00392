"""What each stage depends on, and guards that keep DVC from recording a stale result.

DVC hashes a stage's dependencies after the stage has ended. If they were edited while it ran, DVC
would record the old result for the new dependencies, and never run the stage for them. So a stage
fails if that happens.

A stage is named as its file in data/fingerprints: download, split, train-STUDY or report.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fitgap.config import fingerprints, paths, user_code
from fitgap.config.params import Params
from fitgap.config.parsing import load_params
from fitgap.errors import UserError
from fitgap.utils.files import digest, read_json

# The content of one of those files: JSON values, of which only equality matters.
Fingerprint = dict[str, Any]


def fingerprint_path(stage: str) -> Path:
    return paths.FINGERPRINTS / f"{stage}.json"


def dependencies(params: Params, stage: str) -> Fingerprint:
    """Returns the code and settings that a stage depends on. The source's content is not here."""
    kind, _, study_name = stage.partition("-")
    fingerprint: Fingerprint = {"code": fingerprints.package_code(fingerprints.STAGE_CODE[kind])}
    if kind in ("split", "train"):
        # dvc.yaml cannot list this section, since DVC refuses a params key that is left out.
        fingerprint["split"] = params.split.model_dump()
    if kind == "train" and study_name in params.studies:
        study = params.studies[study_name]
        # By their text, comments included, since the study's folder holds a copy of the files.
        fingerprint["user_code"] = {
            reference: fingerprints.text_digest(user_code.source_files(reference))
            for reference in user_code.references(study.settings)
        }
        recipes = [recipe.model_dump(mode="json") for recipe in study.settings]
        fingerprint["params"] = digest(study.protocol.model_dump(), study.swept, recipes)
        if params.data.recall:
            # The model stores a threshold. Its trials do not depend on it, and stay cached.
            fingerprint["threshold"] = [params.data.positive, params.data.recall]
        if params.outer_fold_count:
            fingerprint["outer_folds"] = params.outer_fold_count
        if params.data.encoder_size and not all(recipe.encoder for recipe in study.settings):
            # The study then shrinks images that it would take whole under data.image_size.
            fingerprint["stored_for_encoders"] = True
    if kind == "report":
        fingerprint["params"] = list(params.studies)
        fingerprint["use"] = [params.deliver, params.data.positive, params.data.recall]
    return fingerprint


def check(stage: str, used: Fingerprint) -> None:
    """Raises a UserError if what a stage used differs from what the source stage recorded."""
    if not _is_run_by_dvc() or not fingerprint_path(stage).is_file():
        return
    recorded = read_json(fingerprint_path(stage))
    # DVC follows `params` itself, even when a stage is run without the source stage.
    if any(recorded.get(key) != value for key, value in used.items() if key != "params"):
        raise _changed_error(stage)


@contextmanager
def unchanged(params: Params, stage: str) -> Iterator[None]:
    """Raises a UserError if the stage's dependencies changed before or while the block ran."""
    used = dependencies(params, stage)
    check(stage, used)
    yield
    if _is_run_by_dvc() and dependencies(load_params(), stage) != used:
        raise _changed_error(stage)


def _is_run_by_dvc() -> bool:
    return "DVC_STAGE" in os.environ


def _changed_error(stage: str) -> UserError:
    edited = "the source's files" if stage == "download" else "code"
    dvc_name = stage.replace("-", "@", 1)
    return UserError(
        f"params.yaml or {edited} changed during this run, so the result of {dvc_name} is not "
        "recorded. Run dvc repro again: finished trials are kept."
    )
