"""Errors and other measures across a study's settings."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from fitgap import labels
from fitgap.analysis.uncertainty import interval
from fitgap.choice import Setting
from fitgap.recipe import PROBLEM_KEYS
from fitgap.reporting.figures import style
from fitgap.reporting.figures.style import GREY, INK, LINES, Plate
from fitgap.reporting.study import StudyView

MOST_DECAY_LINES = 4
MOST_OVERVIEW_PANELS = 6
LOG_KEYS = ("train_size", "dimensions", "width", "learning_rate", "batch_size", "epochs")
DOTS: dict[str, Any] = {"linestyle": "none", "markersize": 6}
# Dots of one category stand side by side, so that none hides another.
NUDGES = {"train, true labels": -0.18, "train": -0.09, "validation": 0.09, "test": 0.18}

Column = Sequence[Setting | None]


def measures(view: StudyView, kind: str, noisy: bool) -> dict[str, str]:
    """The measure that each line of a figure shows."""
    name = view.protocol.metric if kind == "error" else view.loss_measure
    lines = {side: f"{side}_{name}" for side in ("train", "validation", "test")}
    if view.nested:
        del lines["test"]
    return lines | (
        {"train, true labels": f"train_{name}_clean"} if noisy and kind == "error" else {}
    )


def means(settings: Column, measure: str) -> np.ndarray:
    return np.array([one.mean(measure) if one else math.nan for one in settings])


def _lines(
    axes: Axes,
    view: StudyView,
    places: np.ndarray,
    settings: Column,
    kind: str,
    joined: bool = True,
) -> None:
    noisy = any(one and one.recipe.label_noise for one in settings)
    for name, measure in measures(view, kind, noisy).items():
        own = places if joined else places + NUDGES[name]
        look = LINES[name] if joined else LINES[name] | DOTS
        axes.plot(own, means(settings, measure), label=name, **look)
        singles = [
            (place, amount)
            for place, one in zip(own, settings, strict=True)
            if one and len(one.results) > 1
            for amount in one.values(measure)
        ]
        if singles:
            axes.plot(*zip(*singles, strict=True), ".", color=look["color"], alpha=0.3)
    mark(axes, view, places, settings)


def mark(axes: Axes, view: StudyView, places: np.ndarray, settings: Column) -> None:
    """The chosen setting, and those that diverged."""
    # Problems are compared, never chosen between.
    one_problem = len({one.results[0].trial.problem for one in settings if one}) == 1
    for place, one in zip(places, settings, strict=True):
        if one is view.chosen or one is None or one.diverged:
            word = (
                "diverged" if one is not view.chosen else "chosen" if one_problem else "delivered"
            )
            axes.axvline(place, color=INK if one is view.chosen else GREY, linewidth=0.8, zorder=1)
            axes.annotate(
                word,
                (place, 0.99),
                (-2, 0),
                xycoords=axes.get_xaxis_transform(),
                textcoords="offset points",
                size=8,
                rotation=90,
                ha="right",
                va="top",
            )


def _intervals(view: StudyView, settings: Column) -> np.ndarray:
    side = "validation" if view.nested else "test"
    sound = (one if one and not one.diverged else None for one in settings)
    return np.array([interval(one.mistakes(side)) if one else (math.nan,) * 2 for one in sound]).T


def _errors(
    axes: Axes, view: StudyView, places: np.ndarray, settings: Column, joined: bool = True
) -> None:
    _lines(
        axes,
        view,
        places,
        settings,
        "error",
        joined,
    )
    low, high = _intervals(view, settings)
    side = "validation" if view.nested else "test"
    colour = LINES[side]["color"]
    if joined:
        axes.fill_between(places, low, high, color=colour, alpha=0.15, linewidth=0)
    else:
        axes.vlines(places + NUDGES[side], low, high, color=colour, linewidth=1.2)
    style.error_axis(axes, view.metric_words, 1.2 * max(axes.dataLim.ymax, 0.005))


def _decay_errors(axes: Axes, view: StudyView, line: Sequence[Setting]) -> None:
    _errors(axes, view, style.decay_axis(axes, [one.recipe.weight_decay for one in line]), line)


def levels(view: StudyView, setting: Setting) -> dict[str, float]:
    if not setting.recipe.label_noise:
        return view.baselines
    return view.baselines | {"noise floor": view.noise_floor(setting.results[0])}


def _error_caption(view: StudyView, setting: Setting) -> str:
    side = "validation" if view.nested else "test"
    words = f"The band is the {side} error's 95% interval."
    if len(setting.results) > 1:
        words += " Lines are means, and faint dots are single trials."
    if setting.recipe.label_noise:
        words += (
            " Train error counts the wrong labels as truth, so it can exceed test error. Below the "
            "noise floor, the model has memorised wrong labels."
        )
    return words


def decay_lines(view: StudyView) -> list[list[Setting]]:
    """The chosen setting's line first, then the others if they are few."""
    if not view.chosen or len(view.values("weight_decay")) < 2:
        return []
    first = view.values("weight_decay")[0]
    starts = [one for one in view.settings if one.recipe.weight_decay == first]
    lines = [view.decay_line(one) for one in starts] if len(starts) <= MOST_DECAY_LINES else []
    others = [line for line in lines if view.chosen not in line]
    sound = [line for line in others if not all(one.diverged for one in line)]
    return [view.decay_line(view.chosen), *sound]


