"""The main figure: error against weight decay, with the overfitting and underfitting marked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from fitgap.analysis.diagnosis import underfits
from fitgap.analysis.evidence import gather_evidence
from fitgap.analysis.selection import Setting
from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.uncertainty import paired_test
from fitgap.analysis.verdict import DecayComparison, Fit, compare_decays, measure_fit
from fitgap.reporting.figures import style, sweeps
from fitgap.reporting.figures.style import BLACK, BLUE, CaptionedFigure
from fitgap.reporting.sentences import format_gap, say
from fitgap.utils.formatting import percent

TITLE = "Error against weight decay"
WIDTH = 5.4
HEIGHT = 4.5
# The colours of each side's label and of its shading.
OVERFIT_COLOURS = ("#8E2F6B", "#FAEEF5")
UNDERFIT_COLOURS = ("#4A5568", "#EDF0F4")
# A gap that is less than this share of the chart's height is too short for an arrow.
MIN_ARROW_HEIGHT = 0.08
# Two arrows need this share of its width between them, for their labels.
MIN_ARROW_DISTANCE = 0.48
# Two errors that are closer than this can be printed as the same number.
MIN_VISIBLE_DIFFERENCE = 0.001


@dataclass(frozen=True)
class Reading:
    """What a decay line shows. The marks on the figure and its caption both come from this."""

    # The line's winner on validation.
    setting: Setting
    best: Fit
    # The weakest decay first, without those that diverged.
    fits: list[Fit]
    # The weakest decay against the best, by the verdict's own rule. None if the weakest is best.
    comparison: DecayComparison | None
    # The decays on either side of the best that show each fault.
    overfitting: list[Fit]
    underfitting: list[Fit]
    # Whether the best is the study's chosen setting, and the verdict says that it underfits.
    best_underfits: bool
    # With label noise, the best's train error by the true labels, if the verdict quotes it.
    true_train_error: float | None


def read_decay_line(analysis: StudyAnalysis, line: Sequence[Setting]) -> Reading:
    """Finds the decays that overfit and those that underfit, by more than chance."""
    finished = sweeps.drop_diverged(line)
    usable = [setting for setting in finished if setting.id not in analysis.barred] or finished
    winner = analysis.chosen if analysis.chosen in usable else analysis.best_of(usable)
    index = usable.index(winner) if winner else 0
    fits = [measure_fit(analysis, setting, analysis.held_out_split) for setting in usable]
    best, best_on_train = fits[index], usable[index].mistakes("train")
    evidence = gather_evidence(analysis) if winner is analysis.chosen else None
    true_train_error = None
    if evidence and best.noise_floor and _is_delivered(analysis, usable[index]):
        true_train_error = evidence.chosen.train_error_clean
    return Reading(
        setting=usable[index],
        best=best,
        fits=fits,
        comparison=compare_decays(analysis, usable[0], usable[index]) if index else None,
        overfitting=[fit for fit in fits[:index] if fit.overfits],
        underfitting=[
            fit
            for setting, fit in zip(usable[index + 1 :], fits[index + 1 :], strict=True)
            if paired_test(best_on_train, setting.mistakes("train")).first_is_better
            and compare_decays(analysis, usable[index], setting).effect == "hurts"
        ],
        best_underfits=evidence is not None and underfits(evidence),
        true_train_error=true_train_error,
    )


def plot_error_by_decay(analysis: StudyAnalysis) -> Iterator[CaptionedFigure]:
    """Yields a figure for each decay line, all on one scale. The chosen setting's comes first."""
    lines = sweeps.find_decay_lines(analysis)
    charts = []
    for line in lines:
        name = sweeps.name_decay_line(analysis, line)
        title = f"{analysis.name}, with {name}" if name else f"{analysis.name}: {TITLE.lower()}"
        figure, axes = style.new_figure(title, WIDTH, HEIGHT)
        sweeps.draw_errors(axes, analysis, sweeps.set_decay_line_axis(axes, line), line)
        charts.append((figure, axes))

    top = max((axes.get_ylim()[1] for _, axes in charts), default=0)
    for index, (line, (figure, axes)) in enumerate(zip(lines, charts, strict=True)):
        reading = read_decay_line(analysis, line)
        references = annotate(axes, analysis, line, reading, top)
        style.add_legend(figure, axes, columns=2, descriptions=describe_splits(analysis))
        name = "error-by-decay" if index == 0 else f"error-by-decay-{index + 1}"
        yield CaptionedFigure(name, figure, *_write_caption(analysis, reading, references))


