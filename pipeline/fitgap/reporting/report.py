"""Writes everything under reports/."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fitgap.data.leaks import Copies
from fitgap.data.splitting import Sides
from fitgap.project.files import write_json
from fitgap.reporting import (
    comparison,
    corrections,
    figures,
    leaks,
    notes,
    siblings,
    summary,
    tables,
    verdict,
)
from fitgap.reporting import labels as labelling
from fitgap.reporting.figures import sheets, style
from fitgap.reporting.figures.studies import overview, studies_compared
from fitgap.reporting.galleries import Darkroom
from fitgap.reporting.labels import Labels
from fitgap.reporting.operating import Operating
from fitgap.reporting.pages import write_pages
from fitgap.reporting.study import StudyView
from fitgap.results import StudyResults
from fitgap.settings.params import BEST, Params, Split
from fitgap.text.markdown import markdown_text
from fitgap.text.spreadsheet import write_csv

# Of verdicts.json.
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Picture:
    """A saved figure, as a page refers to it."""

    path: str
    title: str
    caption: str
    wide: bool


def _saved(drawing: style.CaptionedFigure, reports: Path, folder: str) -> Picture:
    drawing.save(reports / folder)
    figure = drawing.figure
    title = figure.get_suptitle() or drawing.caption
    wide = figure.get_figwidth() > 1.2 * style.SIZE[0]
    return Picture(f"{folder}/{drawing.name}.svg", title, drawing.caption, wide)


def _study_page(
    view: StudyView, further: dict[str, float], operating: Operating | None, reports: Path
) -> dict[str, Any]:
    sections: dict[str, list[Picture]] = {}
    for section, drawing in figures.study_figures(view):
        sections.setdefault(section, []).append(_saved(drawing, reports, f"figures/{view.name}"))
    return {
        "name": view.name,
        "verdict": verdict.judge(view),
        "recipe": notes.recipe(view),
        "method": notes.method(view),
        "settings": tables.settings_table(view),
        "sweep_figures": sections.pop(figures.SWEEP, []),
        "test_figures": sections.pop(figures.TEST, []),
        "sections": sections,
        "test_results": [
            *notes.test_results(view),
            *leaks.restated_in_words(view, further),
            *siblings.worth_in_words(view, further),
            *corrections.in_words(view, further),
        ],
        "alarms": operating.notes() if operating else [],
        "passing_on": operating and operating.table(),
        "classes": tables.classes_table(view),
    }


def _write_tables(views: Sequence[StudyView], labels: Labels | None, folder: Path) -> None:
    write_csv(folder / "labels.csv", labelling.COLUMNS, labels.table() if labels else [])
    write_csv(folder / "siblings.csv", siblings.COLUMNS, siblings.rows(views[0]))
    write_csv(folder / "leaks.csv", leaks.COLUMNS, leaks.rows(views[0].copies, views[0].sides))
    trials = tables.trial_rows(views)
    write_csv(folder / "trials.csv", list(trials[0]), trials)
    by_class = [row for view in views for row in tables.class_rows(view)]
    write_csv(folder / "classes.csv", tables.CLASS_COLUMNS, by_class)
    mistakes = [row for view in views for row in tables.mistake_rows(view)]
    write_csv(folder / "mistakes.csv", tables.MISTAKE_COLUMNS, mistakes)


def _stored_verdict(view: StudyView, judged: verdict.Verdict) -> dict[str, Any]:
    return {
        "headline": judged.headline,
        "metric": view.protocol.metric,
        "markdown": "\n\n".join(map(markdown_text, judged.paragraphs())),
        "claim": judged.claim_in_words,
        "paragraphs": judged.paragraphs(),
        "findings": [vars(finding) for finding in judged.findings],
        "selected": sorted(view.selected),
        "delivered": view.delivered and view.delivered.trial.id,
    }


def _data_sections(lead: StudyView, labels: Labels | None, darkroom: Darkroom) -> dict[str, Any]:
    dataset, sides = lead.dataset, lead.sides
    drawings = itertools.chain(
        sheets.samples(dataset, sides), sheets.copies_found(lead.copies, sides)
    )
    return {
        "data_notes": leaks.data_notes(lead.copies, sides),
        "data_figures": [
            _saved(one, darkroom.reports, "figures")
            for one in (drawings if dataset.is_images else ())
        ],
        "sibling_notes": siblings.found_in_words(dataset),
        "sibling_sets": siblings.galleries(lead, darkroom),
        "label_notes": labels.notes() if labels else [],
        "doubtful": labels.gallery(darkroom) if labels else None,
    }


def write_report(
    folder: Path,
    studies: Sequence[StudyResults],
    copies: Copies,
    sides: Sides,
    params: Params | None = None,
) -> list[StudyView]:
    dataset = copies.dataset
    data, split = (params.data, params.split) if params else (None, Split())
    folder.mkdir(parents=True, exist_ok=True)
    views = [
        StudyView(one, dataset, sides, copies, data.positive if data else None) for one in studies
    ]
    among = views if params and params.deliver == BEST else views[:1]
    lead, labels = comparison.best(among), Labels.judged_by_the_best(views)
    _write_tables(views, labels, folder)
    further = {
        view: leaks.restated(view, copies)
        | siblings.worth(view)
        | corrections.uncorrected(view, split)
        for view in views
    }
    named = {"positive_class": dataset.classes[lead.positive]} if len(dataset.classes) == 2 else {}
    # A lesson's report has no model to put to work.
    at_work = {
        view: Operating(view, data.recall)
        for view in views
        if data and (dataset.is_users_own or data.positive or view.protocol.calibrate)
    }
    for view, operating in at_work.items():
        further[view] |= operating.metrics()
    metrics = {view.name: view.metrics | further[view] | named for view in views}
    write_json(folder / "metrics.json", metrics)
    cautions = summary.cautions(views, lead, further[lead], labels) + comparison.cautions(
        among, lead
    )
    write_json(folder / "summary.json", summary.stored(lead, cautions, among))
    with (
        style.house_style([*dataset.classes, *dataset.names]),
        Darkroom(folder, dataset, data) as darkroom,
    ):
        pages = [_study_page(view, further[view], at_work.get(view), folder) for view in views]
        page = {
            "title": dataset.title,
            "data": notes.data(dataset, sides),
            "digest": dataset.digest,
            "warnings": [caution.text for caution in cautions],
            "studies": pages,
            "best": lead.name if len(among) > 1 else None,
            "overview": _saved(overview(views), folder, "figures"),
            "compared": _saved(studies_compared(views), folder, "figures"),
            "choice": tables.Table(
                ["studies", "validation errors", "paired test"], comparison.rows(views), 3
            ),
            "pairs": tables.Table(
                ["studies", "test errors", "paired test"], verdict.between_studies(views), 3
            ),
            "assumptions": notes.assumptions(dataset, sides)
            + [comparison.CHOSEN_ON_THE_CLAIMS_IMAGES] * (lead.nested and len(among) > 1),
            **_data_sections(lead, labels, darkroom),
        }
    verdicts = {
        view.name: _stored_verdict(view, own["verdict"])
        for view, own in zip(views, pages, strict=True)
    }
    write_json(folder / "verdicts.json", {"format_version": FORMAT_VERSION, "studies": verdicts})
    write_pages(folder, page)
    return views
