"""The train stage: trains one study, and streams its curves to MLflow."""

from contextlib import nullcontext

from fitgap.config.params import Params
from fitgap.data.dataset import thumbnail_cautions
from fitgap.data.partition import Partition
from fitgap.tracking.live import LiveTracker
from fitgap.training.runner import open_runner
from fitgap.training.study import run_study
from fitgap.utils.console import echo


def run(params: Params, name: str, tracked: bool = True) -> None:
    partition, study = Partition.load(), params.studies[name]
    dataset = partition.dataset
    for caution in thumbnail_cautions(dataset, name, *study.settings):
        echo(caution.text)
    live = LiveTracker(params.run.experiment, study, dataset.digest) if tracked else nullcontext()
    with live as tracker, open_runner(params, name, partition, tracker) as runner:
        run_study(runner)
