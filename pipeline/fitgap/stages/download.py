"""Fetches or reads the source, and decodes it once."""

from fitgap.data import sources
from fitgap.data.dataset import Dataset
from fitgap.errors import listing
from fitgap.project import paths
from fitgap.settings.params import Params
from fitgap.stages import record
from fitgap.text.progress import say


def run(params: Params) -> None:
    dataset = sources.read(params.data, paths.here(paths.DECODED))
    record.check("download", {"source": dataset.fingerprint})
    keep(dataset)


def keep(dataset: Dataset) -> None:
    dataset.save(paths.here(paths.DECODED))
    kind = "images" if dataset.is_images else "points"
    say(f"{dataset.title}: {len(dataset):,} {kind} of {listing(dataset.classes)}")
    if dataset.ignored:
        say(f"Files ignored as hidden, not images or in no class folder: {dataset.ignored:,}")
    if dataset.skipped:
        say(f"Skipped as unreadable: {listing(dataset.skipped)}")
    for sentence in (*dataset.notes, *(caution.text for caution in dataset.cautions)):
        say(sentence)
