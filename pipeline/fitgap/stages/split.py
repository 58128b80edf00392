"""Assigns each image to train, validation or test, and checks for leaks."""

from fitgap import project
from fitgap.data import splitting
from fitgap.data.dataset import Dataset
from fitgap.data.leaks import Copies
from fitgap.files import write_json
from fitgap.params import Params
from fitgap.progress import say


def run(params: Params) -> None:
    dataset = Dataset.load(project.DECODED)
    sides = splitting.plain_split(dataset, params.split)
    summary = splitting.summarise(dataset, sides)
    sides.save(project.SPLIT)
    copies = Copies.found_in(dataset)
    copies.save(project.SPLIT)
    # Folds and label noise read these settings too, so training must depend on them.
    write_json(project.SPLIT / "summary.json", {"settings": params.split.model_dump(), **summary})
    say(", ".join(f"{len(rows):,} {side}" for side, rows in sides.by_name().items()))
    for warning in splitting.warnings(summary) + copies.warnings(sides):
        say(warning)
