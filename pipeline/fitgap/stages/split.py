"""The split stage: assigns each image and its siblings to a split, and checks for leaks."""

from dataclasses import asdict

from fitgap.config import paths
from fitgap.config.params import Params
from fitgap.data import splitting
from fitgap.data.dataset import Dataset
from fitgap.data.partition import split_project
from fitgap.utils.console import echo
from fitgap.utils.files import write_json


def run(params: Params) -> None:
    partition = split_project(Dataset.load(paths.in_project(paths.DECODED)), params.split)
    dataset, splits = partition.dataset, partition.splits
    summary = splitting.summarise(dataset, splits)
    # Folds and label noise read these settings too, so training must depend on them.
    write_json(
        paths.in_project(paths.SPLIT) / "summary.json",
        {"settings": params.split.model_dump(), **asdict(summary)},
    )
    echo(", ".join(f"{len(rows):,} {split}" for split, rows in splits.by_name().items()))
    if dataset.siblings_matter:
        echo(f"Images with siblings, which show the same thing: {dataset.has_siblings.sum():,}.")
    has_folds = all(study.protocol.folds for study in params.studies.values())
    for line in (
        *partition.notes,
        *summary.warnings(has_folds),
        *partition.copies.warnings(splits),
    ):
        echo(line)
