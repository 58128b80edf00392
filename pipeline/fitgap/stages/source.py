"""Checks params.yaml, and fingerprints what DVC cannot see: the source and each stage's code."""

import importlib.util
from pathlib import Path

from fitgap.config import fingerprints, paths
from fitgap.config.params import Params, Study
from fitgap.data import sources
from fitgap.data.siblings import memory
from fitgap.errors import UserError, join_names
from fitgap.stages import record
from fitgap.training.cache import TrialCache
from fitgap.utils.console import echo
from fitgap.utils.files import digest, write_json, write_text


def check(params: Params) -> None:
    """What can be known before the data are read."""
    if params.run.ray_address and importlib.util.find_spec("ray") is None:
        raise UserError(
            "params.yaml: run.ray_address needs an extra package. "
            "Install it: pip install 'ray[client]'"
        )
    if params.run.device in ("cuda", "mps") and not params.run.ray_address:
        from fitgap.training.machine import choose_device

        choose_device(params.run)
    for study in params.studies.values():
        _check_encoders(study)
        fingerprints.users_code(study.settings)
    for study in params.studies.values():
        if study.idle:
            echo(f"studies.{study.name}: its model and optimizer ignore {join_names(study.idle)}.")


def run(params: Params) -> None:
    check(params)
    source = params.data.source
    if source in sources.NAMED_SOURCES and Path(paths.project_root(), source).is_dir():
        echo(f"data.source: {source} means the built-in data. For the folder, write ./{source}.")
    names = ("download", "split", "report", *(f"train-{name}" for name in params.studies))
    stages = {name: record.dependencies(params, name) for name in names}
    stages["download"]["source"] = sources.fingerprint(params.data)
    TrialCache.in_project().harvest(paths.MODELS)
    memory.harvest()
    for stage, fingerprint in stages.items():
        write_json(paths.FINGERPRINTS / f"{stage}.json", fingerprint)


def _check_encoders(study: Study) -> None:
    """Each name once, since importing timm takes seconds."""
    for recipe in study.settings:
        known = paths.cache_dir() / "encoders" / digest(recipe.encoder) if recipe.encoder else None
        if recipe.encoder and known and not known.is_file():
            from fitgap.models.pretrained import check_encoder

            try:
                check_encoder(recipe.encoder, "model" if recipe.fine_tunes else "features")
            except UserError as error:
                raise UserError(f"params.yaml: studies.{study.name}.{error}") from None
            write_text(known, recipe.encoder)
