"""Figures that drew file names into an image. The report shows such images with text instead."""

from collections.abc import Iterator, Sequence

from fitgap.data.dataset import Dataset
from fitgap.data.leaks import Copies
from fitgap.data.splitting import Sides
from fitgap.reporting.figures.sheets import sheet
from fitgap.reporting.figures.style import CaptionedFigure
from fitgap.reporting.leaks import MOST_PAIRS
from fitgap.reporting.study import StudyView

MOST_MISTAKES = 12


def _named(
    name: str, dataset: Dataset, groups: Sequence[Sequence[int]]
) -> Iterator[CaptionedFigure]:
    if groups and dataset.is_images:
        words = [", ".join(dataset.names[row] for row in rows) for rows in groups]
        figure = sheet(name.capitalize(), dataset, groups, words)
        yield CaptionedFigure(name, figure, f"From the top: {'; '.join(words)}.")


def mistakes(view: StudyView) -> Iterator[CaptionedFigure]:
    rows = view.test_predictions["row"][view.worst_mistakes(MOST_MISTAKES)]
    return _named("mistakes", view.dataset, [[row] for row in rows])


def copies_found(copies: Copies, sides: Sides) -> Iterator[CaptionedFigure]:
    pairs = [pair for own in copies.by_kind(sides).values() for pair in own[:MOST_PAIRS]]
    return _named("copies", copies.dataset, pairs[:MOST_PAIRS])
