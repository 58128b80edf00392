"""Writes everything under reports/."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fitgap.data import splitting
from fitgap.data.leaks import Copies
from fitgap.data.splitting import Sides
from fitgap.project.files import write_json
from fitgap.reporting import figures, leaks, notes, tables, verdict
from fitgap.reporting.figures import sheets, style
from fitgap.reporting.figures.studies import overview, studies_compared
from fitgap.reporting.pages import write_pages
from fitgap.reporting.study import StudyView
from fitgap.results import StudyResults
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


def _study_page(view: StudyView, restated: dict[str, float], reports: Path) -> dict[str, Any]:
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
        "test_results": notes.test_results(view) + leaks.restated_in_words(view, restated),
        "classes": tables.classes_table(view),
    }


def _write_tables(views: Sequence[StudyView], folder: Path) -> None:
    trials = tables.trial_rows(views)
    write_csv(folder / "trials.csv", list(trials[0]), trials)
    by_class = [row for view in views for row in tables.class_rows(view)]
    write_csv(folder / "classes.csv", tables.CLASS_COLUMNS, by_class)
    mistakes = [row for view in views for row in tables.mistake_rows(view)]
    write_csv(folder / "mistakes.csv", tables.MISTAKE_COLUMNS, mistakes)


def _summary(view: StudyView, judged: verdict.Verdict) -> dict[str, Any]:
    return {
        "headline": judged.headline,
        "metric": view.protocol.metric,
        "markdown": "\n\n".join(map(markdown_text, judged.paragraphs())),
        "findings": [vars(finding) for finding in judged.findings],
        "selected": sorted(view.selected),
        "delivered": view.delivered and view.delivered.trial.id,
    }


def write_report(
    folder: Path, studies: Sequence[StudyResults], copies: Copies, sides: Sides
) -> list[StudyView]:
    dataset = copies.dataset
    folder.mkdir(parents=True, exist_ok=True)
    views = [StudyView(stored, dataset, sides) for stored in studies]
    _write_tables(views, folder)
    write_csv(folder / "leaks.csv", leaks.COLUMNS, leaks.rows(copies, sides))
    restated = {view.name: leaks.restated(view, copies) for view in views}
    write_json(
        folder / "metrics.json", {one.name: one.metrics | restated[one.name] for one in views}
    )
    with style.house_style([*dataset.classes, *dataset.names]):
        pages = [_study_page(view, restated[view.name], folder) for view in views]
        drawings = itertools.chain(
            sheets.samples(dataset, sides), sheets.copies_found(copies, sides)
        )
        pictures = (
            [_saved(drawing, folder, "figures") for drawing in drawings]
            if dataset.is_images
            else []
        )
        summary = _saved(overview(views), folder, "figures")
        compared = _saved(studies_compared(views), folder, "figures")
    summaries = {
        view.name: _summary(view, page["verdict"]) for view, page in zip(views, pages, strict=True)
    }
    write_json(folder / "verdicts.json", {"format_version": FORMAT_VERSION, "studies": summaries})
    pairs = tables.Table(
        ["studies", "test errors", "paired test"], verdict.between_studies(views), 3
    )
    warnings = [caution.text for caution in dataset.cautions]
    warnings += splitting.warnings(splitting.summarise(dataset, sides))
    if leaks.are_alarming(copies, sides):
        warnings += copies.warnings(sides)
        for view in views:
            told = leaks.restated_in_words(view, restated[view.name])
            warnings += [f"{view.name}: {sentence}" for sentence in told]
    page = {
        "title": dataset.title,
        "data": notes.data(dataset, sides),
        "digest": dataset.digest,
        "warnings": warnings,
        "data_notes": leaks.data_notes(copies, sides),
        "data_figures": pictures,
        "studies": pages,
        "overview": summary,
        "compared": compared,
        "pairs": pairs,
        "assumptions": notes.assumptions(dataset, sides),
    }
    write_pages(folder, page)
    return views
