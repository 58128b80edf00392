"""What the delivered model predicts: boundaries, confusion and calibration."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from fitgap.analysis.classes import class_errors
from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.uncertainty import wilson
from fitgap.reporting.figures import style
from fitgap.reporting.figures.style import CaptionedFigure
from fitgap.reporting.mistakes import commonest
from fitgap.results import Result
from fitgap.utils import formatting

CLASS_LOOKS = (("#8E4A78", "#F1DDEA", "o"), ("#9A6A00", "#FBEBC6", "^"))
MOST_BOUNDARIES = 4
MOST_POINTS = 400
MOST_CONFUSED_CLASSES = 15


def boundaries(view: StudyAnalysis) -> Iterator[CaptionedFigure]:
    """For one- and two-dimensional data: the best model with each swept value, if they are few."""
    assert view.chosen
    key = next((key for key in view.swept if key != "weight_decay"), None)
    rivals = [view.best_with(**{key: one}) for one in view.values(key)] if key else [view.weakest]
    settings = [one for one in dict.fromkeys([view.chosen, *rivals]) if one]
    trials = [view.first_trial(one) for one in settings]
    drawable = [trial for trial in trials if trial.predictions("grid")][:MOST_BOUNDARIES]
    for number, trial in enumerate(drawable, 1):
        caption = (
            f"With {view.label(trial.recipe)}, {formatting.percent(trial.measure('train_error'))} of "
            "the training points (the marks) lie on the wrong side. Shading is the answer."
        )
        yield CaptionedFigure(f"boundary-{number}", _boundary(view, trial), caption)


def _boundary(view: StudyAnalysis, trial: Result) -> Figure:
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


def confusion(view: StudyAnalysis) -> Iterator[CaptionedFigure]:
    counts, names = view.confusion, view.dataset.classes
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    caption = f"Counts of tested images, shaded by their share of the row. {commonest(view)}"
    shown = np.arange(len(names))
    if len(names) > MOST_CONFUSED_CLASSES:
        mixed = (shares + shares.T) * (1 - np.eye(len(names)))
        shown = np.sort(np.argsort(-mixed.max(1), kind="stable")[:MOST_CONFUSED_CLASSES])
        caption += f" Only the {len(shown)} most confused of the {len(names)} classes are shown."
    counts, shares = counts[np.ix_(shown, shown)], shares[np.ix_(shown, shown)]
    short = style.distinct([names[at] for at in shown], 22)
    room = max(0, max(map(len, short)) - 12) * 0.06
    figure, axes = style.chart(
        "Confusion matrix", (style.SIZE[0] + room, room + (4.4 if len(shown) > 5 else 3.4))
    )
    axes.imshow(np.sqrt(shares), cmap="Greys", vmin=0, vmax=1.15, aspect="auto")
    slanted = max(map(len, short)) * len(short) > 36
    axes.set_xticks(
        range(len(short)), short, rotation=45 * slanted, ha="right" if slanted else "center"
    )
    axes.set_yticks(range(len(short)), short)
    axes.set(xlabel="predicted", ylabel="true")
    if np.nanmax(errors := class_errors(view.confusion)):
        for at in np.flatnonzero(shown == np.nanargmax(errors)):
            axes.get_yticklabels()[at].set(weight="bold", color=style.ORANGE)
    size = 9 if len(short) <= 5 else 7.5 if len(short) <= 10 else 6
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.4 else style.INK
        count = str(counts[row, column])
        axes.text(
            column, row, count, ha="center", va="center", size=size, color=colour, in_layout=False
        )
    yield CaptionedFigure("confusion", figure, caption)


def calibration(view: StudyAnalysis) -> Iterator[CaptionedFigure]:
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
    excess = float(np.average(bins.confidence - bins.accuracy, weights=bins.weights))
    lean = "too sure: the curve lies below" if excess > 0 else "too unsure: the curve lies above"
    caption = (
        "Answers grouped by their stated probability, against how often they were right. The two "
        f"are {formatting.points(bins.expected_error)} apart on average."
        + f" The model is mostly {lean} the diagonal."
        * (abs(excess) > bins.expected_error / 2)
    )
    if view.calibrated:
        caption += (
            f" It was off by {formatting.points(before.expected_error)} before its scores were "
            f"divided by a temperature of {view.stored.temperature:.3g}, fitted on validation."
        )
    yield CaptionedFigure("calibration", figure, caption)
