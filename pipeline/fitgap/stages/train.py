"""Trains one study, streaming its curves to MLflow."""

from fitgap import project, user_code
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import Sides
from fitgap.params import Params
from fitgap.tracking.live import LiveTracker
from fitgap.training import machine
from fitgap.training.features import check_encoder
from fitgap.training.plan import Planner
from fitgap.training.runner import Runner


def run(params: Params, name: str) -> None:
    device = machine.set_up(params.run)
    dataset, sides = Dataset.load(project.DECODED), Sides.load(project.SPLIT)
    planners = {
        study.name: Planner(study, dataset, sides, params.split)
        for study in params.studies.values()
    }
    # All studies are checked, so a mistake in the last is not found after the others have trained.
    for planner in planners.values():
        planner.check()
        for reference in planner.users_code:
            user_code.load_function(reference)
        for encoder in {one.features for one in planner.study.settings if one.uses_encoder}:
            check_encoder(encoder)
    with LiveTracker(params.run.experiment, params.studies[name], dataset.digest) as tracker:
        Runner(planners[name], project.MODELS / name, device, tracker).run()
