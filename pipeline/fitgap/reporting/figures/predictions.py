"""What the delivered model predicts: boundaries, confusion, calibration and its worst mistakes."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from fitgap.analysis.uncertainty import wilson
from fitgap.reporting.figures import style
from fitgap.reporting.figures.style import CaptionedFigure
from fitgap.reporting.study import StudyView
from fitgap.results import Result
from fitgap.text import wording

CLASS_LOOKS = (("#8E4A78", "#F1DDEA", "o"), ("#9A6A00", "#FBEBC6", "^"))
MOST_BOUNDARIES = 4
MOST_POINTS = 400
MOST_CONFUSED_CLASSES = 15
MOST_MISTAKES = 12


def boundaries(view: StudyView) -> Iterator[CaptionedFigure]:
    """For one- and two-dimensional data: the best model with each swept value, if they are few."""
    assert view.chosen
    key = next((key for key in view.swept if key != "weight_decay"), None)
    rivals = [view.best_with(**{key: one}) for one in view.values(key)] if key else [view.weakest]
    settings = [one for one in dict.fromkeys([view.chosen, *rivals]) if one]
    trials = [view.first_trial(one) for one in settings]
    drawable = [trial for trial in trials if trial.predictions("grid")][:MOST_BOUNDARIES]
    for number, trial in enumerate(drawable, 1):
        caption = (
            f"With {view.label(trial.recipe)}. Shading is the answer; marks are training points."
        )
        yield CaptionedFigure(f"boundary-{number}", _boundary(view, trial), caption)


def _boundary(view: StudyView, trial: Result) -> Figure:
    grid, train = trial.predictions("grid"), trial.predictions("train")
    points, shown = grid["point"], train["label"][:MOST_POINTS]
    data = view.dataset.inputs[train["row"][:MOST_POINTS], : points.shape[1]]
    # The grid's label is the first class, so its margin is that class's lead.
    lead = -grid["margin"]
    figure, axes = style.chart(f"Boundary: {view.label(trial.recipe)}")
    if points.shape[1] == 2:
        x, y, z = (part.reshape(math.isqrt(len(lead)), -1) for part in (*points.T, lead))
        shades = ListedColormap([shade for _, shade, _ in CLASS_LOOKS])
        axes.contourf(x, y, z, [-abs(z).max() - 1, 0, abs(z).max() + 1], cmap=shades)
        if z.min() < 0 < z.max():
            axes.contour(x, y, z, [0], colors=style.INK, linewidths=1)
        axes.set(ylabel="second coordinate", aspect="equal")
        heights = data[:, 1]
    else:
        for side, (_, shade, _) in zip((lead <= 0, lead > 0), CLASS_LOOKS, strict=True):
            whole = axes.get_xaxis_transform()
            axes.fill_between(points[:, 0], 0, 1, where=side, color=shade, transform=whole, lw=0)
        axes.plot(points[:, 0], lead, color=style.INK)
        axes.axhline(0, color=style.GREY, linewidth=0.8)
        axes.set(ylabel="the second class's lead in score", xmargin=0)
        heights = (2 * shown - 1) * 0.1 * abs(lead).max()
    for number, (colour, _, marker) in enumerate(CLASS_LOOKS):
        own, name = shown == number, view.dataset.classes[number]
        axes.plot(data[own, 0], heights[own], marker, color=colour, markersize=2.2, label=name)
    axes.set_xlabel("first coordinate")
    style.legend(figure, axes)
    return figure


def confusion(view: StudyView) -> Iterator[CaptionedFigure]:
    counts, names = view.confusion, view.dataset.classes
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    caption = "Counts of test images, shaded by their share of the row."
    shown = np.arange(len(names))
    if len(names) > MOST_CONFUSED_CLASSES:
        mixed = (shares + shares.T) * (1 - np.eye(len(names)))
        shown = np.sort(np.argsort(-mixed.max(1), kind="stable")[:MOST_CONFUSED_CLASSES])
        caption += f" Only the {len(shown)} most confused of the {len(names)} classes are shown."
    counts, shares = counts[np.ix_(shown, shown)], shares[np.ix_(shown, shown)]
    short = [style.shortened(names[at], 14) for at in shown]
    figure, axes = style.chart("Confusion matrix", (style.SIZE[0], 4.4 if len(shown) > 5 else 3.4))
    axes.imshow(np.sqrt(shares), cmap="Greys", vmin=0, vmax=1.15, aspect="auto")
    slanted = max(map(len, short)) * len(short) > 36
    axes.set_xticks(
        range(len(short)), short, rotation=45 * slanted, ha="right" if slanted else "center"
    )
    axes.set_yticks(range(len(short)), short)
    axes.set(xlabel="predicted", ylabel="true")
    size = 9 if len(short) <= 5 else 7.5 if len(short) <= 10 else 6
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.4 else style.INK
        count = str(counts[row, column])
        axes.text(
            column, row, count, ha="center", va="center", size=size, color=colour, in_layout=False
        )
    yield CaptionedFigure("confusion", figure, caption)


def calibration(view: StudyView) -> Iterator[CaptionedFigure]:
    if not view.gives_probabilities:
        return
    bins = view.calibration()
    figure, axes = style.chart("Calibration")
    axes.plot([0, 1], [0, 1], color=style.GREY, linewidth=0.8, label="perfect")
    if view.calibrated:
        before = view.calibration("uncalibrated")
        axes.plot(before.confidence, before.accuracy, ":o", color=style.SKY, label="before")
    name = "calibrated" if view.calibrated else "test"
    axes.plot(bins.confidence, bins.accuracy, label=name, **style.LINES["test"])
    if view.dataset.groups is None:
        low, high = zip(*map(wilson, bins.accuracy, bins.counts), strict=True)
        axes.vlines(bins.confidence, low, high, color=style.ORANGE, linewidth=1)
    style.error_axis(axes, "share that were right", 1.02)
    axes.xaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    axes.set(xlabel="probability given to the answer", xlim=(0, 1.02))
    style.legend(figure, axes)
    caption = (
        "Below the diagonal a model is too sure, and above it too unsure. This one's stated "
        f"probability is off by {wording.points(bins.expected_error)} on average."
    )
    if view.calibrated:
        caption += (
            f" It was off by {wording.points(before.expected_error)} before its scores were "
            f"divided by a temperature of {view.stored.temperature:.3g}, fitted on validation."
        )
    yield CaptionedFigure("calibration", figure, caption)


def mistakes(view: StudyView) -> Iterator[CaptionedFigure]:
    test, dataset = view.test_predictions, view.dataset
    worst = view.worst_mistakes(MOST_MISTAKES)
    if not dataset.is_images or not len(worst):
        return
    columns, rows = 4, math.ceil(len(worst) / 4)
    height = 0.35 + 1.35 * rows
    figure = Figure((style.SIZE[0], height))
    figure.suptitle(
        "The most confident mistakes",
        x=0.02,
        y=1 - 0.05 / height,
        ha="left",
        size=10.5,
        weight="bold",
    )
    for place, at in enumerate(worst):
        row, (down, across) = test["row"][at], divmod(place, columns)
        box = (across / columns, 1 - (1.1 + 1.35 * down) / height, 1 / columns, 0.75 / height)
        axes = figure.add_axes(box)
        pixels = dataset.inputs[row]
        axes.imshow(
            pixels[..., 0] if pixels.shape[2] == 1 else pixels, cmap="gray", vmin=0, vmax=255
        )
        axes.set_axis_off()
        said, true = (dataset.classes[test[key][at]] for key in ("predicted", "label"))
        sure = f" {test['confidence'][at]:.0%}" if view.gives_probabilities else ""
        words = f"is {style.shortened(true, 17)}\nsaid {style.shortened(said, 10)}{sure}"
        axes.text(0.5, -0.05, words, transform=axes.transAxes, ha="center", va="top", size=7.5)
        name = style.shortened(dataset.names[row].rpartition("/")[2], 22)
        axes.text(
            0.5,
            -0.42,
            name,
            transform=axes.transAxes,
            ha="center",
            va="top",
            size=7,
            color=style.GREY,
        )
    caption = "Test images as the model sees them. Some may have the wrong label."
    yield CaptionedFigure("mistakes", figure, f"{caption} mistakes.csv has the full file names.")
