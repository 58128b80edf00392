"""The report's tables: as CSV for programs and spreadsheets, and as text for the pages."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fitgap.analysis.choice import Judge, Setting
from fitgap.analysis.classes import class_errors
from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.uncertainty import interval
from fitgap.data.dataset import SPLITS
from fitgap.utils import formatting
from fitgap.utils.formatting import percent

TRIAL_MEASURES = (
    *(f"{side}_{measure}" for measure in ("error", "loss") for side in SPLITS),
    *("objective", "weight_norm", "gap", "penalty_term", "sparsity", "train_error_clean"),
    *(f"{side}_balanced_error" for side in SPLITS),
    "optimality_gap",
)
CLASS_COLUMNS = (
    *("study", "class", "test_images", "mistakes", "error", "most_taken_for"),
    *(f"{name}{end}" for name in ("recall", "precision") for end in ("", "_low", "_high")),
)
MISTAKE_COLUMNS = ("study", "image", "label", "predicted", "probability", "margin")
MOST_LISTED_MISTAKES = 100
MOST_ROWS = 20

Row = dict[str, Any]


def _one_cell(setting: Any) -> Any:
    return formatting.value(setting) if isinstance(setting, tuple) else setting


def trial_rows(views: Sequence[StudyAnalysis], of_cures: bool = False) -> list[Row]:
    keys = dict.fromkeys(["weight_decay", *(key for view in views for key in view.swept)])
    rows = []
    for view in views:
        selected: set[Any] = {(one, None) for one in view.selected if not of_cures}
        selected |= {(one.id, name) for name, one in view.cured.items() if of_cures}
        for result in view.stored.cures if of_cures else view.stored.results:
            trial = result.trial
            settings = {key: _one_cell(getattr(trial.recipe, key)) for key in keys}
            rows.append(
                {
                    "study": view.name,
                    "setting": trial.setting,
                    "trial": trial.id,
                    "role": trial.role,
                    "fold": trial.fold,
                    "seed": trial.seed,
                    "status": result.status,
                    "selected": (trial.setting, trial.cure) in selected,
                    **settings,
                    **{name: result.measure(name) for name in TRIAL_MEASURES},
                    "epoch": result.measure("epoch"),
                    "parameters": result.parameters,
                    "outer_fold": trial.outer_fold,
                }
                | ({"cure": trial.cure, "train_size": trial.recipe.train_size} if of_cures else {})
            )
    return rows


def by_decay(view: StudyAnalysis) -> list[Row]:
    """The chosen setting's line of the sweep, by the study's metric, as means of its trials."""
    line = view.decay_line(view.chosen) if view.chosen else []
    return [
        {"weight_decay": one.recipe.weight_decay, "chosen": one is view.chosen}
        | {side: one.mean(f"{side}_{view.protocol.metric}") for side in SPLITS}
        for one in line
        if not one.diverged
    ]


def _share_right(view: StudyAnalysis, among: np.ndarray) -> tuple[float, float, float]:
    """With its interval, which resamples any groups."""
    if not among.any():
        return math.nan, math.nan, math.nan
    test = {key: view.test_predictions[key][among] for key in ("row", "label", "predicted")}
    mistakes = Judge(view.dataset, "error").mistakes(test)
    low, high = interval(mistakes)
    return round(1 - mistakes.error, 12), 1 - high, 1 - low


def class_rows(view: StudyAnalysis) -> Iterator[Row]:
    if not view.test_predictions:
        return
    names, errors = view.dataset.classes, class_errors(view.confusion)
    test = view.test_predictions
    for number, counts in enumerate(view.confusion):
        wrong = np.where(np.arange(len(names)) == number, 0, counts)
        rival = names[wrong.argmax()] if wrong.any() else ""
        cells = (
            view.name,
            names[number],
            int(counts.sum()),
            int(wrong.sum()),
            errors[number],
            rival,
            *_share_right(view, test["label"] == number),
            *_share_right(view, test["predicted"] == number),
        )
        yield dict(zip(CLASS_COLUMNS, cells, strict=True))


def mistake_rows(view: StudyAnalysis) -> Iterator[Row]:
    test, dataset = view.test_predictions, view.dataset
    for at in view.worst_mistakes(MOST_LISTED_MISTAKES) if test else ():
        true, said = (dataset.classes[test[key][at]] for key in ("label", "predicted"))
        probability = float(test["confidence"][at]) if view.gives_probabilities else math.nan
        amounts = (round(probability, 6), round(float(test["margin"][at]), 4))
        cells = (view.name, dataset.names[test["row"][at]], true, said, *amounts)
        yield dict(zip(MISTAKE_COLUMNS, cells, strict=True))


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    # How many columns at the left hold words; the others hold numbers.
    words: int = 1
    marked: set[int] = field(default_factory=set)
    note: str = ""


def _mean_and_spread(setting: Setting, measure: str) -> str:
    values = setting.values(measure)
    if len(values) == 1 or np.isnan(values).any():
        return percent(values.mean())
    return f"{percent(setting.mean(measure))} ± {100 * values.std(ddof=1):.1f}"


def settings_table(view: StudyAnalysis) -> Table:
    selected, metric = view.selected, view.protocol.metric
    shown, notes = view.settings, []
    if len(shown) > MOST_ROWS:
        ranked = sorted(
            shown,
            key=lambda one: (
                one is not view.chosen,
                one.id not in selected,
                np.nan_to_num(one.mean(f"validation_{metric}"), nan=2),
            ),
        )
        shown = [one for one in shown if one in ranked[:MOST_ROWS]]
        notes.append(f"The best {MOST_ROWS} of {len(ranked)} settings; trials.csv has them all.")
    keys = list(view.swept or ["weight_decay"])
    splits = SPLITS[:2] if view.nested else SPLITS
    sparse = any(one.recipe.l1 for one in shown)
    rows = []
    for one in shown:
        statuses = {result.status for result in one.results} - {"finished"}
        statuses |= {"diverged"} if one.id in view.barred else set()
        statuses |= {"chosen"} if one.id in selected else set()
        row = [one.recipe.format_value(key) for key in keys]
        row[-1] += f" ({', '.join(sorted(statuses))})" if statuses else ""
        row += [_mean_and_spread(one, f"{side}_{metric}") for side in splits]
        row += [formatting.number(math.nan if one.diverged else one.validation.loss)]
        row += [formatting.number(one.mean("weight_norm"))]
        rows.append(row + ([percent(one.mean("sparsity"))] if sparse else []))
    if (trials := len(shown[0].results)) > 1:
        notes.append(f"Means of {trials} trials a setting, ± their standard deviation in points.")
    notes.append("The weight norm is the length of all the penalised weights as one vector.")
    header = [
        *keys,
        *(f"{side} {view.metric_words}" for side in splits),
        "validation " + view.loss_measure.replace("_", " "),
    ]
    header += ["weight norm", "zero weights"] if sparse else ["weight norm"]
    marked = {position for position, one in enumerate(shown) if one.id in selected}
    return Table(header, rows, len(keys), marked, " ".join(notes))


def classes_table(view: StudyAnalysis, most: int = MOST_ROWS) -> Table:
    """The hardest first."""
    rows, note = sorted(class_rows(view), key=lambda row: -np.nan_to_num(row["error"])), ""
    if len(rows) > most:
        note = f"These are the hardest {most} of {len(rows):,} classes."
        rows = rows[:most]

    def with_interval(row: Row, name: str) -> str:
        reach = f" ({percent(row[f'{name}_low'])} to {percent(row[f'{name}_high'])})"
        return percent(row[name]) + reach * (not math.isnan(row[name]))

    cells = [
        [
            *(row["class"], row["most_taken_for"], f"{row['test_images']:,}"),
            *(with_interval(row, name) for name in ("recall", "precision")),
        ]
        for row in rows
    ]
    meaning = (
        "Recall is the share of a class's images that are found, and precision the share of such "
        "answers that are right. Each has its 95% interval."
    )
    header = ["class", "most often taken for", "images", "recall", "precision"]
    worst = {0} if rows and rows[0]["mistakes"] else set()
    if worst:
        note = f"The worst class is in bold. {note}"
    return Table(header, cells, 2, worst, f"{meaning} {note}".strip())
