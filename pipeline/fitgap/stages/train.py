"""Trains one study, streaming its curves to MLflow."""

from fitgap import project
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import Sides
from fitgap.params import Params
from fitgap.tracking.live import LiveTracker


def run(params: Params, name: str) -> None:
    dataset, sides = Dataset.load(project.DECODED), Sides.load(project.SPLIT)
    with LiveTracker(params.run.experiment, params.studies[name], dataset.digest) as tracker:
        # Only now, so that the tracker opens its store while PyTorch is being imported.
        from fitgap.training.study import train_study

        train_study(params, name, dataset, sides, tracker)
