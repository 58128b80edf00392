"""Trains one study, streaming its curves to MLflow."""

from contextlib import nullcontext

from fitgap.data import thumbnails
from fitgap.data.partition import Partition
from fitgap.project.imports import import_lightning_lightly
from fitgap.settings.params import Params
from fitgap.text.progress import say
from fitgap.tracking.live import SECONDS_UNWATCHED, LiveTracker


def run(params: Params, name: str, tracked: bool = True, own_process: bool = False) -> None:
    partition, study = Partition.load(), params.studies[name]
    dataset, sides = partition.dataset, partition.sides
    for caution in thumbnails.cautions(dataset, name, study.settings[0]):
        say(caution.text)
    if own_process:
        import_lightning_lightly()
    from fitgap.training.study import run_study
    from fitgap.training.trainer import open_trainer

    live = LiveTracker(params.run.experiment, study, dataset.digest, SECONDS_UNWATCHED)
    with (
        live if tracked else nullcontext() as tracker,
        open_trainer(params, name, dataset, sides, tracker) as trainer,
    ):
        run_study(trainer)
