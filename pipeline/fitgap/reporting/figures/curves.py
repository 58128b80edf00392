"""Error and loss as training goes on, for the weakest decay beside the chosen one."""

import math
from collections.abc import Iterator
from typing import Any

from matplotlib import ticker

from fitgap.analysis.study import StudyAnalysis
from fitgap.reporting.figures import splits, style
from fitgap.reporting.figures.style import CaptionedFigure
from fitgap.results import Result
from fitgap.utils import formatting

MOST_MARKED_POINTS = 12
CAPTIONS = {
    ("error", "weakest"): "The distance between them is the overfitting.",
    ("error", "chosen"): "This is the chosen decay, on the same scale.",
    ("loss", "weakest"): "Where it rises as the train loss falls, the model is memorising.",
    ("loss", "chosen"): "This is the chosen decay, on the same scale.",
}


def _in_this_run(view: StudyAnalysis, trial: Result, kind: str, step: str) -> str:
    last, lines = trial.history[-1], splits.measures(view, kind, False)
    if kind == "error":
        train, other = (formatting.percent(last[lines[at]]) for at in ("train", view.judged_side))
        return (
            f"After {formatting.count(int(last['epoch']), step)} the {view.metric_words} is {train} "
            f"on train and {other} on {view.judged_side}."
        )
    lowest = min(trial.history, key=lambda record: record[lines["validation"]])
    least, end = (formatting.number(one[lines["validation"]]) for one in (lowest, last))
    return (
        f"Validation loss is lowest, {least}, at {step} {lowest['epoch']:.0f}, and ends at {end}."
    )


def against_epoch(view: StudyAnalysis) -> Iterator[CaptionedFigure]:
    assert view.chosen
    shown = {"chosen": view.chosen}
    if view.weakest and view.weakest is not view.chosen:
        shown = {"weakest": view.weakest} | shown
    recipe = view.chosen.recipe
    exact = recipe.optimizer == "exact"
    step = "iteration" if exact else "epoch"
    for kind in ("error", "loss"):
        lines = splits.measures(view, kind, bool(recipe.label_noise))
        records = [record for one in shown.values() for record in one.results[0].history]
        values = [record[measure] for record in records for measure in lines.values()]
        highest = max(filter(math.isfinite, values))
        for role, setting in shown.items():
            trial, decay = setting.results[0], formatting.value(setting.recipe.weight_decay)
            figure, axes = style.chart(f"{kind.capitalize()} by {step}: decay {decay} ({role})")
            steps = [record["epoch"] for record in trial.history]
            bare: dict[str, Any] = {"marker": ""} if len(steps) > MOST_MARKED_POINTS else {}
            for name, measure in lines.items():
                heights = [record[measure] for record in trial.history]
                axes.plot(steps, heights, label=name, **(style.LINES[name] | bare))
            if kind == "error":
                style.error_axis(axes, view.metric_words, 1.1 * highest or 0.01)
                style.level_lines(axes, splits.levels(view, setting))
            else:
                splits.loss_axis(axes, recipe.loss, highest)
            axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
            axes.set_xlabel(step)
            if exact and steps[-1] > MOST_MARKED_POINTS:
                axes.set(xscale="log", xlabel="iteration (log scale)")
                style.plain_log_axis(axes.xaxis)
            caption = _in_this_run(view, trial, kind, step)
            caption += f" {CAPTIONS[kind, role]}" * (len(shown) > 1)
            if len(setting.results) > 1:
                caption += " This is the first of the setting's trials."
            if setting.recipe.early_stopping:
                axes.axvline(trial.measure("epoch"), color=style.INK, linewidth=0.8)
                caption += " The upright line is the epoch that early stopping kept."
            style.legend(figure, axes)
            yield CaptionedFigure(f"{kind}-by-epoch-{role}", figure, caption)
