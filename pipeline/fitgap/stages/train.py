"""Trains one study, streaming its curves to MLflow."""

from contextlib import nullcontext

from fitgap.config.params import Params
from fitgap.data import thumbnails
from fitgap.data.partition import Partition
from fitgap.tracking.live import SECONDS_UNWATCHED, LiveTracker
from fitgap.utils.console import echo


def run(params: Params, name: str, tracked: bool = True) -> None:
    partition, study = Partition.load(), params.studies[name]
    dataset, splits = partition.dataset, partition.splits
    for caution in thumbnails.cautions(dataset, name, study.settings[0]):
        echo(caution.text)
    from fitgap.training.study import run_study
    from fitgap.training.trainer import open_trainer

    live = LiveTracker(params.run.experiment, study, dataset.digest, SECONDS_UNWATCHED)
    with (
        live if tracked else nullcontext() as tracker,
        open_trainer(params, name, dataset, splits, tracker) as trainer,
    ):
        run_study(trainer)
