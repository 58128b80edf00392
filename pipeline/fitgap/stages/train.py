"""The train stage: trains one study, and streams its curves to MLflow."""

from contextlib import nullcontext
from dataclasses import replace

from fitgap.analysis.claimed import with_claim
from fitgap.analysis.performance import measure_classes, measure_threshold
from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.threshold import fit_threshold
from fitgap.config.params import DataConfig, Params
from fitgap.data.dataset import Dataset, thumbnail_cautions
from fitgap.data.partition import Partition
from fitgap.results import StudyResults, Threshold
from fitgap.serving.profile import add_profile
from fitgap.serving.reference import summarise_images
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
        stored = run_study(runner)
        summary = summarise_images(stored, dataset, runner.inputs.pooled_features)
    stored = add_profile(stored, partition)
    threshold = _set_threshold(stored, dataset, params.data)
    stored = replace(stored, image_summary=summary, threshold=threshold)
    _add_claim(stored, partition, params.data).save(runner.folder)


def _add_claim(study: StudyResults, partition: Partition, data: DataConfig) -> StudyResults:
    """Stores the test results with the model. This comes last, so no choice can rest on them."""
    analysis = StudyAnalysis(
        study, partition.dataset, partition.splits, partition.copies, data.positive
    )
    if analysis.claim is None:
        return study
    return with_claim(study, analysis.claim, measure_classes(analysis), measure_threshold(analysis))


def _set_threshold(study: StudyResults, dataset: Dataset, data: DataConfig) -> Threshold | None:
    if data.recall is None or study.delivered is None:
        return None
    if len(dataset.classes) != 2:
        echo(f"{study.name} has no threshold, since data.recall is for two classes.")
        return None
    positive = dataset.positive_class(data.positive)
    threshold = fit_threshold(study, positive, data.recall)
    if threshold is None:
        echo(
            f"{study.name} has no threshold for data.recall, since no validation image is of "
            f"{dataset.classes[positive]}. Add folds: 5 to the study."
        )
    return threshold
