"""Error and loss against weight decay."""

import statistics
from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes

from fitgap.analysis.choice import Setting
from fitgap.analysis.study import StudyAnalysis
from fitgap.reporting.figures import style
from fitgap.reporting.figures.splits import draw_errors, draw_lines, levels, loss_axis
from fitgap.reporting.figures.style import CaptionedFigure
from fitgap.utils import formatting

MOST_DECAY_LINES = 4
NOISE_FLOOR = (
    " The noise floor is the share of training labels that were made wrong: a model whose train "
    "error lies below it has memorised some of them."
)


def draw_decay_errors(axes: Axes, view: StudyAnalysis, line: Sequence[Setting]) -> None:
    draw_errors(axes, view, style.decay_axis(axes, [one.recipe.weight_decay for one in line]), line)


def sides_at(view: StudyAnalysis, setting: Setting) -> str:
    train, other = (
        formatting.percent(setting.mean(f"{side}_{view.protocol.metric}"))
        for side in ("train", view.judged_side)
    )
    decay = formatting.value(setting.recipe.weight_decay)
    return f"{train} on train and {other} on {view.judged_side} at decay {decay}"


def _error_caption(view: StudyAnalysis, line: Sequence[Setting]) -> str:
    sound = [one for one in line if not one.diverged]
    named = dict.fromkeys([sound[0], view.chosen if view.chosen in sound else sound[0], sound[-1]])
    told = "; ".join(sides_at(view, one) for one in named if one)
    words = f"The {view.metric_words} is {told}. The band is a 95% interval."
    if len(sound[0].results) > 1:
        words += " Lines are means, and faint dots are single trials."
    return words + NOISE_FLOOR * bool(sound[0].recipe.label_noise)


def decay_lines(view: StudyAnalysis) -> list[list[Setting]]:
    """The chosen setting's line first, then the others if they are few."""
    if not view.chosen or len(view.values("weight_decay")) < 2:
        return []
    # A search tries some decays on one line only, so take one that the most lines have.
    first = statistics.mode(one.recipe.weight_decay for one in view.settings)
    starts = [one for one in view.settings if one.recipe.weight_decay == first]
    lines = [view.decay_line(one) for one in starts] if len(starts) <= MOST_DECAY_LINES else []
    others = [line for line in lines if view.chosen not in line]
    sound = [line for line in others if not all(one.diverged for one in line)]
    return [view.decay_line(view.chosen), *sound]


def line_name(view: StudyAnalysis, line: Sequence[Setting]) -> str:
    return formatting.setting(line[0].recipe, (key for key in view.swept if key != "weight_decay"))


def against_decay(view: StudyAnalysis) -> Iterator[CaptionedFigure]:
    lines = decay_lines(view)
    names = [line_name(view, line) for line in lines]
    charts = [
        style.chart(f"Error with {name}" if name else "Error against weight decay")
        for name in names
    ]
    for (_, axes), line in zip(charts, lines, strict=True):
        draw_decay_errors(axes, view, line)
    top = max((axes.get_ylim()[1] for _, axes in charts), default=0)
    for number, ((figure, axes), line) in enumerate(zip(charts, lines, strict=True), 1):
        sound = next(one for one in line if not one.diverged)
        style.error_axis(axes, view.metric_words, top)
        style.level_lines(axes, levels(view, sound))
        style.legend(figure, axes)
        name = "error-by-decay" + (f"-{number}" if number > 1 else "")
        yield CaptionedFigure(name, figure, _error_caption(view, line))
    if lines:
        figure, axes = style.chart("Loss against weight decay")
        places = style.decay_axis(axes, [one.recipe.weight_decay for one in lines[0]])
        draw_lines(axes, view, places, lines[0], "loss")
        loss_axis(axes, lines[0][0].recipe.loss, axes.dataLim.ymax)
        style.legend(figure, axes)
        sound_ones = [one for one in lines[0] if not one.diverged]
        weakest, lowest = sound_ones[0], min(sound_ones, key=lambda one: one.validation.loss)
        caption = (
            "The loss, without the penalty, rises with confident mistakes. On validation it is "
            f"{formatting.number(weakest.validation.loss)} with the weakest decay, and lowest, "
            f"{formatting.number(lowest.validation.loss)}, at "
            f"{formatting.value(lowest.recipe.weight_decay)}."
        )
        caption += f" This is with {names[0]}." if names[0] else ""
        yield CaptionedFigure("loss-by-decay", figure, caption)