def _write_caption(
    analysis: StudyAnalysis, reading: Reading, references: dict[str, float]
) -> tuple[str, list[str]]:
    setting = reading.setting
    line = analysis.decay_line(setting)
    is_chosen = setting is analysis.chosen
    # After a refit or with several trials, the chosen dot is not the model of the verdict. Its
    # errors would be second values for that model's, so the caption leaves them out.
    is_delivered = _is_delivered(analysis, setting)
    values = {
        "reading": reading,
        "split": analysis.held_out_split,
        "metric": analysis.metric_name,
        "quote_best": is_delivered or not is_chosen,
    }
    key = say(
        "figures.decay_key",
        split=analysis.held_out_split,
        trials=len(setting.results),
        images=np.mean([len(result.predictions("train")["row"]) for result in setting.results]),
        is_chosen=is_chosen,
        is_delivered=is_delivered,
        any_diverged=any(other.diverged for other in line),
        tiny_decays=[fit.weight_decay for fit in reading.fits if 0 < fit.weight_decay < 1e-3],
    )
    story = say("figures.decay_story", is_chosen=is_chosen, **values)
    lowest = min(sweeps.drop_diverged(line), key=lambda other: other.validation_error)
    if is_chosen and setting.validation_error >= lowest.validation_error + MIN_VISIBLE_DIFFERENCE:
        decay, select = lowest.recipe.weight_decay, analysis.protocol.select
        key += " " + say("figures.near_tie", decay=decay, select=select)
    explanation = [story, sweeps.explain_references(references), key]
    return say("figures.decay_conclusion", **values), explanation


def _is_delivered(analysis: StudyAnalysis, setting: Setting) -> bool:
    return setting.results == [analysis.delivered] and not analysis.nested


def describe_splits(analysis: StudyAnalysis) -> dict[str, str]:
    """Returns the legend's words for each split."""
    if analysis.nested:
        return {"train": "train: images it learned from", "validation": "validation: new images"}
    return {
        "train": "train: images it learned from",
        "validation": "validation: to choose the decay",
        "test": "test: new images",
    }


def annotate(
    axes: Axes, analysis: StudyAnalysis, line: Sequence[Setting], reading: Reading, top: float
) -> dict[str, float]:
    """Marks the two sides and the gap on a chart. Returns the reference lines that it drew."""
    style.set_percent_axis(axes, style.ERROR_LABELS[analysis.protocol.metric], top)
    axes.set_xlabel("weight decay: the penalty on large weights\n← weaker · stronger →")
    decays = [setting.recipe.weight_decay for setting in line]
    positions = style.log_positions(decays)
    # Each decay owns the stretch of the axis that is nearer to it than to its neighbours.
    left, right = axes.get_xlim()
    edges = np.concatenate([[left], (positions[1:] + positions[:-1]) / 2, [right]])

    if reading.overfitting:
        end = edges[decays.index(reading.overfitting[-1].weight_decay) + 1]
        _mark_side(axes, (left, end), "left", "Overfits most: memorises\nits training images")
    underfitting = [reading.best] if reading.best_underfits else reading.underfitting
    if underfitting:
        start = edges[decays.index(underfitting[0].weight_decay)]
        _mark_side(axes, (start, right), "right", "Underfits: fails even on\nits training images")

    weakest, best = reading.fits[0], reading.best
    start, middle = (positions[decays.index(fit.weight_decay)] for fit in (weakest, best))
    if weakest.overfits and weakest.gap > MIN_ARROW_HEIGHT * top:
        _mark_gap(axes, start, weakest, f"the gap:\n{format_gap(weakest)}", "left")
        has_room = middle - start > MIN_ARROW_DISTANCE * (right - left)
        is_delivered = _is_delivered(analysis, reading.setting)
        if has_room and best.gap > MIN_ARROW_HEIGHT * top and is_delivered:
            _mark_gap(axes, middle, best, format_gap(best).replace(" ", "\n"), "right")
    if reading.true_train_error is not None:
        _mark_true_train_error(axes, middle, reading.true_train_error)
    return style.draw_reference_lines(axes, sweeps.reference_errors(analysis, reading.setting))


def _mark_side(axes: Axes, span: tuple[float, float], side: str, label: str) -> None:
    ink, shade = OVERFIT_COLOURS if side == "left" else UNDERFIT_COLOURS
    axes.axvspan(*span, color=shade, linewidth=0, zorder=0)
    x = 0 if side == "left" else 1
    axes.text(x, 1.02, label, transform=axes.transAxes, ha=side, va="bottom", size=9.5, color=ink)


def _mark_true_train_error(axes: Axes, position: float, error: float) -> None:
    axes.plot(position, error, "o", color=BLUE, markerfacecolor="white", markersize=6, zorder=2.3)
    axes.annotate(
        f"train, by the true\nlabels: {percent(error)}",
        (position, error),
        xytext=(0, -7),
        textcoords="offset points",
        ha="center",
        va="top",
        size=9,
        color=BLUE,
        bbox={"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 1},
    )


def _mark_gap(axes: Axes, position: float, fit: Fit, label: str, align: str) -> None:
    arrow = {"arrowstyle": "<->", "color": BLACK, "shrinkA": 3, "shrinkB": 3, "linewidth": 1.2}
    axes.annotate(
        "", (position, fit.new_error.value), (position, fit.train_error), arrowprops=arrow
    )
    axes.annotate(
        label,
        (position, fit.train_error + 0.35 * fit.gap),
        xytext=(5 if align == "left" else -5, 0),
        ha=align,
        textcoords="offset points",
        va="center",
        size=9.5,
        weight="bold",
        # Keeps it legible where it crosses a line.
        bbox={"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1},
    )
