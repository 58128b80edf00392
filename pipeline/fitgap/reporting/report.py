"""Writes everything under reports/."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fitgap.data import splitting
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import Sides
from fitgap.files import write_json
from fitgap.reporting import figures, notes, tables, verdict
from fitgap.reporting.figures import style
from fitgap.reporting.figures.studies import overview, studies_compared
from fitgap.reporting.pages import markdown_text, write_pages
from fitgap.reporting.study import StudyView
from fitgap.results import FORMAT_VERSION, StudyResults


@dataclass(frozen=True)
class Picture:
    """A saved figure, as a page refers to it."""

    path: str
    title: str
    caption: str
    wide: bool


def _saved(plate: style.Plate, reports: Path, folder: str) -> Picture:
    plate.save(reports / folder)
    figure = plate.figure
    title = figure.get_suptitle() or plate.caption
    wide = figure.get_figwidth() > 1.2 * style.SIZE[0]
    return Picture(f"{folder}/{plate.name}.svg", title, plate.caption, wide)


def _study_page(view: StudyView, reports: Path) -> dict[str, Any]:
    sections: dict[str, list[Picture]] = {}
    for section, plate in figures.study_figures(view):
        sections.setdefault(section, []).append(_saved(plate, reports, f"figures/{view.name}"))
    return {
        "name": view.name,
        "verdict": verdict.judge(view),
        "recipe": notes.recipe(view),
        "method": notes.method(view),
        "settings": tables.settings_table(view),
        "sweep_figures": sections.pop(figures.SWEEP, []),
        "test_figures": sections.pop(figures.TEST, []),
        "sections": sections,
        "test_results": notes.test_results(view),
        "classes": tables.classes_table(view),
    }


def _write_tables(views: Sequence[StudyView], folder: Path) -> None:
    trials = tables.trial_rows(views)
    tables.write_csv(folder / "trials.csv", list(trials[0]), trials)
    by_class = [row for view in views for row in tables.class_rows(view)]
    tables.write_csv(folder / "classes.csv", tables.CLASS_COLUMNS, by_class)
    mistakes = [row for view in views for row in tables.mistake_rows(view)]
    tables.write_csv(folder / "mistakes.csv", tables.MISTAKE_COLUMNS, mistakes)
    write_json(folder / "metrics.json", {view.name: view.metrics for view in views})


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
    folder: Path, studies: Sequence[StudyResults], dataset: Dataset, sides: Sides
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    views = [StudyView(stored, dataset, sides) for stored in studies]
    _write_tables(views, folder)
    with style.house_style([*dataset.classes, *dataset.names]):
        pages = [_study_page(view, folder) for view in views]
        summary = _saved(overview(views), folder, "figures")
        compared = _saved(studies_compared(views), folder, "figures")
    summaries = {
        view.name: _summary(view, page["verdict"]) for view, page in zip(views, pages, strict=True)
    }
    write_json(folder / "verdicts.json", {"format_version": FORMAT_VERSION, "studies": summaries})
    pairs = tables.Table(
        ["studies", "test errors", "paired test"], verdict.between_studies(views), 3
    )
    page = {
        "title": dataset.title,
        "data": notes.data(dataset, sides),
        "digest": dataset.digest,
        "warnings": splitting.warnings(splitting.summarise(dataset, sides)),
        "studies": pages,
        "overview": summary,
        "compared": compared,
        "pairs": pairs,
        "assumptions": notes.assumptions(dataset, sides),
    }
    write_pages(folder, page)
