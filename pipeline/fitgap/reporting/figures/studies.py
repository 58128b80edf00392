"""The studies side by side."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from fitgap.analysis.study import StudyAnalysis
from fitgap.errors import join_names
from fitgap.reporting.figures import style
from fitgap.reporting.figures.decay import NOISE_FLOOR, decay_lines, draw_decay_errors, sides_at
from fitgap.reporting.figures.splits import DOTS, levels
from fitgap.reporting.figures.style import LINES, CaptionedFigure
from fitgap.utils.formatting import percent

MOST_OVERVIEW_PANELS = 6


def overview(views: Sequence[StudyAnalysis]) -> CaptionedFigure:
    """Every decay sweep side by side or, with none, each study's errors."""
    swept = [view for view in views if decay_lines(view)][:MOST_OVERVIEW_PANELS]
    if not swept:
        return studies_compared(views, "overview")
    columns = min(3, len(swept))
    rows = math.ceil(len(swept) / columns)
    figure = Figure((max(4.8, 4 * columns), 3.3 * rows + 0.2), layout="constrained")
    panels = [figure.add_subplot(rows, columns, at + 1) for at in range(len(swept))]
    for axes, view in zip(panels, swept, strict=True):
        draw_decay_errors(axes, view, decay_lines(view)[0])
    top = max(axes.get_ylim()[1] for axes in panels)
    for axes, view in zip(panels, swept, strict=True):
        assert view.chosen
        style.error_axis(axes, view.metric_words, top)
        style.level_lines(axes, {k: at for k, at in levels(view, view.chosen).items() if at < top})
        axes.set_title(style.shortened(view.name, 36))
    style.legend(figure, max(panels, key=lambda axes: len(axes.get_legend_handles_labels()[0])))
    told = (f"{view.name} has {sides_at(view, view.chosen)}" for view in swept if view.chosen)
    caption = (
        "Decay grows to the right, and the upright line is the one that validation chose. There, "
        f"{'; '.join(told)}. The band is a 95% interval."
    )
    noisy = any(view.chosen and view.chosen.recipe.label_noise for view in swept)
    return CaptionedFigure("overview", figure, caption + NOISE_FLOOR * noisy)


def studies_compared(views: Sequence[StudyAnalysis], name: str = "studies") -> CaptionedFigure:
    figure, axes = style.chart("The delivered models", (style.SIZE[0], 1.5 + 0.35 * len(views)))
    places = np.arange(len(views))
    lines = {
        "train": [view.metrics[f"train_{view.protocol.metric}"] for view in views],
        "validation": [
            one.chosen.validation.mistakes.error if one.chosen else math.nan for one in views
        ],
        "test": [view.metrics["claimed_error"] for view in views],
    }
    for side, errors in lines.items():
        axes.plot(errors, places, label=side.replace("test", "claimed"), **(LINES[side] | DOTS))
    low, high = ([one.metrics[f"claimed_error_{end}"] for one in views] for end in ("low", "high"))
    axes.hlines(places, low, high, color=style.ORANGE, linewidth=1.2)
    axes.set_yticks(places, style.distinct([view.name for view in views], 22))
    metrics = " or ".join(dict.fromkeys(view.metric_words for view in views))
    axes.set(ylim=(len(views) - 0.5, -0.5), xlabel=metrics)
    axes.set_xlim(left=-0.02 * axes.get_xlim()[1])
    axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    axes.grid(axis="x")
    style.legend(figure, axes)
    claims = (f"{one.name} {percent(at)}" for one, at in zip(views, lines["test"], strict=True))
    caption = f"The claimed errors, with their 95% intervals as bars: {join_names(claims, 6)}."
    return CaptionedFigure(name, figure, caption)
