"""What each cure did, and what more images would do."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from fitgap.analysis import more_data
from fitgap.analysis.cures import DECAY
from fitgap.analysis.evidence import Evidence
from fitgap.errors import join_names
from fitgap.reporting.figures import style
from fitgap.reporting.figures.style import GREEN, GREY, INK, LINES, ORANGE, CaptionedFigure
from fitgap.utils import formatting
from fitgap.utils.formatting import percent, signed

LOOKS: dict[str, dict[str, Any]] = {
    "helps": {"color": GREEN, "marker": "o"},
    "hurts": {"color": ORANGE, "marker": "X"},
    "cannot tell": {"color": GREY, "marker": "o", "markerfacecolor": "white"},
}


def effects(evidence: Evidence) -> Iterator[CaptionedFigure]:
    if not evidence.treated or not evidence.effects:
        return
    rows = sorted(evidence.effects, key=lambda one: (one.cure != DECAY, one.change.size))
    figure, axes = style.chart(
        "Each cure's effect, with its interval", (7.2, 1.15 + 0.3 * len(rows))
    )
    beside = axes.get_yaxis_transform()
    for place, change in enumerate(one.change for one in rows):
        look = LOOKS[change.verdict]
        axes.hlines(place, 100 * change.low, 100 * change.high, look["color"], linewidth=2)
        axes.plot(100 * change.size, place, markersize=7, **look)
        words = f"{signed(change.size)}  {change.verdict}"
        weight = "bold" if change.verdict == "helps" else "normal"
        axes.text(1.02, place, words, transform=beside, va="center", size=9, weight=weight)
    axes.axvline(0, color=INK, linewidth=0.8, zorder=1)
    axes.set_yticks(range(len(rows)), [one.cure for one in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel(f"change in validation {evidence.metric}, in points (left is better)")
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")

    named = {at: [one.cure for one in rows if one.change.verdict == at] for at in LOOKS}
    caption = f"Measurably better: {join_names(named['helps']) or 'none'}."
    caption += f" Worse: {join_names(named['hurts'])}." * bool(named["hurts"])
    if evidence.weakest:
        axes.axhline(0.5, color=GREY, linewidth=0.5, linestyle=":")
        decays = (
            formatting.value(at.recipe.weight_decay) for at in (rows[0].after, rows[0].before)
        )
        caption += f" The first row sets the decay {' against the weakest, '.join(decays)}."
    caption += (
        f" A cure is set against the chosen model's {percent(evidence.chosen.validation.error)}, "
        "with a decay of its own. A bar is a 95% interval, widened for all that was tried; where "
        "it crosses zero, these images cannot tell."
    )
    yield CaptionedFigure("cures", figure, caption)


def learning_curve(evidence: Evidence) -> Iterator[CaptionedFigure]:
    if not (curve := more_data.learning_curve(evidence)) or evidence.refit_images:
        return
    ahead, last = more_data.ahead(curve), curve[-1]
    sizes = [one.train_images for one in curve] + [last.train_images * at.factor for at in ahead]
    figure, axes = style.chart("The learning curve", (style.SIZE[0], 3))
    places, known = style.log_positions(sizes), len(curve)
    axes.plot(places[:known], [one.train_error for one in curve], label="train", **LINES["train"])
    errors = [one.validation.error for one in curve]
    axes.plot(places[:known], errors, label="validation", **LINES["validation"])
    middle, low, high = np.array([(one.error, one.low, one.high) for one in ahead]).T
    axes.plot(places[known - 1 :], [errors[-1], *middle], "--", color=INK, label="forecast", lw=1)
    axes.errorbar(places[known:], middle, [middle - low, high - middle], fmt="o", color=INK, lw=1)
    style.value_axis(axes, places, [f"{size:,}" for size in sizes], "training images (log scale)")
    style.error_axis(axes, evidence.metric, 1.15 * max(axes.dataLim.ymax, 0.005))
    style.legend(figure, axes)
    caption = (
        f"The model, trained on {sizes[0]:,} to {last.train_images:,} images. The forecast extends "
        f"that curve to {percent(middle[-1])} at {sizes[-1]:,}; its bars are 90% ranges."
    )
    yield CaptionedFigure("learning-curve", figure, caption)
