"""Draws a picture with its heatmap."""

import textwrap

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image

from fitgap.data import frames, images
from fitgap.reporting.galleries import THUMBNAIL_SIZE, scale_picture
from fitgap.reporting.sentences import say

# For the label and against it. People who confuse red with green can tell these apart.
FOR_COLOUR, AGAINST_COLOUR = "#ff5a00", "#0a84ff"
MAX_OPACITY = 0.85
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
    opacity = MAX_OPACITY * abs(evidence) / (abs(evidence).max() or 1)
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
