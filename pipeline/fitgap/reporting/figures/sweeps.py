"""Error and loss across a sweep: against weight decay, against the other keys, and in pairs.

A "decay line" is the settings that differ only in their weight decay, the weakest first.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from fitgap.analysis.selection import Setting
from fitgap.analysis.study import StudyAnalysis
from fitgap.config.recipe import PROBLEM_KEYS
from fitgap.reporting.figures import style
from fitgap.reporting.figures.style import BLACK, GREY, SPLIT_STYLES, CaptionedFigure
from fitgap.utils import formatting

MAX_DECAY_LINES = 4
MAX_HEAT_MAP_TICKS = 9
LOG_SCALE_KEYS = ("train_size", "dimensions", "width", "learning_rate", "batch_size", "epochs")
# Along a categorical axis the splits' dots are moved apart, so that none hides another.
DOT_OFFSETS = {"train, true labels": -0.18, "train": -0.09, "validation": 0.09, "test": 0.18}
DECAY_TITLE = "Error against weight decay"
NOISE_FLOOR_NOTE = (
    " The noise floor is the share of training labels that were made wrong: a model whose train "
    "error lies below it has memorised some of them."
)

# A setting for each position on the x axis, or None where none finished training.
Settings = Sequence[Setting | None]


def plot_error_by_decay(analysis: StudyAnalysis) -> Iterator[CaptionedFigure]:
    """Yields a figure for each decay line, all on one scale."""
    lines = find_decay_lines(analysis)
    charts = []
    for line in lines:
        name = name_decay_line(analysis, line)
        figure, axes = style.new_figure(f"Error with {name}" if name else DECAY_TITLE)
        draw_errors(axes, analysis, set_decay_line_axis(axes, line), line)
        charts.append((figure, axes))

    top = max((axes.get_ylim()[1] for _, axes in charts), default=0)
    for index, (figure, axes) in enumerate(charts):
        finished = drop_diverged(lines[index])
        style.set_percent_axis(axes, analysis.metric_name, top)
        style.draw_reference_lines(axes, reference_errors(analysis, finished[0]))
        style.add_legend(figure, axes)
        name = "error-by-decay" if index == 0 else f"error-by-decay-{index + 1}"
        yield CaptionedFigure(name, figure, _caption_decay_errors(analysis, finished))


def _caption_decay_errors(analysis: StudyAnalysis, line: Sequence[Setting]) -> str:
    weakest, strongest = line[0], line[-1]
    quoted = [setting for setting in line if setting in (weakest, analysis.chosen, strongest)]
    errors = "; ".join(format_errors(analysis, setting) for setting in quoted)
    caption = f"The {analysis.metric_name} is {errors}. The band is a 95% interval."
    if len(weakest.results) > 1:
        caption += " Lines are means, and faint dots are single trials."
    if weakest.recipe.label_noise:
        caption += NOISE_FLOOR_NOTE
    return caption


def plot_loss_by_decay(analysis: StudyAnalysis) -> Iterator[CaptionedFigure]:
    lines = find_decay_lines(analysis)
    if not lines:
        return
    line = lines[0]
    figure, axes = style.new_figure("Loss against weight decay")
    positions = set_decay_line_axis(axes, line)
    _draw_measures(axes, positions, line, loss_measures(analysis))
    mark_chosen_and_diverged(axes, analysis, positions, line)
    style.set_loss_axis(axes, line[0].recipe.loss, axes.dataLim.ymax)
    style.add_legend(figure, axes)

    finished = drop_diverged(line)
    best = min(finished, key=lambda setting: setting.validation.loss)
    caption = (
        "The loss, without the penalty, rises with confident mistakes. On validation it is "
        f"{formatting.number(finished[0].validation.loss)} with the weakest decay, and lowest, "
        f"{formatting.number(best.validation.loss)}, at "
        f"{formatting.value(best.recipe.weight_decay)}."
    )
    name = name_decay_line(analysis, line)
    if name:
        caption += f" This is with {name}."
    yield CaptionedFigure("loss-by-decay", figure, caption)


def plot_error_by_other_keys(analysis: StudyAnalysis) -> Iterator[CaptionedFigure]:
    """Yields a figure for each swept key other than weight decay."""
    for key in analysis.swept:
        if key != "weight_decay" and len(analysis.values(key)) > 1:
            yield _plot_error_by_key(analysis, key)


def _plot_error_by_key(analysis: StudyAnalysis, key: str) -> CaptionedFigure:
    values = _sorted_values(analysis, key)
    settings = [analysis.best_with(**{key: value}) for value in values]
    x_values = [_resolve_null(analysis, key, value) for value in values]
    names = [formatting.value(value) for value in x_values]
    label = key
    log_scale = key in LOG_SCALE_KEYS
    if key in ("channels", "hidden") and all(settings):
        # Lists of layer widths have no order, so plot against the number of parameters.
        settings.sort(key=_count_parameters)
        x_values = [_count_parameters(setting) for setting in settings]
        names = [f"{count:,}" for count in x_values]
        label = f"parameters, by {key}"
        log_scale = True

    numeric = all(_is_number(value) for value in x_values)
    title = f"Error against {key}" if numeric else f"Error for each choice of {key}"
    figure, axes = style.new_figure(title)
    if not numeric:
        positions = np.arange(len(values), dtype=float)
        short_names = style.shorten_distinct(names, 20)
        style.set_category_ticks(axes, positions, short_names, max_chars=44, rotation=25)
        axes.set_xlim(-0.5, len(values) - 0.5)
    elif log_scale:
        positions = style.log_positions(x_values)
        style.set_value_axis(axes, positions, names, f"{label} (log scale)")
    else:
        positions = np.array(x_values, float)
        style.set_value_axis(axes, positions, names, label)
    draw_errors(axes, analysis, positions, settings, categorical=not numeric)

    baselines = dict(analysis.baselines)
    if key == "dimensions" and "Bayes error" in baselines:
        # The Bayes error depends on the dimensions, so here it is a curve.
        del baselines["Bayes error"]
        bayes_errors = np.array([analysis.dataset.bayes_error(value) for value in values])
        axes.plot(positions, bayes_errors, color=GREY, linewidth=1, label="Bayes error")
    style.draw_reference_lines(axes, baselines)
    style.add_legend(figure, axes)

    errors = mean_per_setting(settings, f"validation_{analysis.protocol.metric}")
    caption = _format_error_range(analysis, errors, [f"{label} {name}" for name in names])
    if len(analysis.swept) > 1:
        caption += " Each point is the best setting on validation with that value."
    caption += " Shading or bars show the 95% interval."
    return CaptionedFigure(f"error-by-{key.replace('_', '-')}", figure, caption)


def plot_heat_map(analysis: StudyAnalysis) -> Iterator[CaptionedFigure]:
    """Yields the validation error over the two swept keys that have the most values."""
    keys = [key for key in analysis.swept if len(analysis.values(key)) > 1]
    if len(keys) < 2:
        return
    x_key, y_key = sorted(keys, key=lambda key: -len(analysis.values(key)))[:2]
    x_values, y_values = _sorted_values(analysis, x_key), _sorted_values(analysis, y_key)
    cells = [[analysis.best_with(**{x_key: x, y_key: y}) for x in x_values] for y in y_values]
    measure = f"validation_{analysis.protocol.metric}"
    errors = np.array([mean_per_setting(row, measure) for row in cells])

    figure, axes = style.new_figure(f"Validation {analysis.metric_name} (%)")
    image = axes.imshow(100 * errors, cmap="Purples", aspect="auto")
    x_ticks, x_names = _heat_map_ticks(analysis, x_key, x_values)
    style.set_category_ticks(axes, x_ticks, x_names, max_chars=36, rotation=35)
    axes.set_yticks(*_heat_map_ticks(analysis, y_key, y_values))
    axes.set(xlabel=x_key, ylabel=y_key)
    if len(x_values) <= MAX_HEAT_MAP_TICKS:
        _write_cell_errors(axes, cells, errors)
    else:
        figure.colorbar(image)
    for y, x in np.ndindex(errors.shape):
        if cells[y][x] is analysis.chosen:
            corner = (x - 0.5, y - 0.5)
            axes.add_patch(Rectangle(corner, 1, 1, fill=False, color=BLACK, lw=2, clip_on=False))

    names = [cell.recipe.describe((x_key, y_key)) if cell else "" for row in cells for cell in row]
    caption = _format_error_range(analysis, errors.ravel(), names)
    caption += " The chosen setting is outlined."
    if np.isnan(errors).any():
        reason = "diverged or were not tried" if analysis.stored.searched else "diverged"
        caption += f" Blank cells {reason}."
    yield CaptionedFigure("heat-map", figure, caption)


def _heat_map_ticks(
    analysis: StudyAnalysis, key: str, values: Sequence[Any]
) -> tuple[range, list[str]]:
    """Returns the positions and names of evenly spaced ticks."""
    ticks = range(0, len(values), math.ceil(len(values) / MAX_HEAT_MAP_TICKS))
    names = [formatting.value(_resolve_null(analysis, key, values[tick])) for tick in ticks]
    return ticks, [style.shorten(name, 16) for name in names]


def _write_cell_errors(axes: Axes, cells: Sequence[Settings], errors: np.ndarray) -> None:
    lowest, highest = np.nanmin(errors), np.nanmax(errors)
    dark_threshold = lowest + 0.6 * (highest - lowest)
    for (y, x), error in np.ndenumerate(errors):
        text = f"{100 * error:.1f}"
        if math.isnan(error):
            text = "×" if cells[y][x] else ""
        colour = "white" if error > dark_threshold else BLACK
        axes.text(x, y, text, ha="center", va="center", size=8, color=colour)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _count_parameters(setting: Setting | None) -> int:
    return setting.results[0].parameters if setting else 0


def _sorted_values(analysis: StudyAnalysis, key: str) -> list[Any]:
    """Returns a key's swept values, in ascending order if they are numbers."""
    values = analysis.values(key)
    # In a problem's keys null means "all", so it comes last.
    if all(_is_number(value) or (value is None and key in PROBLEM_KEYS) for value in values):
        return sorted(values, key=lambda value: math.inf if value is None else value)
    return values


