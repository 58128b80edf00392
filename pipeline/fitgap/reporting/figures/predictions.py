"""What a model predicts: decision boundaries, the confusion matrix and calibration."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from fitgap.analysis.study import StudyAnalysis, class_errors
from fitgap.reporting.figures import style
from fitgap.reporting.figures.style import BLACK, GREY, ORANGE, CaptionedFigure
from fitgap.reporting.sentences import say
from fitgap.results import Result

MAX_BOUNDARIES = 4
MAX_TRAINING_POINTS = 400
MAX_CONFUSION_CLASSES = 15
# A share of fewer images is mostly luck.
MIN_IMAGES_PER_DOT = 20
# For the two classes on either side of a decision boundary.
POINT_COLOURS = ("#8E4A78", "#9A6A00")
POINT_MARKERS = ("o", "^")
REGION_COLOURS = ("#F1DDEA", "#FBEBC6")


def plot_decision_boundaries(analysis: StudyAnalysis) -> Iterator[CaptionedFigure]:
    """Yields the boundaries of the chosen model and a few others, for data of 1 or 2 dimensions."""
    other_keys = [key for key in analysis.swept if key != "weight_decay"]
    if other_keys:
        key = other_keys[0]
        others = [analysis.best_with(**{key: value}) for value in analysis.values(key)]
    else:
        others = [analysis.weakest]
    settings = [setting for setting in dict.fromkeys([analysis.chosen, *others]) if setting]
    results = [analysis.first_trial(setting) for setting in settings]
    # Only trials on such data have predicted a grid of points.
    results = [result for result in results if result.predictions("grid")]
    for number, result in enumerate(results[:MAX_BOUNDARIES], 1):
        conclusion = say(
            "figures.boundary_conclusion",
            setting=analysis.label(result.recipe),
            train_error=result.measure("train_error"),
            validation_error=result.measure("validation_error"),
        )
        figure = _plot_boundary(analysis, result)
        yield CaptionedFigure(
            f"boundary-{number}", figure, conclusion, [say("figures.boundary_key")]
        )


def _plot_boundary(analysis: StudyAnalysis, result: Result) -> Figure:
    grid, train = result.predictions("grid"), result.predictions("train")
    # Grid points are labelled as the first class, so this is the second class's lead in score.
    scores = -grid["margin"]
    points = analysis.dataset.inputs[train["row"][:MAX_TRAINING_POINTS]]
    labels = train["label"][:MAX_TRAINING_POINTS]

    figure, axes = style.new_figure(f"Boundary: {analysis.label(result.recipe)}")
    if grid["point"].shape[1] == 2:
        _draw_regions_2d(axes, grid["point"], scores)
        y = points[:, 1]
    else:
        _draw_regions_1d(axes, grid["point"][:, 0], scores)
        # One class is drawn just below the axis, and the other just above it.
        y = (2 * labels - 1) * 0.1 * abs(scores).max()
    for label in (0, 1):
        in_class = labels == label
        axes.plot(
            points[in_class, 0],
            y[in_class],
            POINT_MARKERS[label],
            color=POINT_COLOURS[label],
            markersize=2.2,
            label=analysis.dataset.classes[label],
        )
    axes.set_xlabel("first coordinate")
    style.add_legend(figure, axes)
    return figure


def _draw_regions_2d(axes: Axes, grid: np.ndarray, scores: np.ndarray) -> None:
    """Shades each class's region of a square grid (points, 2), and draws the boundary."""
    size = math.isqrt(len(scores))
    x, y = grid[:, 0].reshape(size, size), grid[:, 1].reshape(size, size)
    scores = scores.reshape(size, size)
    limit = abs(scores).max() + 1
    axes.contourf(x, y, scores, [-limit, 0, limit], cmap=ListedColormap(list(REGION_COLOURS)))
    if scores.min() < 0 < scores.max():
        axes.contour(x, y, scores, [0], colors=BLACK, linewidths=1)
    axes.set(ylabel="second coordinate", aspect="equal")


def _draw_regions_1d(axes: Axes, x: np.ndarray, scores: np.ndarray) -> None:
    """Shades each class's stretch of the x axis, and draws the score."""
    full_height = axes.get_xaxis_transform()
    for region, colour in zip((scores <= 0, scores > 0), REGION_COLOURS, strict=True):
        axes.fill_between(x, 0, 1, where=region, color=colour, transform=full_height, lw=0)
    axes.plot(x, scores, color=BLACK)
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.set(ylabel="the second class's lead in score", xmargin=0)


