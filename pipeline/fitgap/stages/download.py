"""The download stage: fetches or reads the source, and decodes it into data/decoded."""

from fitgap.config import paths
from fitgap.config.params import Params
from fitgap.data import sources
from fitgap.data.dataset import Dataset
from fitgap.errors import join_names
from fitgap.stages import record
from fitgap.utils.console import echo


def run(params: Params) -> None:
    dataset = sources.read(params.data, paths.in_project(paths.DECODED))
    record.check("download", {"source": dataset.fingerprint})
    save(dataset)


def save(dataset: Dataset) -> None:
    """Write the data set to data/decoded, and print how its source was read."""
    dataset.save(paths.in_project(paths.DECODED))
    kind = "images" if dataset.is_images else "points"
    echo(f"{dataset.title}: {len(dataset):,} {kind} of {join_names(dataset.classes)}")
    if dataset.ignored:
        echo(f"Files ignored as hidden, not images or in no class folder: {dataset.ignored:,}")
    if dataset.skipped:
        echo(f"Skipped as unreadable: {join_names(dataset.skipped)}")
    for note in dataset.notes:
        echo(note)
    for caution in dataset.cautions:
        echo(caution.text)
