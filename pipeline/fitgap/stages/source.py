"""Checks params.yaml, and fingerprints what DVC cannot see: the source and each stage's code.

This stage always runs. A later stage runs only if its fingerprint has changed.
"""

import importlib.util

from fitgap.config import paths, user_code
from fitgap.config.params import Params, RunConfig, Study
from fitgap.data import sources, split_record
from fitgap.errors import UserError, join_names
from fitgap.stages import record
from fitgap.training.cache import TrialCache
from fitgap.utils.console import echo
from fitgap.utils.files import write_json


def run(params: Params) -> None:
    check(params)
    source = params.data.source
    if source in sources.NAMED_SOURCES and (paths.project_root() / source).is_dir():
        echo(f"data.source: {source} means the built-in data. For the folder, write ./{source}.")

    stages = ["download", "split", "report", *(f"train-{name}" for name in params.studies)]
    fingerprints = {stage: record.dependencies(params, stage) for stage in stages}
    fingerprints["download"]["source"] = sources.fingerprint(params.data)

    # DVC empties a stage's outputs before it runs, so save what the next stages can reuse.
    TrialCache.in_project().import_models(paths.MODELS)
    split_record.migrate(params.data)
    for stage, fingerprint in fingerprints.items():
        write_json(record.fingerprint_path(stage), fingerprint)


def check(params: Params) -> None:
    """Raises a UserError for any mistake that can be found before the data are read."""
    _check_hardware(params.run)
    for study in params.studies.values():
        _check_encoders(study)
        for reference in user_code.references(study.settings):
            if reference not in user_code.SESSION_FUNCTIONS:
                # This fails if the module is missing or has a syntax error.
                user_code.source_files(reference)
    for study in params.studies.values():
        if study.unused_keys:
            keys = join_names(study.unused_keys)
            echo(f"studies.{study.name}: its model and optimizer ignore {keys}.")


def _check_hardware(config: RunConfig) -> None:
    if config.ray_address:
        if importlib.util.find_spec("ray") is None:
            raise UserError(
                "params.yaml: run.ray_address needs an extra package. "
                "Install it: pip install 'ray[client]'"
            )
    elif config.device in ("cuda", "mps"):
        # Imported here, since most projects do not need torch in this stage.
        from fitgap.training.hardware import choose_device

        choose_device(config)


def _check_encoders(study: Study) -> None:
    key_by_encoder = {
        recipe.encoder: "model" if recipe.fine_tunes else "features"
        for recipe in study.settings
        if recipe.encoder
    }
    if not key_by_encoder:
        return
    # Imported here, since most projects do not need torch in this stage.
    from fitgap.models.pretrained import check_encoder

    for encoder, key in key_by_encoder.items():
        try:
            check_encoder(encoder, key)
        except UserError as error:
            raise UserError(f"params.yaml: studies.{study.name}.{error}") from None