def _resolve_null(analysis: StudyAnalysis, key: str, value: Any) -> Any:
    """Replaces a null `train_size` or `dimensions` with the number that it stands for."""
    if value is None and key == "train_size":
        assert analysis.chosen
        return len(analysis.chosen.results[0].predictions("train")["row"])
    if value is None and key == "dimensions":
        return analysis.dataset.inputs.shape[1]
    return value


def _format_error_range(analysis: StudyAnalysis, errors: np.ndarray, names: Sequence[str]) -> str:
    best, worst = int(np.nanargmin(errors)), int(np.nanargmax(errors))
    return (
        f"Validation {analysis.metric_name} runs from {formatting.percent(errors[best])}, with "
        f"{names[best]}, to {formatting.percent(errors[worst])}, with {names[worst]}."
    )


# The other figure modules also use what follows.


def find_decay_lines(analysis: StudyAnalysis) -> list[list[Setting]]:
    """Returns the chosen setting's decay line, and then the others if there are few."""
    if not analysis.chosen or len(analysis.values("weight_decay")) < 2:
        return []
    lines = [analysis.decay_line(analysis.chosen)]
    # A search tries some decays on one line only, so find the lines by the commonest decay.
    decay = statistics.mode(setting.recipe.weight_decay for setting in analysis.settings)
    one_per_line = [
        setting for setting in analysis.settings if setting.recipe.weight_decay == decay
    ]
    if len(one_per_line) <= MAX_DECAY_LINES:
        for setting in one_per_line:
            line = analysis.decay_line(setting)
            if analysis.chosen not in line and drop_diverged(line):
                lines.append(line)
    return lines


