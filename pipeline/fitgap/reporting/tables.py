"""The tables of the report's pages, with every cell as text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from fitgap.analysis.comparison import StudyPair
from fitgap.analysis.performance import ClassResult, Deferral
from fitgap.analysis.selection import Setting
from fitgap.analysis.study import StudyAnalysis
from fitgap.data.dataset import SPLITS
from fitgap.reporting.findings import format_estimate
from fitgap.reporting.notes import describe_paired_test, format_threshold
from fitgap.utils import formatting
from fitgap.utils.formatting import MISSING, percent

MAX_ROWS = 20


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    # This many columns on the left hold words. The others hold numbers, and align right.
    text_columns: int
    bold_rows: set[int] = field(default_factory=set)
    note: str = ""


def settings_table(analysis: StudyAnalysis) -> Table:
    """Return a row for each of a study's settings, or for the best ones if there are many."""
    settings, notes = analysis.settings, []
    if len(settings) > MAX_ROWS:
        notes.append(f"The best {MAX_ROWS} of {len(settings)} settings; trials.csv has them all.")
        best = sorted(settings, key=lambda setting: _rank_setting(analysis, setting))[:MAX_ROWS]
        settings = [setting for setting in settings if setting in best]
    trials = len(settings[0].results)
    if trials > 1:
        notes.append(f"Means of {trials} trials a setting, ± their standard deviation in points.")
    notes.append("The weight norm is the length of all the penalised weights as one vector.")

    keys = list(analysis.swept or ["weight_decay"])
    splits = ("train", "validation") if analysis.nested else SPLITS
    has_l1 = any(setting.recipe.l1 for setting in settings)
    header = [*keys, *(f"{split} {analysis.metric_name}" for split in splits)]
    header += [f"validation {analysis.loss_measure.replace('_', ' ')}", "weight norm"]
    if has_l1:
        header.append("zero weights")

    rows = []
    for setting in settings:
        row = [setting.recipe.format_value(key) for key in keys]
        statuses = _list_statuses(analysis, setting)
        if statuses:
            row[-1] += f" ({', '.join(statuses)})"
        row += [_format_mean(setting, f"{split}_{analysis.protocol.metric}") for split in splits]
        row.append(MISSING if setting.diverged else formatting.number(setting.validation.loss))
        row.append(formatting.number(setting.mean("weight_norm")))
        if has_l1:
            row.append(percent(setting.mean("sparsity")))
        rows.append(row)
    winners = {index for index, setting in enumerate(settings) if setting.id in analysis.selected}
    return Table(header, rows, len(keys), winners, " ".join(notes))


def _rank_setting(analysis: StudyAnalysis, setting: Setting) -> tuple[bool, bool, float]:
    """Sort the chosen setting first, then the other winners, then by validation error."""
    error = math.inf if setting.diverged else setting.mean(f"validation_{analysis.protocol.metric}")
    return setting is not analysis.chosen, setting.id not in analysis.selected, error


def _list_statuses(analysis: StudyAnalysis, setting: Setting) -> list[str]:
    statuses: set[str] = {result.status for result in setting.results}
    statuses.discard("finished")
    if setting.id in analysis.barred:
        statuses.add("diverged")
    if setting.id in analysis.selected:
        statuses.add("chosen")
    return sorted(statuses)


def _format_mean(setting: Setting, measure: str) -> str:
    mean, deviation = percent(setting.mean(measure)), setting.standard_deviation(measure)
    return mean if math.isnan(deviation) else f"{mean} ± {100 * deviation:.1f}"


def classes_table(classes: Sequence[ClassResult], max_rows: int = MAX_ROWS) -> Table:
    """Return each class's recall and precision, the hardest class first."""
    hardest = sorted(classes, key=lambda result: -result.error if result.images else 0)[:max_rows]
    rows = [
        [
            result.name,
            result.confused_with or "",
            f"{result.images:,}",
            format_estimate(result.recall) if result.recall else MISSING,
            format_estimate(result.precision) if result.precision else MISSING,
        ]
        for result in hardest
    ]
    notes = [
        "Recall is the share of a class's images that are found, and precision the share of such "
        "answers that are right. Each has its 95% interval."
    ]
    bold_rows = set()
    if hardest and hardest[0].mistakes:
        bold_rows.add(0)
        notes.append("The worst class is in bold.")
    if len(classes) > max_rows:
        notes.append(f"These are the hardest {max_rows} of {len(classes):,} classes.")
    header = ["class", "most often taken for", "images", "recall", "precision"]
    return Table(header, rows, 2, bold_rows, " ".join(notes))


def deferral_table(deferrals: Sequence[Deferral], metric_name: str) -> Table:
    """Return what passing the least confident images to a person would do."""
    rows = [
        [
            format_threshold(deferral.threshold),
            format_estimate(deferral.deferred),
            format_estimate(deferral.remaining_error),
        ]
        for deferral in deferrals
    ]
    header = ["pass to a person below", "test images passed", f"{metric_name} of the rest"]
    shares = ", ".join(f"{deferral.target_share:.0%}" for deferral in deferrals)
    note = f"Each probability was chosen on validation, where it passes on {shares} of the images."
    return Table(header, rows, 0, note=note)


def pairs_table(pairs: Sequence[StudyPair], split: str) -> Table:
    """Return the paired tests between studies on the validation or the test images."""
    rows = []
    for pair in pairs:
        errors = f"{percent(pair.first_error)}, {percent(pair.second_error)}"
        if pair.metric == "balanced_error":
            errors += " (balanced)"
        outcome = describe_paired_test(pair.test, pair.first, pair.second)
        rows.append([f"{pair.first}, {pair.second}", errors, outcome])
    return Table(["studies", f"{split} errors", "paired test"], rows, 3)