def plot_confusion_matrix(analysis: StudyAnalysis) -> Iterator[CaptionedFigure]:
    counts, classes = analysis.confusion, analysis.dataset.classes
    fractions = counts / counts.sum(1, keepdims=True).clip(1)
    shown = np.arange(len(classes))
    if len(classes) > MAX_CONFUSION_CLASSES:
        shown = _find_most_confused(fractions)
    counts, fractions = counts[np.ix_(shown, shown)], fractions[np.ix_(shown, shown)]

    names = style.shorten_distinct([classes[label] for label in shown], 22)
    room_for_names = max(0, max(map(len, names)) - 12) * 0.06
    height = 4.4 if len(shown) > 5 else style.HEIGHT
    figure, axes = style.new_figure(
        "Which class is taken for which", style.WIDTH + room_for_names, height + room_for_names
    )
    # The square root makes rare mistakes visible.
    axes.imshow(np.sqrt(fractions), cmap="Greys", vmin=0, vmax=1.15, aspect="auto")
    style.set_category_ticks(axes, range(len(names)), names, max_chars=36, rotation=45)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="the model's answer", ylabel="the true class")

    errors = class_errors(analysis.confusion)
    worst_class = np.nanargmax(errors)
    for label, tick_label in zip(shown, axes.get_yticklabels(), strict=True):
        if label == worst_class and errors[worst_class] > 0:
            tick_label.set(weight="bold", color=ORANGE)
    _write_counts(axes, counts, fractions)
    conclusion = say("figures.confusion_conclusion", worst=analysis.worst_confusion)
    explanation = say("figures.confusion_key", shown=len(shown), classes=len(classes))
    yield CaptionedFigure("confusion", figure, conclusion, [explanation])


def _find_most_confused(fractions: np.ndarray) -> np.ndarray:
    """Returns the labels of the classes that are most often mixed up with another, in order."""
    pairwise = fractions + fractions.T
    np.fill_diagonal(pairwise, 0)
    return np.sort(np.argsort(-pairwise.max(1), kind="stable")[:MAX_CONFUSION_CLASSES])


def _write_counts(axes: Axes, counts: np.ndarray, fractions: np.ndarray) -> None:
    font_size = 6.0
    if len(counts) <= 5:
        font_size = 9
    elif len(counts) <= 10:
        font_size = 7.5
    for row, column in np.argwhere(counts):
        text = str(counts[row, column])
        if len(counts) <= 5:
            text += f"\n({fractions[row, column]:.0%})"
        axes.text(
            column,
            row,
            text,
            ha="center",
            va="center",
            size=font_size,
            color="white" if fractions[row, column] > 0.4 else BLACK,
            in_layout=False,
        )


def plot_calibration(analysis: StudyAnalysis) -> Iterator[CaptionedFigure]:
    """Yields a reliability diagram: how often a probability came true on the test images."""
    if not analysis.gives_probabilities:
        return
    if len(analysis.dataset.classes) == 2:
        # With class weights an answer can have a probability under one half, which would puzzle.
        bins, positive = analysis.positive_reliability, analysis.dataset.classes[analysis.positive]
        name = style.shorten(positive, 18)
        x_label, y_label = f"the model's probability of {name}", f"how many were {name}"
        direction = np.sign(bins.confidence - 0.5)
    else:
        bins, positive = analysis.reliability, None
        x_label, y_label = "how sure the model said it was", "how often it was right"
        direction = np.ones_like(bins.confidence)
    # With few images, a tenth of them makes a dot, so that there can still be several.
    dots = bins.merge_small_bins(min(MIN_IMAGES_PER_DOT, math.ceil(bins.counts.sum() / 10)))
    stated, observed = dots.confidence, dots.accuracy

    figure, axes = style.new_figure("Can its probabilities be believed?")
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, label="perfect")
    axes.plot(stated, observed, label="the model", **style.SPLIT_STYLES["test"])
    # A bin's interval assumes independent images.
    if analysis.dataset.groups is None:
        low, high = dots.intervals()
        axes.vlines(stated, low, high, color=ORANGE, linewidth=1)
    style.set_percent_axis(axes, y_label, 1.02)
    axes.xaxis.set_major_formatter(lambda probability, _: f"{probability:.0%}")
    axes.set(xlabel=x_label, xlim=(0, 1.02))
    style.add_legend(figure, axes)

    excess = direction * (bins.confidence - bins.accuracy)
    conclusion = say(
        "figures.calibration_conclusion",
        error=bins.expected_error,
        worst=abs(stated - observed).max(),
        overconfidence=np.average(excess, weights=bins.weights),
    )
    explanation = say(
        "figures.calibration_key",
        positive=positive,
        fewest=int(dots.counts.min()),
        has_bars=analysis.dataset.groups is None,
    )
    yield CaptionedFigure("calibration", figure, conclusion, [explanation])
