"""Sheets of images: a sample of each class, and the copies that were found."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from fitgap.data.dataset import Dataset
from fitgap.data.leaks import Copies
from fitgap.data.splitting import Sides, first_images
from fitgap.reporting.figures import style
from fitgap.reporting.figures.style import CaptionedFigure

MOST_CLASSES, IMAGES_A_CLASS = 10, 8
MOST_PAIRS = 6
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


def _sheet(title: str, strips: list[np.ndarray], row_height: float, left: float) -> Figure:
    """A row for each strip, starting at the share `left` of the width."""
    height = 0.4 + row_height * len(strips)
    figure = Figure((style.SIZE[0], height))
    figure.suptitle(title, x=0.02, y=1 - 0.05 / height, ha="left", size=10.5, weight="bold")
    for place, strip in enumerate(strips, 1):
        bottom = 1 - (0.33 + row_height * place) / height
        axes = figure.add_axes((left, bottom, 0.98 - left, 0.93 * row_height / height), anchor="W")
        axes.imshow(strip)
        axes.set_axis_off()
    return figure


def samples(dataset: Dataset, sides: Sides) -> Iterator[CaptionedFigure]:
    names, labels = dataset.classes[:MOST_CLASSES], dataset.labels[sides.train]
    picks = (
        first_images(dataset, sides.train[labels == number], IMAGES_A_CLASS, 0)
        for number in range(len(names))
    )
    strips = [_strip(dataset, rows, IMAGES_A_CLASS) for rows in picks]
    figure = _sheet("The images as the model sees them", strips, 0.46, 0.22)
    for axes, name in zip(figure.axes, names, strict=True):
        words = style.shortened(name, 14)
        axes.text(-0.02, 0.5, words, transform=axes.transAxes, ha="right", va="center", size=8.5)
    caption = (
        f"Random training images. One of another shape is {FRAMING[dataset.preparation.resize]}."
    )
    if len(names) < len(dataset.classes):
        caption += f" These are the first {len(names)} of {len(dataset.classes)} classes."
    yield CaptionedFigure("images", figure, caption)


def copies_found(copies: Copies, sides: Sides) -> Iterator[CaptionedFigure]:
    dataset = copies.dataset
    by_kind = [
        [(kind, pair) for pair in own[:MOST_PAIRS]]
        for (kind, _), own in copies.by_kind(sides).items()
    ]
    # Some of each kind.
    in_turn = itertools.chain(*itertools.zip_longest(*by_kind))
    shown = [one for one in in_turn if one][:MOST_PAIRS]
    if not shown:
        return
    figure = _sheet("Copies", [_strip(dataset, pair, 2) for _, pair in shown], 0.76, 0.02)
    for axes, (kind, pair) in zip(figure.axes, shown, strict=True):
        lines = [
            f"{style.shortened(dataset.names[row], 30)} "
            f"({style.shortened(dataset.classes[dataset.labels[row]], 12)})"
            for row in pair
        ]
        words = "\n".join(["two labels" if kind == "conflict" else kind, *lines])
        axes.text(1.03, 0.5, words, transform=axes.transAxes, va="center", size=8)
    yield CaptionedFigure(
        "copies", figure, "Each pair from left to right. leaks.csv lists them all."
    )
