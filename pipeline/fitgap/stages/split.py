"""Assigns each image to train, validation or test, and checks for leaks."""

from fitgap.data import splitting
from fitgap.data.dataset import Dataset
from fitgap.data.leaks import Copies
from fitgap.project import paths
from fitgap.project.files import write_json
from fitgap.settings.params import Params
from fitgap.text.progress import say


def run(params: Params) -> None:
    dataset = Dataset.load(paths.here(paths.DECODED))
    sides = splitting.plain_split(dataset, params.split)
    summary = splitting.summarise(dataset, sides)
    sides.save(paths.here(paths.SPLIT))
    copies = Copies.found_in(dataset)
    copies.save(paths.here(paths.SPLIT))
    # Folds and label noise read these settings too, so training must depend on them.
    write_json(
        paths.here(paths.SPLIT) / "summary.json", {"settings": params.split.model_dump(), **summary}
    )
    say(", ".join(f"{len(rows):,} {side}" for side, rows in sides.by_name().items()))
    for warning in splitting.warnings(summary) + copies.warnings(sides):
        say(warning)
