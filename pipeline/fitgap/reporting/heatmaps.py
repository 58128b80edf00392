"""Draws a picture with its heatmap, and makes the report's galleries of them."""

import textwrap
from collections.abc import Callable

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image

from fitgap.analysis.examples import EXPLAINED_MISTAKES
from fitgap.analysis.study import StudyAnalysis
from fitgap.data import frames, images
from fitgap.reporting.galleries import THUMBNAIL_SIZE, Gallery, Photo, ThumbnailCache, scale_picture
from fitgap.reporting.sentences import say

# For the label and against it. People who confuse red with green can tell these apart.
FOR_COLOUR, AGAINST_COLOUR = "#ff5a00", "#0a84ff"
MAX_OPACITY = 0.8
# Above 1, so that weak evidence does not wash over the whole picture.
OPACITY_POWER = 1.5
# Under the colours, the picture's black and white become these greys.
DARKEST, LIGHTEST = 40, 215
GAP = 4

# Of the figure that `fitgap explain` saves, in pixels.
FIGURE_PICTURE_SIZE, MARGIN, LINE_HEIGHT, DPI = 448, 12, 24, 100
TITLE_CHARACTERS = 64


def draw_heatmap(
    pixels: np.ndarray, heatmap: np.ndarray, size: int = THUMBNAIL_SIZE
) -> Image.Image:
    """Returns the picture and, on its right, a grey copy that the heatmap colours.

    `pixels` are bytes (height, width, channels). `heatmap` covers them at any resolution, and its
    largest magnitude gets the full colour. `size` is the longer side of each half.
    """
    picture = scale_picture(images.to_pil(pixels), size).convert("RGB")
    grey = DARKEST + (LIGHTEST - DARKEST) / 255 * np.asarray(picture.convert("L"))[..., None]
    evidence = frames.spread(heatmap, grey.shape[:2])[..., None]
    opacity = MAX_OPACITY * (abs(evidence) / (abs(evidence).max() or 1)) ** OPACITY_POWER
    colours = 255 * np.where(evidence > 0, to_rgb(FOR_COLOUR), to_rgb(AGAINST_COLOUR))
    coloured = np.rint(opacity * colours + (1 - opacity) * grey).astype(np.uint8)

    pair = Image.new("RGB", (2 * picture.width + GAP, picture.height), "white")
    pair.paste(picture)
    pair.paste(Image.fromarray(coloured), (picture.width + GAP, 0))
    return pair


def explanation_figure(pixels: np.ndarray, heatmap: np.ndarray, title: str) -> Figure:
    """Returns `draw_heatmap` with a title and a key. Call it within `figure_style`."""
    pair = draw_heatmap(pixels, heatmap, FIGURE_PICTURE_SIZE)
    lines = textwrap.wrap(title, TITLE_CHARACTERS)
    width = 2 * (FIGURE_PICTURE_SIZE + MARGIN) + GAP
    height = pair.height + 3 * MARGIN + LINE_HEIGHT * (1 + len(lines))
    figure = Figure((width / DPI, height / DPI), DPI)
    figure.figimage(np.asarray(pair), (width - pair.width) // 2, MARGIN + LINE_HEIGHT)
    figure.text(
        0.5, 1 - MARGIN / height, "\n".join(lines), ha="center", va="top", size=14, weight="bold"
    )
    figure.text(0.5, MARGIN / height, say("heatmaps.key"), ha="center")
    return figure


def heatmap_galleries(
    analysis: StudyAnalysis, thumbnails: ThumbnailCache, caption_mistake: Callable[[int], str]
) -> list[Gallery]:
    """Returns the stored heatmaps of the worst mistakes, and of each class's typical right answer.

    `caption_mistake` is given a position in the study's `test_predictions`.
    """
    if not analysis.heatmaps:
        return []
    test, dataset = analysis.test_predictions, analysis.dataset

    def add(index: int, caption: str) -> Photo:
        row = int(test["row"][index])
        pixels, resize = thumbnails.read_pixels(row), dataset.preprocessing.resize
        heatmap = frames.to_original(
            analysis.heatmaps[row], pixels.shape, dataset.inputs.shape[1:], resize
        )
        file_name = f"{row}-heatmap-{analysis.name}.jpeg"
        return thumbnails.add_drawn(draw_heatmap(pixels, heatmap), file_name, row, caption)

    has_heatmap = np.isin(test["row"], list(analysis.heatmaps))
    worst = analysis.mistake_order[has_heatmap[analysis.mistake_order]][:EXPLAINED_MISTAKES]
    mistakes = [add(index, caption_mistake(index)) for index in worst]
    right = np.flatnonzero(has_heatmap & (test["predicted"] == test["label"]))
    labels, first = np.unique(test["label"][right], return_index=True)
    typical = [
        add(index, dataset.classes[label])
        for index, label in zip(right[first], labels, strict=True)
    ]

    mistakes_note = say("heatmaps.mistakes_note", nested=analysis.nested)
    typical_note = say(
        "heatmaps.typical_note",
        shown=len(typical),
        classes=len(dataset.classes),
        follows_mistakes=bool(mistakes),
    )
    galleries = [
        Gallery("What it looked at in its worst mistakes", mistakes, mistakes_note, wide=True),
        Gallery("What it looks at when it is right", typical, typical_note, wide=True),
    ]
    return [gallery for gallery in galleries if gallery.photos]
