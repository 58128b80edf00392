"""Trains one study, streaming its curves to MLflow."""

from contextlib import nullcontext

from fitgap.data import thumbnails
from fitgap.data.partition import Partition
from fitgap.settings.params import Params
from fitgap.text.progress import say
from fitgap.tracking.live import LiveTracker


def run(params: Params, name: str, tracked: bool = True) -> None:
    partition = Partition.load()
    dataset, sides = partition.dataset, partition.sides
    for caution in thumbnails.cautions(dataset, name, params.studies[name].settings[0]):
        say(caution.text)
    live = LiveTracker(params.run.experiment, params.studies[name], dataset.digest)
    with live if tracked else nullcontext() as tracker:
        # Only now, so that the tracker opens its store while PyTorch is being imported.
        from fitgap.training.study import run_study
        from fitgap.training.trainer import open_trainer

        with open_trainer(params, name, dataset, sides, tracker) as trainer:
            run_study(trainer)
