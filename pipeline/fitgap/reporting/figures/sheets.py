"""A sheet of images, with a sample of each class."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fitgap.data.dataset import Dataset
from fitgap.data.splitting import Splits, subsample
from fitgap.reporting.figures import style
from fitgap.reporting.figures.style import CaptionedFigure

MOST_CLASSES, IMAGES_A_CLASS = 10, 8
ROW_HEIGHT = 0.46
LARGEST_SIDE = 96
FRAMING = {
    "stretch": "stretched to fill the frame",
    "pad": "scaled to fit the frame, on black",
    "crop": "scaled to cover the frame, and its middle is kept",
}


def _strip(dataset: Dataset, rows: Sequence[int] | np.ndarray, places: int) -> np.ndarray:
    """The images side by side in colour, with white between them."""
    step = -(-max(dataset.inputs.shape[1:3]) // LARGEST_SIDE)
    pixels = dataset.inputs[rows, ::step, ::step]
    height, width = pixels.shape[1:3]
    strip = np.full((height, places, width + max(1, width // 14), 3), 255, np.uint8)
    strip[:, : len(rows), :width] = pixels.swapaxes(0, 1)
    return strip.reshape(height, -1, 3)


def sheet(title: str, dataset: Dataset, groups: Sequence[Any], names: Sequence[str]) -> Figure:
    """A named row of images for each group of rows."""
    names, height = style.distinct(names, 20), 0.4 + ROW_HEIGHT * len(groups)
    left = min(0.6, 0.04 + max(map(len, names)) / 62)
    figure = Figure((style.SIZE[0], height))
    figure.suptitle(title, x=0.02, y=1 - 0.05 / height, ha="left", size=10.5, weight="bold")
    axes = figure.add_axes((left, 0.05 / height, 0.98 - left, 1 - 0.4 / height), anchor="NW")
    strips = [_strip(dataset, rows, max(map(len, groups))) for rows in groups]
    gap = ((0, max(1, len(strips[0]) // 14)), (0, 0), (0, 0))
    strips = [np.pad(strip, gap, constant_values=255) for strip in strips]
    axes.imshow(np.concatenate(strips))
    axes.set_axis_off()
    for place, name in enumerate(names):
        axes.text(-2, (place + 0.45) * len(strips[0]), name, ha="right", va="center", size=8.5)
    return figure


def samples(dataset: Dataset, splits: Splits) -> Iterator[CaptionedFigure]:
    names, labels = dataset.classes[:MOST_CLASSES], dataset.labels[splits.train]
    picks = [
        subsample(dataset, splits.train[labels == number], IMAGES_A_CLASS, 0)
        for number in range(len(names))
    ]
    height, width = dataset.inputs.shape[1:3]
    caption = (
        f"Random training images, at {width} × {height} pixels. One of another shape is "
        f"{FRAMING[dataset.preparation.resize]}."
    )
    if len(names) < len(dataset.classes):
        caption += f" These are the first {len(names)} of {len(dataset.classes)} classes."
    figure = sheet("The images as the model sees them", dataset, picks, names)
    yield CaptionedFigure("images", figure, caption)
