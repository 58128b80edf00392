"""How often the search for slices names a random column, and how often it finds a planted one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.linear_model import RidgeClassifier

from fitgap.analysis.slices import find_slices, find_worsened_slices
from fitgap.analysis.uncertainty import Mistakes
from fitgap.config import paths
from fitgap.config.params import DataConfig
from fitgap.data import sources
from fitgap.data.dataset import TEST
from fitgap.utils.formatting import percent

NUM_RUNS, NUM_IMAGES = 400, 500
# Each random column's number of values.
COLUMNS = {"shift": 2, "camera": 5, "site": 10}
# The slice whose images are dimmed, and the shares of their brightness that they keep.
PLANTED = ("camera", "0")
BRIGHTNESSES = (0.5, 0.25)


class Experiment:
    """Two linear models on Fashion-MNIST, and random batches of their test images."""

    def __init__(self) -> None:
        dataset = sources.read(DataConfig(source="fashion-mnist-sample"))
        pixels = dataset.inputs.reshape(len(dataset), -1) / 255
        is_test = dataset.source_splits == TEST
        # They learn from two halves of the images, so they are about equally good.
        model, rival = (
            RidgeClassifier(alpha=30).fit(pixels[rows], dataset.labels[rows])
            for rows in np.array_split(np.flatnonzero(~is_test), 2)
        )
        self.labels = dataset.labels[is_test]
        self.predicted = {
            brightness: model.predict(brightness * pixels[is_test])
            for brightness in (1, *BRIGHTNESSES)
        }
        self.rival_predicted = rival.predict(pixels[is_test])
        self.random = np.random.default_rng(0)

    def name_slices(
        self,
        brightness: float,
        copies: int = 1,
        runs: int = 0,
        by_class: bool = False,
        in_gate: bool = False,
    ) -> list[tuple[str, str]]:
        """Returns the slices that are named in a new batch."""
        # The worst case: a group repeats one image, so it is right or wrong as a whole.
        groups = np.arange(NUM_IMAGES) // copies
        rows = self.random.choice(len(self.labels), groups[-1] + 1, replace=False)[groups]
        labels = self.labels[rows]
        columns = {
            name: self.random.integers(values, size=NUM_IMAGES)[groups].astype(str)
            for name, values in COLUMNS.items()
        }
        if by_class:
            follows = self.random.random(NUM_IMAGES) < 0.7
            columns["site"] = np.where(follows, labels.astype(str), columns["site"])

        is_planted = columns[PLANTED[0]] == PLANTED[1]
        predicted = np.where(is_planted, self.predicted[brightness][rows], self.predicted[1][rows])
        if runs:
            groups %= runs
        mistakes = Mistakes.of(labels, predicted, groups=groups if copies > 1 or runs else None)
        if in_gate:
            rival = Mistakes.of(labels, self.rival_predicted[rows], groups=mistakes.groups)
            worsened = find_worsened_slices(mistakes, rival, columns)
            return [(found.column, found.value) for found in worsened]
        tested = find_slices(mistakes, labels, columns)
        return [(found.column, found.value) for found in tested if found.worse]


def slices(root: Path) -> None:
    with paths.use_project(root):
        experiment = Experiment()
    for brightness, predicted in experiment.predicted.items():
        error = percent(np.mean(predicted != experiment.labels))
        print(f"- At a brightness of {brightness}, the error is {error}.")

    searches: dict[str, Callable[[float], list[tuple[str, str]]]] = {
        "Independent images": experiment.name_slices,
        "A column follows the class": partial(experiment.name_slices, by_class=True),
        "250 groups of 2 copies": partial(experiment.name_slices, copies=2),
        "20 groups of 25 copies": partial(experiment.name_slices, copies=25),
        "5 groups that each hold every value": partial(experiment.name_slices, runs=5),
        "The gate": partial(experiment.name_slices, in_gate=True),
    }
    for title, search in searches.items():
        named = sum(bool(search(1)) for _ in range(NUM_RUNS))
        found = [
            f"{sum(PLANTED in search(brightness) for _ in range(NUM_RUNS))} at {brightness}"
            for brightness in BRIGHTNESSES
        ]
        print(
            f"- {title}: a random column is named in {named} of {NUM_RUNS} runs. The dimmed slice "
            f"is found in {' and '.join(found)}.",
            flush=True,
        )
