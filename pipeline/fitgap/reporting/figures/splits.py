"""The train, validation and test lines that figures share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fitgap.analysis.choice import Setting
from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.uncertainty import interval
from fitgap.reporting.figures import style
from fitgap.reporting.figures.style import GREY, INK, LINES

DOTS: dict[str, Any] = {"linestyle": "none", "markersize": 6}
# Dots of one category stand side by side, so that none hides another.
NUDGES = {"train, true labels": -0.18, "train": -0.09, "validation": 0.09, "test": 0.18}
Column = Sequence[Setting | None]


def measures(view: StudyAnalysis, kind: str, noisy: bool) -> dict[str, str]:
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


def draw_lines(
    axes: Axes,
    view: StudyAnalysis,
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


def mark(axes: Axes, view: StudyAnalysis, places: np.ndarray, settings: Column) -> None:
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


def _intervals(view: StudyAnalysis, settings: Column) -> np.ndarray:
    side = view.judged_side
    sound = (one if one and not one.diverged else None for one in settings)
    return np.array([interval(one.mistakes(side)) if one else (math.nan,) * 2 for one in sound]).T


def draw_errors(
    axes: Axes, view: StudyAnalysis, places: np.ndarray, settings: Column, joined: bool = True
) -> None:
    draw_lines(axes, view, places, settings, "error", joined)
    low, high = _intervals(view, settings)
    side = view.judged_side
    colour = LINES[side]["color"]
    if joined:
        axes.fill_between(places, low, high, color=colour, alpha=0.15, linewidth=0)
    else:
        axes.vlines(places + NUDGES[side], low, high, color=colour, linewidth=1.2)
    style.error_axis(axes, view.metric_words, 1.2 * max(axes.dataLim.ymax, 0.005))


def levels(view: StudyAnalysis, setting: Setting) -> dict[str, float]:
    if not setting.recipe.label_noise:
        return view.baselines
    return view.baselines | {"noise floor": view.noise_floor(setting.results[0])}


def loss_axis(axes: Axes, loss: str, highest: float) -> None:
    axes.set_ylim(-0.02 * highest, 1.2 * highest or 1)
    axes.set_ylabel(loss.replace("cross_", "cross-").replace("_", " ") + " loss")
    axes.grid(axis="y")
