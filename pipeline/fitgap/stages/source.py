"""Checks params.yaml, and fingerprints what DVC cannot see: the source and each stage's code."""

import importlib.util
from pathlib import Path

from fitgap.data import sources
from fitgap.errors import UserError, listing
from fitgap.project import fingerprints, paths
from fitgap.project.cache import TrialCache
from fitgap.project.files import write_json
from fitgap.settings.params import Params, Study
from fitgap.text.progress import say


def run(params: Params) -> None:
    if params.run.ray_address and importlib.util.find_spec("ray") is None:
        raise UserError(
            "params.yaml: run.ray_address needs an extra package. "
            "Install it: pip install 'ray[client]'"
        )
    if params.run.device == "cuda" and not params.run.ray_address:
        from fitgap.training.machine import choose_device

        choose_device(params.run)
    source = params.data.source
    if source in sources.NAMED_SOURCES and Path(paths.home(), source).is_dir():
        say(f"data.source: {source} means the built-in data. For the folder, write ./{source}.")

    code = {
        stage: fingerprints.package_code(files) for stage, files in fingerprints.STAGE_CODE.items()
    }
    # The data and split sections are folded in because DVC refuses a params key that is left out.
    stages = {
        "download": {"code": code["download"], "source": sources.fingerprint(params.data)},
        "split": {"code": code["split"], "split": params.split.model_dump()},
        "report": {"code": code["report"]},
    }
    for study in params.studies.values():
        _check_extras(study)
        users = fingerprints.users_code(study.settings)
        stages[f"train-{study.name}"] = {"code": code["train"], "user_code": users}
    for study in params.studies.values():
        if study.idle:
            say(f"studies.{study.name}: its model and optimizer ignore {listing(study.idle)}.")
    TrialCache.in_project().harvest(paths.MODELS)
    for stage, fingerprint in stages.items():
        write_json(paths.FINGERPRINTS / f"{stage}.json", fingerprint)


def _check_extras(study: Study) -> None:
    for recipe in study.settings:
        if recipe.features == "hog" or recipe.uses_encoder:
            module, package = (
                ("timm", "timm") if recipe.uses_encoder else ("skimage", "scikit-image")
            )
            if importlib.util.find_spec(module) is None:
                raise UserError(
                    f"params.yaml: studies.{study.name}.features: {recipe.features} needs an extra "
                    f"package. Install it: pip install {package}"
                )
