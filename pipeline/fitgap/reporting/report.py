"""Writes everything under reports/."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fitgap.analysis.claim import Claim
from fitgap.analysis.cures import DOUBTFUL
from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.summary import ProjectSummary, StudySummary
from fitgap.analysis.uncertainty import Estimate
from fitgap.config.params import BEST, Params, SplitConfig
from fitgap.data.leaks import Copies
from fitgap.data.splitting import Splits
from fitgap.reporting import (
    comparison,
    corrections,
    cures,
    leaks,
    siblings,
    summary,
    tables,
    verdict,
)
from fitgap.reporting import labels as labelling
from fitgap.reporting.figures import style
from fitgap.reporting.galleries import ThumbnailCache
from fitgap.reporting.labels import Labels
from fitgap.reporting.operating import Operating
from fitgap.reporting.page import Judged, described
from fitgap.reporting.pages import write_pages
from fitgap.results import StudyResults
from fitgap.utils.escaping import markdown_text, write_csv
from fitgap.utils.files import write_json

# Of verdicts.json.
FORMAT_VERSION = 1


def _write_tables(views: Sequence[StudyAnalysis], labels: Labels | None, folder: Path) -> None:
    write_csv(folder / "labels.csv", labelling.COLUMNS, labels.table() if labels else [])
    write_csv(folder / "siblings.csv", siblings.COLUMNS, siblings.rows(views[0]))
    write_csv(folder / "leaks.csv", leaks.COLUMNS, leaks.rows(views[0].copies, views[0].splits))
    for name, of_cures in (("trials.csv", False), ("cure-trials.csv", True)):
        if trials := tables.trial_rows(views, of_cures):
            write_csv(folder / name, list(trials[0]), trials)
    by_class = [row for view in views for row in tables.class_rows(view)]
    write_csv(folder / "classes.csv", tables.CLASS_COLUMNS, by_class)
    mistakes = [row for view in views for row in tables.mistake_rows(view)]
    write_csv(folder / "mistakes.csv", tables.MISTAKE_COLUMNS, mistakes)


def _write_cures(studies: Sequence[Judged], folder: Path) -> None:
    rows = [row for one in studies for row in cures.rows(one.view, one.verdict.evidence)]
    write_csv(folder / "cures.csv", cures.COLUMNS, rows)
    for view in (one.view for one in studies if DOUBTFUL in one.view.cured):
        dropped = {view.dataset.names[row]: "" for row in cures.left_out(view)}
        # With the user's own decisions, since it takes the place of their file.
        decided = [{"path": at, "label": to} for at, to in (dropped | view.dataset.decided).items()]
        write_csv(folder / cures.doubtful_file(view), ("path", "label"), decided)


def _stored_verdict(view: StudyAnalysis, judged: verdict.Verdict) -> dict[str, Any]:
    return {
        "headline": judged.headline,
        "kind": judged.kind,
        "metric": view.protocol.metric,
        "markdown": "\n\n".join(map(markdown_text, judged.paragraphs())),
        "claim": judged.claim_in_words,
        "next": judged.next_step and vars(judged.next_step),
        "paragraphs": judged.paragraphs(),
        "findings": [vars(finding) for finding in judged.findings],
        "selected": sorted(view.selected),
        "delivered": view.delivered and view.delivered.trial.id,
        "by_decay": tables.by_decay(view),
        "cured": {name: setting.id for name, setting in view.cured.items()},
    }


def _judged(view: StudyAnalysis, told: verdict.Verdict, params: Params | None) -> Judged:
    further = leaks.restated(view, view.copies) | siblings.worth(view)
    further |= corrections.uncorrected(view, params.split if params else SplitConfig())
    # A lesson's report has no model to put to work.
    if params and (view.dataset.is_user_data or params.data.positive or view.protocol.calibrate):
        operating = Operating(view, params.data.recall)
        return Judged(view, told, further | operating.metrics(), operating)
    return Judged(view, told, further, None)


def write_report(
    folder: Path,
    studies: Sequence[StudyResults],
    copies: Copies,
    splits: Splits,
    params: Params | None = None,
) -> list[StudyAnalysis]:
    dataset, data = copies.dataset, params.data if params else None
    folder.mkdir(parents=True, exist_ok=True)
    positive = data.positive if data else None
    views = [StudyAnalysis(one, dataset, splits, copies, positive) for one in studies]
    judged = [_judged(*pair, params) for pair in zip(views, verdict.judge_all(views), strict=True)]
    among = views if params and params.deliver == BEST else views[:1]
    lead, labels = comparison.best(among), Labels.judged_by_the_best(views)
    _write_tables(views, labels, folder)
    _write_cures(judged, folder)

    named = {"positive_class": dataset.classes[lead.positive]} if len(dataset.classes) == 2 else {}
    metrics = {one.view.name: one.view.metrics | one.further | named for one in judged}
    write_json(folder / "metrics.json", metrics)
    verdicts = {one.view.name: _stored_verdict(one.view, one.verdict) for one in judged}
    write_json(folder / "verdicts.json", {"format_version": FORMAT_VERSION, "studies": verdicts})
    cautions = summary.cautions(views, lead, judged[views.index(lead)].further, labels, among)
    write_json(folder / "summary.json", summary.stored(lead, cautions, among))

    with style.house_style(dataset.classes), ThumbnailCache(folder, dataset, data) as darkroom:
        write_pages(folder, described(judged, lead, len(among) > 1, cautions, labels, darkroom))
    return views


def summarize(
    studies: Sequence[StudyResults], copies: Copies, splits: Splits, params: Params
) -> ProjectSummary:
    dataset = copies.dataset
    views = [StudyAnalysis(one, dataset, splits, copies, params.data.positive) for one in studies]
    judged = [_judged(*pair, params) for pair in zip(views, verdict.judge_all(views), strict=True)]
    among = views if params.deliver == BEST else views[:1]
    lead, labels = comparison.best(among), Labels.judged_by_the_best(views)
    named = {"positive_class": dataset.classes[lead.positive]} if len(dataset.classes) == 2 else {}
    cautions = summary.cautions(views, lead, judged[views.index(lead)].further, labels, among)
    summaries = {}
    for one in judged:
        view, metric, claim = one.view, one.view.protocol.metric, None
        if view.claimed_predictions:
            error = Estimate(*(view.metrics[f"claimed_error{e}"] for e in ("", "_low", "_high")))
            images = len(view.claimed_predictions["row"])
            claim = Claim(metric, error, images, view.nested, view.left_out)
        records = [view.metrics | one.further | named, _stored_verdict(view, one.verdict)]
        summaries[view.name] = StudySummary(
            view.name,
            metric,
            claim,
            view.metrics[f"train_{metric}"],
            view.chosen.validation.mistakes.error if view.chosen else math.nan,
            view.delivered.recipe.weight_decay if view.delivered else None,
            view.delivered.trial.id if view.delivered else None,
            tuple(sorted(view.selected)),
            {name: setting.id for name, setting in view.cured.items()},
            *json.loads(json.dumps(records), parse_constant=lambda _: None),
        )
    names = tuple(view.name for view in among)
    return ProjectSummary(summaries, lead.name, names, [(c.kind, c.text) for c in cautions])