def name_decay_line(analysis: StudyAnalysis, line: Sequence[Setting]) -> str:
    """Returns the line's values of the other swept keys: empty if only decay is swept."""
    return line[0].recipe.describe([key for key in analysis.swept if key != "weight_decay"])


def set_decay_line_axis(axes: Axes, line: Sequence[Setting]) -> np.ndarray:
    """Puts the line's decays on the x axis, and returns their positions."""
    return style.set_decay_axis(axes, [setting.recipe.weight_decay for setting in line])


def drop_diverged(settings: Sequence[Setting]) -> list[Setting]:
    return [setting for setting in settings if not setting.diverged]


def mean_per_setting(settings: Settings, measure: str) -> np.ndarray:
    return np.array([setting.mean(measure) if setting else math.nan for setting in settings])


def error_measures(analysis: StudyAnalysis, label_noise: bool) -> dict[str, str]:
    """Maps the label of each line in a figure of errors to the measure that it shows."""
    measures = _measure_per_split(analysis, analysis.protocol.metric)
    if label_noise:
        measures["train, true labels"] = f"train_{analysis.protocol.metric}_clean"
    return measures


def loss_measures(analysis: StudyAnalysis) -> dict[str, str]:
    """Maps the label of each line in a figure of losses to the measure that it shows."""
    return _measure_per_split(analysis, analysis.loss_measure)