def line_name(view: StudyView, line: Sequence[Setting]) -> str:
    return labels.setting(line[0].recipe, (key for key in view.swept if key != "weight_decay"))


def against_decay(view: StudyView) -> Iterator[Plate]:
    lines = decay_lines(view)
    names = [line_name(view, line) for line in lines]
    charts = [
        style.chart(f"Error with {name}" if name else "Error against weight decay")
        for name in names
    ]
    for (_, axes), line in zip(charts, lines, strict=True):
        _decay_errors(axes, view, line)
    top = max((axes.get_ylim()[1] for _, axes in charts), default=0)
    for number, ((figure, axes), line) in enumerate(zip(charts, lines, strict=True), 1):
        sound = next(one for one in line if not one.diverged)
        style.error_axis(axes, view.metric_words, top)
        style.level_lines(axes, levels(view, sound))
        style.legend(figure, axes)
        name = "error-by-decay" + (f"-{number}" if number > 1 else "")
        yield Plate(name, figure, _error_caption(view, sound))
    if lines:
        figure, axes = style.chart("Loss against weight decay")
        places = style.decay_axis(axes, [one.recipe.weight_decay for one in lines[0]])
        _lines(axes, view, places, lines[0], "loss")
        loss_axis(axes, lines[0][0].recipe.loss, axes.dataLim.ymax)
        style.legend(figure, axes)
        caption = "The mean loss without the penalty. It rises with confident mistakes."
        caption += f" This is with {names[0]}." if names[0] else ""
        yield Plate("loss-by-decay", figure, caption)


def loss_axis(axes: Axes, loss: str, highest: float) -> None:
    axes.set_ylim(-0.02 * highest, 1.2 * highest or 1)
    axes.set_ylabel(loss.replace("cross_", "cross-").replace("_", " ") + " loss")
    axes.grid(axis="y")


def ordered_values(view: StudyView, key: str) -> list[Any]:
    values = view.values(key)
    if all(type(one) in (int, float) or (one is None and key in PROBLEM_KEYS) for one in values):
        return sorted(values, key=lambda one: math.inf if one is None else one)
    return values


def _amount(view: StudyView, key: str, setting: Any) -> Any:
    """What null stands for, where it means all there is."""
    if setting is None and key == "train_size":
        assert view.chosen
        return len(view.chosen.results[0].predictions("train")["row"])
    return view.dataset.inputs.shape[1] if setting is None and key == "dimensions" else setting


def against_other_keys(view: StudyView) -> Iterator[Plate]:
    for key in view.swept:
        values = ordered_values(view, key)
        if key == "weight_decay" or len(values) < 2:
            continue
        settings = [view.best_with(**{key: one}) for one in values]
        amounts = [_amount(view, key, one) for one in values]
        names, label = [labels.value(amount) for amount in amounts], key
        if key in ("channels", "hidden") and all(settings):
            settings.sort(key=lambda one: one.results[0].parameters if one else 0)
            amounts = [one.results[0].parameters for one in settings if one]
            names, label = [f"{amount:,}" for amount in amounts], f"parameters, by {key}"
        numeric = all(type(amount) in (int, float) for amount in amounts)
        figure, axes = style.chart(f"Error {'against' if numeric else 'for each choice of'} {key}")
        if not numeric:
            places = np.arange(len(values), dtype=float)
            short = [style.shortened(name, 20) for name in names]
            crowded = max(map(len, short)) * len(short) > 44
            axes.set_xticks(
                places, short, rotation=25 * crowded, ha="right" if crowded else "center"
            )
            axes.set_xlim(-0.5, len(values) - 0.5)
        elif key in LOG_KEYS or label != key:
            places = style.log_positions(amounts)
            style.value_axis(axes, places, names, f"{label} (log scale)")
        else:
            places = np.array(amounts, float)
            style.value_axis(axes, places, names, label)
        _errors(axes, view, places, settings, joined=numeric)
        baselines = dict(view.baselines)
        if key == "dimensions" and baselines.pop("Bayes error", None) is not None:
            floor = np.array([view.dataset.bayes_error(one) for one in values])
            axes.plot(places, floor, color=GREY, linewidth=1, label="Bayes error")
        style.level_lines(axes, baselines)
        style.legend(figure, axes)
        best = "Each point is the best setting on validation with that value. "
        caption = best * (len(view.swept) > 1) + "Shading or bars show the 95% interval."
        yield Plate(f"error-by-{key.replace('_', '-')}", figure, caption)


