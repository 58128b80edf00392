"""Error and loss as training goes on, for the weakest decay beside the chosen one."""

import math
from collections.abc import Iterator
from typing import Any

from matplotlib import ticker

from fitgap.reporting.figures import sides, style
from fitgap.reporting.figures.style import CaptionedFigure
from fitgap.reporting.study import StudyView
from fitgap.text import wording

MOST_MARKED_POINTS = 12
CAPTIONS = {
    ("error", "weakest"): "The distance between train and test is the overfitting.",
    ("error", "chosen"): "The same with the chosen decay, on the same scale.",
    ("loss", "weakest"): "Where test loss rises as train loss falls, the model is memorising.",
    ("loss", "chosen"): "The same with the chosen decay, on the same scale.",
}


def against_epoch(view: StudyView) -> Iterator[CaptionedFigure]:
    assert view.chosen
    shown = {"chosen": view.chosen}
    if view.weakest and view.weakest is not view.chosen:
        shown = {"weakest": view.weakest} | shown
    recipe = view.chosen.recipe
    exact = recipe.optimizer == "exact"
    step = "iteration" if exact else "epoch"
    for kind in ("error", "loss"):
        lines = sides.measures(view, kind, bool(recipe.label_noise))
        records = [record for one in shown.values() for record in one.results[0].history]
        values = [record[measure] for record in records for measure in lines.values()]
        highest = max(filter(math.isfinite, values))
        for role, setting in shown.items():
            trial, decay = setting.results[0], wording.value(setting.recipe.weight_decay)
            figure, axes = style.chart(f"{kind.capitalize()} by {step}: decay {decay} ({role})")
            steps = [record["epoch"] for record in trial.history]
            bare: dict[str, Any] = {"marker": ""} if len(steps) > MOST_MARKED_POINTS else {}
            for name, measure in lines.items():
                heights = [record[measure] for record in trial.history]
                axes.plot(steps, heights, label=name, **(style.LINES[name] | bare))
            if kind == "error":
                style.error_axis(axes, view.metric_words, 1.1 * highest or 0.01)
                style.level_lines(axes, sides.levels(view, setting))
            else:
                sides.loss_axis(axes, recipe.loss, highest)
            axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
            axes.set_xlabel(step)
            if exact and steps[-1] > MOST_MARKED_POINTS:
                axes.set(xscale="log", xlabel="iteration (log scale)")
                style.plain_log_axis(axes.xaxis)
            caption = CAPTIONS[kind, role] if len(shown) > 1 else f"With {view.label(recipe)}."
            if len(setting.results) > 1:
                caption += " This is the first of the setting's trials."
            if setting.recipe.early_stopping:
                axes.axvline(trial.measure("epoch"), color=style.INK, linewidth=0.8)
                caption += " The upright line is the epoch that early stopping kept."
            style.legend(figure, axes)
            yield CaptionedFigure(f"{kind}-by-epoch-{role}", figure, caption)
