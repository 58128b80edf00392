"""What more training, more images and each cure do to the error."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fitgap.analysis.cures import DECAY
from fitgap.analysis.evidence import CureEffect, Evidence
from fitgap.analysis.selection import Setting
from fitgap.analysis.study import StudyAnalysis
from fitgap.errors import join_names
from fitgap.reporting.figures import style, sweeps
from fitgap.reporting.figures.style import BLACK, GREEN, GREY, ORANGE, SPLIT_STYLES, CaptionedFigure
from fitgap.results import Result
from fitgap.utils import formatting

# A longer curve has no markers and, if it is the exact solver's, a log axis.
MAX_MARKED_POINTS = 12
COMPARISON_NOTES = {
    ("error", "weakest"): "The distance between them is the overfitting.",
    ("error", "chosen"): "This is the chosen decay, on the same scale.",
    ("loss", "weakest"): "Where it rises as the train loss falls, the model is memorising.",
    ("loss", "chosen"): "This is the chosen decay, on the same scale.",
}
EFFECT_STYLES: dict[str, dict[str, Any]] = {
    "helps": {"color": GREEN, "marker": "o"},
    "hurts": {"color": ORANGE, "marker": "X"},
    "cannot tell": {"color": GREY, "marker": "o", "markerfacecolor": "white"},
}


def plot_training_curves(analysis: StudyAnalysis) -> Iterator[CaptionedFigure]:
    """Yields error and loss by epoch, for the weakest decay and the chosen one, on one scale."""
    assert analysis.chosen
    settings = {"chosen": analysis.chosen}
    if analysis.weakest and analysis.weakest is not analysis.chosen:
        settings = {"weakest": analysis.weakest, "chosen": analysis.chosen}
    recipe = analysis.chosen.recipe
    step_name = "iteration" if recipe.optimizer == "exact" else "epoch"
    measures_by_quantity = {
        "error": sweeps.error_measures(analysis, bool(recipe.label_noise)),
        "loss": sweeps.loss_measures(analysis),
    }

    for quantity, measures in measures_by_quantity.items():
        max_value = max(_max_finite(setting, measures) for setting in settings.values())
        for role, setting in settings.items():
            result = setting.results[0]
            decay = formatting.value(setting.recipe.weight_decay)
            title = f"{quantity.capitalize()} by {step_name}: decay {decay} ({role})"
            figure, axes = _draw_history(title, result, measures)
            if quantity == "error":
                style.set_percent_axis(axes, analysis.metric_name, 1.1 * max_value or 0.01)
                style.draw_reference_lines(axes, sweeps.reference_errors(analysis, setting))
                caption = _caption_final_errors(analysis, result, measures, step_name)
            else:
                style.set_loss_axis(axes, recipe.loss, max_value)
                caption = _caption_lowest_loss(result, measures["validation"], step_name)
            _set_step_axis(axes, step_name, result.history[-1]["epoch"])

            if len(settings) > 1:
                caption += f" {COMPARISON_NOTES[quantity, role]}"
            if len(setting.results) > 1:
                caption += " This is the first of the setting's trials."
            if setting.recipe.early_stopping:
                axes.axvline(result.measure("epoch"), color=BLACK, linewidth=0.8)
                caption += " The upright line is the epoch that early stopping kept."
            style.add_legend(figure, axes)
            yield CaptionedFigure(f"{quantity}-by-epoch-{role}", figure, caption)


def _max_finite(setting: Setting, measures: dict[str, str]) -> float:
    """Returns the largest finite value of these measures in the first trial's history."""
    history = setting.results[0].history
    values = [record[measure] for record in history for measure in measures.values()]
    return max(filter(math.isfinite, values), default=0)


def _draw_history(title: str, result: Result, measures: dict[str, str]) -> tuple[Figure, Axes]:
    figure, axes = style.new_figure(title)
    steps = [record["epoch"] for record in result.history]
    for label, measure in measures.items():
        line_style = dict(SPLIT_STYLES[label])
        if len(steps) > MAX_MARKED_POINTS:
            line_style["marker"] = ""
        axes.plot(steps, [record[measure] for record in result.history], label=label, **line_style)
    return figure, axes