def _measure_per_split(analysis: StudyAnalysis, measure: str) -> dict[str, str]:
    # Nested cross-validation has no test split.
    splits = ("train", "validation") if analysis.nested else ("train", "validation", "test")
    return {split: f"{split}_{measure}" for split in splits}


def reference_errors(analysis: StudyAnalysis, setting: Setting) -> dict[str, float]:
    """Returns the baselines' errors, and the noise floor if the setting has label noise."""
    if not setting.recipe.label_noise:
        return analysis.baselines
    return analysis.baselines | {"noise floor": analysis.noise_floor(setting.results[0])}


def format_errors(analysis: StudyAnalysis, setting: Setting) -> str:
    """Returns words like "2.0% on train and 9.1% on test at decay 0.1"."""
    split, metric = analysis.held_out_split, analysis.protocol.metric
    train_error = formatting.percent(setting.mean(f"train_{metric}"))
    held_out_error = formatting.percent(setting.mean(f"{split}_{metric}"))
    decay = formatting.value(setting.recipe.weight_decay)
    return f"{train_error} on train and {held_out_error} on {split} at decay {decay}"


def draw_errors(
    axes: Axes,
    analysis: StudyAnalysis,
    positions: np.ndarray,
    settings: Settings,
    categorical: bool = False,
) -> None:
    """Draws each split's error, and the interval of the held-out one."""
    label_noise = any(setting and setting.recipe.label_noise for setting in settings)
    _draw_measures(axes, positions, settings, error_measures(analysis, label_noise), categorical)
    mark_chosen_and_diverged(axes, analysis, positions, settings)

    split = analysis.held_out_split
    low, high = np.full((2, len(settings)), np.nan)
    for index, setting in enumerate(settings):
        if setting and not setting.diverged:
            estimate = setting.estimate(split)
            low[index], high[index] = estimate.low, estimate.high
    colour = SPLIT_STYLES[split]["color"]
    if categorical:
        axes.vlines(positions + DOT_OFFSETS[split], low, high, color=colour, linewidth=1.2)
    else:
        axes.fill_between(positions, low, high, color=colour, alpha=0.15, linewidth=0)
    style.set_percent_axis(axes, analysis.metric_name, 1.2 * max(axes.dataLim.ymax, 0.005))


def _draw_measures(
    axes: Axes,
    positions: np.ndarray,
    settings: Settings,
    measures: dict[str, str],
    categorical: bool = False,
) -> None:
    """Draws each measure's mean, with faint dots for the trials of a setting that has several."""
    for label, measure in measures.items():
        x, line_style = positions, SPLIT_STYLES[label]
        if categorical:
            x, line_style = positions + DOT_OFFSETS[label], line_style | style.MARKERS_ONLY
        axes.plot(x, mean_per_setting(settings, measure), label=label, **line_style)

        trial_x, trial_y = [], []
        for position, setting in zip(x, settings, strict=True):
            if setting and len(setting.results) > 1:
                for value in setting.values(measure):
                    trial_x.append(position)
                    trial_y.append(value)
        if trial_x:
            axes.plot(trial_x, trial_y, ".", color=line_style["color"], alpha=0.3)


def mark_chosen_and_diverged(
    axes: Axes, analysis: StudyAnalysis, positions: np.ndarray, settings: Settings
) -> None:
    """Draws a labelled vertical line at the chosen setting, and at each that diverged."""
    # Validation does not choose between problems (training sizes, say): the richest is delivered.
    problems = {setting.results[0].trial.problem for setting in settings if setting}
    for position, setting in zip(positions, settings, strict=True):
        if setting is analysis.chosen:
            label = "chosen" if len(problems) == 1 else "delivered"
            colour = BLACK
        elif setting is None or setting.diverged:
            label = "diverged"
            colour = GREY
        else:
            continue
        axes.axvline(position, color=colour, linewidth=0.8, zorder=1)
        axes.annotate(
            label,
            xy=(position, 0.99),
            xycoords=axes.get_xaxis_transform(),
            xytext=(-2, 0),
            textcoords="offset points",
            size=8,
            rotation=90,
            ha="right",
            va="top",
        )
