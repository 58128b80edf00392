"""Error against the other swept keys, alone and in pairs."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.patches import Rectangle

from fitgap.analysis.study import StudyAnalysis
from fitgap.config.recipe import PROBLEM_KEYS
from fitgap.reporting.figures import style
from fitgap.reporting.figures.splits import draw_errors, means
from fitgap.reporting.figures.style import GREY, INK, CaptionedFigure
from fitgap.utils import formatting

LOG_KEYS = ("train_size", "dimensions", "width", "learning_rate", "batch_size", "epochs")


def ordered_values(view: StudyAnalysis, key: str) -> list[Any]:
    values = view.values(key)
    if all(type(one) in (int, float) or (one is None and key in PROBLEM_KEYS) for one in values):
        return sorted(values, key=lambda one: math.inf if one is None else one)
    return values


def _amount(view: StudyAnalysis, key: str, setting: Any) -> Any:
    """What null stands for, where it means all there is."""
    if setting is None and key == "train_size":
        assert view.chosen
        return len(view.chosen.results[0].predictions("train")["row"])
    return view.dataset.inputs.shape[1] if setting is None and key == "dimensions" else setting


def _range(view: StudyAnalysis, errors: np.ndarray, names: list[str]) -> str:
    low, high = np.nanargmin(errors), np.nanargmax(errors)
    return (
        f"Validation {view.metric_words} runs from {formatting.percent(errors[low])}, with "
        f"{names[low]}, to {formatting.percent(errors[high])}, with {names[high]}."
    )


def against_other_keys(view: StudyAnalysis) -> Iterator[CaptionedFigure]:
    for key in view.swept:
        values = ordered_values(view, key)
        if key == "weight_decay" or len(values) < 2:
            continue
        settings = [view.best_with(**{key: one}) for one in values]
        amounts = [_amount(view, key, one) for one in values]
        names, label = [formatting.value(amount) for amount in amounts], key
        if key in ("channels", "hidden") and all(settings):
            settings.sort(key=lambda one: one.results[0].parameters if one else 0)
            amounts = [one.results[0].parameters for one in settings if one]
            names, label = [f"{amount:,}" for amount in amounts], f"parameters, by {key}"
        numeric = all(type(amount) in (int, float) for amount in amounts)
        figure, axes = style.chart(f"Error {'against' if numeric else 'for each choice of'} {key}")
        if not numeric:
            places = np.arange(len(values), dtype=float)
            short = style.distinct(names, 20)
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
        draw_errors(axes, view, places, settings, joined=numeric)
        baselines = dict(view.baselines)
        if key == "dimensions" and baselines.pop("Bayes error", None) is not None:
            floor = np.array([view.dataset.bayes_error(one) for one in values])
            axes.plot(places, floor, color=GREY, linewidth=1, label="Bayes error")
        style.level_lines(axes, baselines)
        style.legend(figure, axes)
        best = "Each point is the best setting on validation with that value. "
        errors = means(settings, f"validation_{view.protocol.metric}")
        caption = f"{_range(view, errors, [f'{label} {name}' for name in names])} "
        caption += best * (len(view.swept) > 1) + "Shading or bars show the 95% interval."
        yield CaptionedFigure(f"error-by-{key.replace('_', '-')}", figure, caption)


def heat_map(view: StudyAnalysis) -> Iterator[CaptionedFigure]:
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
        names = [
            style.shortened(formatting.value(_amount(view, key, values[at])), 16) for at in shown
        ]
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
            text = "×" * bool(cells[y][x]) if math.isnan(error) else f"{100 * error:.1f}"
            axes.text(x, y, text, ha="center", va="center", size=8, color="white" if dark else INK)
    blank = " Blank cells diverged" + " or were not tried" * bool(view.stored.searched) + "."
    told = [one.recipe.describe((across, down)) if one else "" for row in cells for one in row]
    caption = f"{_range(view, errors.ravel(), told)} The chosen setting is outlined."
    yield CaptionedFigure("heat-map", figure, caption + blank * bool(np.isnan(errors).any()))