def _set_step_axis(axes: Axes, step_name: str, last_step: float) -> None:
    if step_name == "iteration" and last_step > MAX_MARKED_POINTS:
        axes.set(xscale="log", xlabel="iteration (log scale)")
        style.set_log_ticks(axes.xaxis)
    else:
        axes.set_xlabel(step_name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _caption_final_errors(
    analysis: StudyAnalysis, result: Result, measures: dict[str, str], step_name: str
) -> str:
    last, split = result.history[-1], analysis.held_out_split
    return (
        f"After {formatting.count(int(last['epoch']), step_name)} the {analysis.metric_name} is "
        f"{formatting.percent(last[measures['train']])} on train and "
        f"{formatting.percent(last[measures[split]])} on {split}."
    )


def _caption_lowest_loss(result: Result, measure: str, step_name: str) -> str:
    best = min(result.history, key=lambda record: record[measure])
    return (
        f"Validation loss is lowest, {formatting.number(best[measure])}, at {step_name} "
        f"{best['epoch']:.0f}, and ends at {formatting.number(result.history[-1][measure])}."
    )


def plot_learning_curve(evidence: Evidence) -> Iterator[CaptionedFigure]:
    """Yields the error against the number of training images, with a forecast for more."""
    curve = evidence.learning_curve
    if not curve or evidence.refit_images:
        return
    forecasts = evidence.forecasts
    measured_sizes = [point.train_images for point in curve]
    forecast_sizes = [measured_sizes[-1] * forecast.factor for forecast in forecasts]
    sizes = measured_sizes + forecast_sizes
    positions = style.log_positions(sizes)
    measured_x, forecast_x = positions[: len(curve)], positions[len(curve) :]

    figure, axes = style.new_figure("The learning curve", height=3)
    train_errors = [point.train_error for point in curve]
    validation_errors = [point.validation.error for point in curve]
    axes.plot(measured_x, train_errors, label="train", **SPLIT_STYLES["train"])
    axes.plot(measured_x, validation_errors, label="validation", **SPLIT_STYLES["validation"])

    expected = np.array([forecast.value for forecast in forecasts])
    low = np.array([forecast.low for forecast in forecasts])
    high = np.array([forecast.high for forecast in forecasts])
    # The dashed line starts at the last measured point.
    dashed_x, dashed_y = [measured_x[-1], *forecast_x], [validation_errors[-1], *expected]
    axes.plot(dashed_x, dashed_y, "--", color=BLACK, label="forecast", lw=1)
    axes.errorbar(
        forecast_x, expected, yerr=[expected - low, high - expected], fmt="o", color=BLACK, lw=1
    )

    names = [f"{size:,}" for size in sizes]
    style.set_value_axis(axes, positions, names, "training images (log scale)")
    style.set_percent_axis(axes, evidence.metric_name, 1.15 * max(axes.dataLim.ymax, 0.005))
    style.add_legend(figure, axes)
    caption = (
        f"The model, trained on {measured_sizes[0]:,} to {measured_sizes[-1]:,} images. The "
        f"forecast extends that curve to {formatting.percent(expected[-1])} at "
        f"{forecast_sizes[-1]:,}; its bars are 90% ranges."
    )
    yield CaptionedFigure("learning-curve", figure, caption)


def plot_cure_effects(evidence: Evidence) -> Iterator[CaptionedFigure]:
    """Yields a forest plot of each cure's change in validation error."""
    if not evidence.cures_tried or not evidence.effects:
        return
    # Weight decay comes first, and then the cures from best to worst.
    effects = sorted(
        evidence.effects, key=lambda effect: (effect.cure != DECAY, effect.change.value)
    )
    figure, axes = style.new_figure(
        "Each cure's effect, with its interval", width=7.2, height=1.15 + 0.3 * len(effects)
    )
    for row, effect in enumerate(effects):
        change = effect.change
        marker_style = EFFECT_STYLES[change.verdict]
        axes.hlines(row, 100 * change.low, 100 * change.high, marker_style["color"], linewidth=2)
        axes.plot(100 * change.value, row, markersize=7, **marker_style)
        axes.text(
            1.02,
            row,
            f"{formatting.signed(change.value)}  {change.verdict}",
            transform=axes.get_yaxis_transform(),
            va="center",
            size=9,
            weight="bold" if change.verdict == "helps" else "normal",
        )
    axes.axvline(0, color=BLACK, linewidth=0.8, zorder=1)
    if evidence.weakest:
        # Sets the row of weight decay apart from the cures.
        axes.axhline(0.5, color=GREY, linewidth=0.5, linestyle=":")

    axes.set_yticks(range(len(effects)), [effect.cure for effect in effects])
    axes.set_ylim(len(effects) - 0.5, -0.5)
    axes.set_xlabel(f"change in validation {evidence.metric_name}, in points (left is better)")
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    yield CaptionedFigure("cures", figure, _caption_cure_effects(evidence, effects))


def _caption_cure_effects(evidence: Evidence, effects: list[CureEffect]) -> str:
    helpful = [effect.cure for effect in effects if effect.change.verdict == "helps"]
    harmful = [effect.cure for effect in effects if effect.change.verdict == "hurts"]
    caption = f"Measurably better: {join_names(helpful) or 'none'}."
    if harmful:
        caption += f" Worse: {join_names(harmful)}."
    if evidence.weakest:
        decay = formatting.value(effects[0].after.recipe.weight_decay)
        weakest_decay = formatting.value(effects[0].before.recipe.weight_decay)
        caption += f" The first row sets the decay {decay} against the weakest, {weakest_decay}."
    chosen_error = formatting.percent(evidence.chosen.validation.error)
    return caption + (
        f" A cure is set against the chosen model's {chosen_error}, with a decay of its own. A "
        "bar is a 95% interval, widened for all that was tried; where it crosses zero, these "
        "images cannot tell."
    )
