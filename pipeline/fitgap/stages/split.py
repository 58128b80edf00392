"""Assigns each image to train, validation or test, with its siblings, and checks for leaks."""

from fitgap.data import splitting
from fitgap.data.dataset import Dataset
from fitgap.data.partition import Partition
from fitgap.project import paths
from fitgap.project.files import write_json
from fitgap.settings.params import Params
from fitgap.text.progress import say


def run(params: Params) -> None:
    partition = Partition.of(Dataset.load(paths.here(paths.DECODED)), params.split)
    dataset, sides = partition.dataset, partition.sides
    summary = splitting.summarise(dataset, sides)
    partition.save()
    # Folds and label noise read these settings too, so training must depend on them.
    write_json(
        paths.here(paths.SPLIT) / "summary.json", {"settings": params.split.model_dump(), **summary}
    )
    say(", ".join(f"{len(rows):,} {side}" for side, rows in sides.by_name().items()))
    if dataset.siblings_matter:
        say(f"Images with siblings, which show the same thing: {dataset.has_siblings.sum():,}.")
    has_folds = all(study.protocol.folds for study in params.studies.values())
    for warning in splitting.warnings(summary, has_folds) + partition.copies.warnings(sides):
        say(warning)