def heat_map(view: StudyView) -> Iterator[Plate]:
    keys = [key for key in view.swept if len(view.values(key)) > 1]
    if len(keys) < 2:
        return
    across, down = sorted(keys, key=lambda key: -len(view.values(key)))[:2]
    columns, rows = ordered_values(view, across), ordered_values(view, down)
    cells = [[view.best_with(**{across: x, down: y}) for x in columns] for y in rows]
    errors = np.array([means(row, f"validation_{view.protocol.metric}") for row in cells])
    figure, axes = style.chart(f"Validation {view.metric_words} (%)")
    image = axes.imshow(100 * errors, cmap="Purples", aspect="auto")
    for axis, key, values in ((axes.xaxis, across, columns), (axes.yaxis, down, rows)):
        shown = range(0, len(values), math.ceil(len(values) / style.MOST_TICKS))
        names = [style.shortened(labels.value(_amount(view, key, values[at])), 16) for at in shown]
        axis.set_ticks(shown, names)
        axis.set_label_text(key)
        if axis is axes.xaxis and max(map(len, names)) * len(names) > 36:
            axes.set_xticks(shown, names, rotation=35, ha="right")
    numbered = len(columns) <= style.MOST_TICKS
    if not numbered:
        figure.colorbar(image)
    for (y, x), error in np.ndenumerate(errors):
        if cells[y][x] is view.chosen:
            outline = Rectangle(
                (x - 0.5, y - 0.5), 1, 1, fill=False, color=INK, lw=2, clip_on=False
            )
            axes.add_patch(outline)
        if numbered:
            dark = error > np.nanmin(errors) + 0.6 * (np.nanmax(errors) - np.nanmin(errors))
            text = "×" if math.isnan(error) else f"{100 * error:.1f}"
            axes.text(x, y, text, ha="center", va="center", size=8, color="white" if dark else INK)
    caption = "Lighter is better, and the chosen setting is outlined."
    yield Plate(
        "heat-map", figure, caption + " Blank cells diverged." * bool(np.isnan(errors).any())
    )


def overview(views: Sequence[StudyView]) -> Plate:
    """Every decay sweep side by side or, with none, each study's errors."""
    swept = [view for view in views if decay_lines(view)][:MOST_OVERVIEW_PANELS]
    if not swept:
        return studies_compared(views, "overview")
    columns = min(3, len(swept))
    rows = math.ceil(len(swept) / columns)
    figure = Figure((max(4.8, 4 * columns), 3.3 * rows + 0.2), layout="constrained")
    panels = [figure.add_subplot(rows, columns, at + 1) for at in range(len(swept))]
    for axes, view in zip(panels, swept, strict=True):
        _decay_errors(axes, view, decay_lines(view)[0])
    top = max(axes.get_ylim()[1] for axes in panels)
    for axes, view in zip(panels, swept, strict=True):
        assert view.chosen
        style.error_axis(axes, view.metric_words, top)
        style.level_lines(axes, {k: at for k, at in levels(view, view.chosen).items() if at < top})
        axes.set_title(style.shortened(view.name, 36))
    style.legend(figure, max(panels, key=lambda axes: len(axes.get_legend_handles_labels()[0])))
    return Plate("overview", figure, "Error against weight decay in each study.")


def studies_compared(views: Sequence[StudyView], name: str = "studies") -> Plate:
    figure, axes = style.chart("The delivered models", (style.SIZE[0], 1.5 + 0.35 * len(views)))
    places = np.arange(len(views))
    for side in ("train", "validation", "test"):
        errors = [view.metrics[f"{side}_error"] for view in views]
        axes.plot(errors, places, label=side, **(LINES[side] | DOTS))
    low, high = ([view.metrics[f"test_error_{end}"] for view in views] for end in ("low", "high"))
    axes.hlines(places, low, high, color=style.ORANGE, linewidth=1.2)
    axes.set_yticks(places, [style.shortened(view.name, 22) for view in views])
    axes.set(ylim=(len(views) - 0.5, -0.5), xlabel="error")
    axes.set_xlim(left=-0.02 * axes.get_xlim()[1])
    axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    axes.grid(axis="x")
    style.legend(figure, axes)
    return Plate(name, figure, "Bars are the test error's 95% interval.")
