"""What the models learned: weights as pictures, their size, and the margins."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps

from fitgap.analysis.choice import Setting
from fitgap.analysis.study import StudyAnalysis
from fitgap.reporting.figures import splits, style
from fitgap.reporting.figures.decay import decay_lines, line_name
from fitgap.reporting.figures.style import CaptionedFigure
from fitgap.results import Result
from fitgap.utils import formatting

MOST_CLASS_PICTURES = 10
MOST_DECAY_ROWS = 8
MOST_FILTERS = 32
LARGEST_PICTURE = 64
# Lines that are neither train nor test keep clear of those colours.
OTHER_LINES = (("#222222", "o"), ("#CC79A7", "s"), ("#E69F00", "^"), ("#888888", "D"))
COLOUR_KEY = {
    1: "Red pixels raise the score and blue ones lower it.",
    3: "Grey is zero, and a colour raises the score where the image has it.",
}


def _first_layer(result: Result) -> np.ndarray:
    weights = result.weights()
    layers = [name for name in weights if name.startswith("network.") and weights[name].ndim > 1]
    return weights[min(layers, key=lambda name: [part.zfill(6) for part in name.split(".")])]


def _picture(weights: np.ndarray) -> np.ndarray:
    """Weights (channels, height, width) as RGB, scaled by their own size."""
    stride = math.ceil(max(weights.shape[1:]) / LARGEST_PICTURE)
    scale = np.quantile(abs(weights), 0.995) or abs(weights).max() or 1
    shades = (weights[:, ::stride, ::stride] / scale / 2 + 0.5).clip(0, 1)
    return (
        colormaps["RdBu_r"](shades[0])[..., :3] if len(shades) == 1 else shades.transpose(1, 2, 0)
    )


def _mosaic(rows: list[list[np.ndarray]]) -> np.ndarray:
    """Pictures side by side, with white between them."""
    height, width = rows[0][0].shape[:2]
    gap = max(1, height // 14)
    sheet = np.ones((len(rows) * (height + gap), len(rows[0]) * (width + gap), 3))
    for down, row in enumerate(rows):
        for across, picture in enumerate(row):
            top, left = down * (height + gap), across * (width + gap)
            sheet[top : top + height, left : left + width] = picture
    return sheet


def class_pictures(view: StudyAnalysis) -> Iterator[CaptionedFigure]:
    assert view.chosen
    recipe, classes = view.chosen.recipe, view.dataset.classes
    if not (recipe.model == "linear" and recipe.features == "pixels" and view.dataset.is_images):
        return
    line = [one for one in view.decay_line(view.chosen) if one.id not in view.barred]
    spaced = {line[round(at)] for at in np.linspace(0, len(line) - 1, MOST_DECAY_ROWS)}
    line = [one for one in line if one in spaced or one is view.chosen]
    height, width, channels = recipe.input_shape(view.dataset.inputs.shape[1:])
    layers = [_first_layer(view.first_trial(one))[:MOST_CLASS_PICTURES] for one in line]
    rows = [[_picture(row.reshape(channels, height, width)) for row in layer] for layer in layers]
    names = classes[1:] if len(rows[0]) == 1 else classes[:MOST_CLASS_PICTURES]
    names = style.distinct(names, 11)
    decays = [
        formatting.value(one.recipe.weight_decay) + "\nchosen" * (one is view.chosen)
        for one in line
    ]
    across, down = names, decays
    if len(names) < 4:
        rows, across, down = [list(row) for row in zip(*rows, strict=True)], decays, names
    cell = min(1.2, (style.WIDE - 1) / len(across))
    size = (max(style.SIZE[0], 1 + cell * len(across)), 0.9 + cell * len(down))
    figure, axes = style.chart("Each class's weights, by weight decay", size)
    axes.imshow(_mosaic(rows), extent=(-0.5, len(across) - 0.5, len(down) - 0.5, -0.5))
    long = max(map(len, across)) > 12
    axes.set_xticks(range(len(across)), across, size=8, rotation=30 * long)
    axes.set_yticks(range(len(down)), down)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    caption = (
        f"What the model looks for in each class, at {formatting.count(len(line), 'decay')}; "
        f"{formatting.value(recipe.weight_decay)} is chosen. {COLOUR_KEY[channels]} Speckle is "
        "memorised noise. Each picture has its own scale."
    )
    if len(classes) > MOST_CLASS_PICTURES:
        caption += f" These are the first {MOST_CLASS_PICTURES} of {len(classes)} classes."
    yield CaptionedFigure("weights", figure, caption)


def filters(view: StudyAnalysis) -> Iterator[CaptionedFigure]:
    assert view.delivered
    recipe = view.delivered.recipe
    learns_from_pixels = recipe.features == "pixels" and view.dataset.is_images
    if recipe.model == "linear" or recipe.fine_tunes or not learns_from_pixels:
        return
    height, width, channels = recipe.input_shape(view.dataset.inputs.shape[1:])
    layer = _first_layer(view.delivered)
    if layer.shape[1:] == (channels * height * width,):
        layer = layer.reshape(-1, channels, height, width)
    if layer.ndim != 4 or layer.shape[1] != channels:
        return
    strongest = np.argsort(-np.square(layer).sum((1, 2, 3)), kind="stable")[:MOST_FILTERS]
    pictures = [_picture(layer[at]) for at in strongest]
    columns = min(8, math.ceil(math.sqrt(2 * len(pictures))))
    rows = [pictures[at : at + columns] for at in range(0, len(pictures), columns)]
    figure, axes = style.chart("First-layer filters")
    axes.imshow(_mosaic(rows))
    axes.set_axis_off()
    caption = (
        f"The patterns that the first layer looks for: {len(pictures)} of its {len(layer)}, the "
        "strongest first, each on its own scale."
    )
    yield CaptionedFigure("filters", figure, f"{caption} {COLOUR_KEY[channels]}")


def _logs(line: list[Setting]) -> np.ndarray:
    return np.log10([one.recipe.weight_decay or 1e-99 for one in line])


def sizes(view: StudyAnalysis) -> Iterator[CaptionedFigure]:
    lines = decay_lines(view)
    charts = {"weight_norm": "Weight norm"} if lines else {}
    if any(line[-1].recipe.l1 for line in lines):
        charts["sparsity"] = "Weights that are exactly zero"
    for measure, title in charts.items():
        figure, axes = style.chart(title)
        places = style.decay_axis(axes, [one.recipe.weight_decay for one in lines[0]])
        for line, (colour, marker) in zip(lines, OTHER_LINES, strict=False):
            name = style.shortened(line_name(view, line), 26)
            # A search gives each line decays of its own.
            own = np.interp(_logs(line), _logs(lines[0]), places, np.nan, np.nan)
            axes.plot(own, splits.means(line, measure), color=colour, marker=marker, label=name)
        splits.mark(axes, view, places, lines[0])
        if measure == "sparsity":
            style.error_axis(axes, "share of the weights", 1.3)
            axes.set_yticks(np.linspace(0, 1, 6))
        else:
            axes.set_ylabel("Euclidean norm")
            axes.grid(axis="y")
            if axes.dataLim.ymin > 0:
                axes.set(yscale="log", ylabel="Euclidean norm (log scale)")
                style.plain_log_axis(axes.yaxis)
        if len(lines) > 1:
            style.legend(figure, axes, columns=2)
        sound = [one for one in lines[0] if not one.diverged]
        shown = formatting.percent if measure == "sparsity" else formatting.number
        first, last = (shown(one.mean(measure)) for one in (sound[0], sound[-1]))
        meaning = "The weight norm is the length of all the weights as one vector, without biases."
        if lines[0][0].recipe.fine_tunes:
            meaning = "Here the weight norm is how far fine-tuning has moved from where it began."
        if measure == "sparsity":
            meaning = "L1 sets a share of the weights to zero."
        caption = (
            f"{meaning} From the weakest decay to the strongest it goes from {first} to {last}."
        )
        yield CaptionedFigure(measure.replace("_", "-"), figure, caption)


def margins(view: StudyAnalysis) -> Iterator[CaptionedFigure]:
    lines = decay_lines(view)
    if not lines or lines[0][0].recipe.model != "linear":
        return
    two_classes = len(view.dataset.classes) == 2
    quantiles, reaches = np.full((len(lines[0]), 3), np.nan), np.full(len(lines[0]), np.nan)
    for at, setting in enumerate(lines[0]):
        trial = view.first_trial(setting)
        weights = _first_layer(trial)
        norm = np.linalg.norm(weights[1] - weights[0] if len(weights) == 2 else weights)
        if not trial.diverged and norm:
            distances = trial.predictions("train")["margin"] / norm
            quantiles[at], reaches[at] = np.quantile(distances, [0.1, 0.5, 0.9]), 1 / norm
    figure, axes = style.chart("Margins of the training images")
    places = style.decay_axis(axes, [one.recipe.weight_decay for one in lines[0]])
    axes.plot(places, quantiles[:, 1], label="median image", **style.LINES["train"])
    axes.fill_between(places, quantiles[:, 0], quantiles[:, 2], color=style.BLUE, alpha=0.15, lw=0)
    axes.axhline(0, color=style.GREY, linewidth=0.8)
    if two_classes:
        axes.plot(places, reaches, color=style.INK, marker="x", label="the margin, 1 / norm")
    axes.set_ylabel("distance from the boundary" if two_classes else "lead in score / weight norm")
    splits.mark(axes, view, places, lines[0])
    style.legend(figure, axes)
    middle = quantiles[[one is view.chosen for one in lines[0]].index(True), 1]
    caption = (
        "An image's margin is how far it lies on the right side of the boundary; a mistake's is "
        f"below zero. With the chosen decay the median is {formatting.number(middle)}. The band holds "
        "the middle 80% of the images."
    )
    yield CaptionedFigure("margins", figure, caption)
