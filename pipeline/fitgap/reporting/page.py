"""The report's two pages, report.html and README.md.

`Page` holds all that they say, and the templates lay it out in the order of a reader's questions.
"""

import base64
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from fitgap.analysis.examples import pick_varied
from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.summary import ProjectAnalysis
from fitgap.data.sources import NAMED_SOURCES
from fitgap.data.sources.collection import normalize_name
from fitgap.reporting import cautions, figures, notes, tables
from fitgap.reporting.figures import SavedFigure
from fitgap.reporting.figures.style import figure_style
from fitgap.reporting.findings import FindingText
from fitgap.reporting.galleries import Gallery, ThumbnailCache
from fitgap.reporting.heatmaps import heatmap_galleries
from fitgap.reporting.sentences import say
from fitgap.reporting.slices import SlicesText, describe_slices
from fitgap.reporting.tables import Table
from fitgap.reporting.verdict import (
    CAUTION_KEYS,
    MORE_DATA_KEYS,
    VerdictText,
    describe_untried_cures,
    describe_verdict,
)
from fitgap.utils import git
from fitgap.utils.console import progress
from fitgap.utils.escaping import Verbatim, markdown_code, markdown_text
from fitgap.utils.files import write_text

# The files that show the data's pixels. A linear model's weights are a weighted sum of the images.
FILES_WITH_IMAGES = (
    "/report.html",
    "/figures/photos/",
    "/figures/images.*",
    "/figures/*/weights.*",
)

# The main part of the page is about the delivered study. The others are folded away below it.
MAX_CLASSES_IN_MAIN_PART = 10
MAX_MAIN_STUDIES = 4
MAX_FOLDED_MISTAKES = 8
MAX_GALLERY_PHOTOS = 96
MAX_UNFLAGGED_PHOTOS = 12
MAX_LEAK_PAIRS = 6
MAX_SIBLING_SETS = 4
MAX_PHOTOS_PER_SET = 5


@dataclass(frozen=True)
class StudySection:
    """What the page says about one study."""

    name: str
    model: str
    verdict: VerdictText
    # Whether the page's main part has its verdict and its main figure, or only `brief`.
    in_main_part: bool
    brief: str
    # The findings that neither the verdict nor a figure gives.
    caution_findings: list[FindingText]
    other_findings: list[FindingText]

    recipe: str
    method: str
    settings: Table
    main_figure: SavedFigure | None
    sweep_figures: list[SavedFigure]
    # The remaining figures about training, by the title of their section.
    other_figures: dict[str, list[SavedFigure]]

    untried_cures: list[str]
    # What each cure did, and what more images would do.
    cure_figures: list[SavedFigure]

    test_results: list[str]
    test_figures: list[SavedFigure]
    failures: str
    classes: Table
    mistakes: Gallery
    heatmaps: list[Gallery]
    # Only with two classes.
    detection: Table | None
    deferrals: Table | None


@dataclass(frozen=True)
class Page:
    """The templates' variables."""

    # Whether the reader called fitgap.study, and so has no DVC project.
    in_python: bool
    # Whether the images are the user's own, which git ignores, and not a public data set.
    is_private: bool
    title: str
    data: str
    terms: str
    data_digest: str
    # The delivered study comes first.
    studies: list[StudySection]
    delivery: str
    larger_images: str
    cautions: list[str]
    passed_checks: list[str]
    slices: SlicesText | None
    doubtful_labels: Gallery | None
    # For report.js: the classes, the data's digest, and the user's corrections so far.
    corrections: dict[str, Any]

    costs: Table | None
    pairs: Table
    comparison_figure: SavedFigure
    data_notes: list[str]
    data_figures: list[SavedFigure]
    data_galleries: list[Gallery]
    assumptions: list[str]


def write_pages(folder: Path, project: ProjectAnalysis, in_python: bool = False) -> None:
    """Draw the figures, and write both pages into the reports folder."""
    if _is_private(project):
        git.ignore(folder, *FILES_WITH_IMAGES)
    with (
        figure_style(project.dataset.classes),
        ThumbnailCache(project.dataset, project.params.data) as thumbnails,
    ):
        page = _build_page(project, folder, thumbnails, in_python)
    _render(page, folder, thumbnails.files)


def _is_private(project: ProjectAnalysis) -> bool:
    return project.params.data.source not in NAMED_SOURCES


def _render(page: Page, folder: Path, photos: dict[str, bytes]) -> None:
    def to_data_url(path: str) -> str:
        subtype = path.rpartition(".")[2].replace("svg", "svg+xml")
        content = photos.get(path) or (folder / path).read_bytes()
        return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"

    def save_photo(path: str) -> Verbatim:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(photos[path])
        return Verbatim(path)

    variables = vars(page) | {"say": say}
    options: dict[str, Any] = {
        "loader": jinja2.PackageLoader("fitgap.reporting"),
        "undefined": jinja2.StrictUndefined,
        "trim_blocks": True,
        "lstrip_blocks": True,
        "keep_trailing_newline": True,
    }
    # The HTML page is one file that embeds every image.
    html = jinja2.Environment(autoescape=True, **options)
    html.filters["data_url"] = to_data_url
    write_text(folder / "report.html", html.get_template("report.html.jinja").render(variables))

    # The Markdown page links to its images, and escapes all text that is not marked verbatim.
    markdown = jinja2.Environment(finalize=markdown_text, **options)
    markdown.filters.update(verbatim=Verbatim, code=markdown_code, save_photo=save_photo)
    write_text(folder / "README.md", markdown.get_template("README.md.jinja").render(variables))


def _build_page(
    project: ProjectAnalysis, folder: Path, thumbnails: ThumbnailCache, in_python: bool
) -> Page:
    summary, dataset = project.summary, project.dataset
    analyses = list(project.studies.values())
    others = [analysis for analysis in analyses if analysis is not project.delivered]
    delivered_first = [project.delivered, *others]
    # Studies that only competed with the delivered one are folded away whole.
    competed = len(summary.chosen_among) > 1
    main_studies = 1 if competed else MAX_MAIN_STUDIES
    sections = []
    with progress("Drawing the report", 1 + len(analyses), "parts") as advance:
        project_figures = figures.save_project_figures(delivered_first, folder)
        for index, analysis in enumerate(delivered_first):
            advance(1 + index)
            in_main_part = index < main_studies
            section = _build_section(project, analysis, folder, thumbnails, in_main_part, in_python)
            sections.append(_abridge(section) if competed and index else section)
    warnings, passed_checks = cautions.sort_checks(summary)
    return Page(
        in_python=in_python,
        is_private=_is_private(project),
        title=dataset.title,
        data=notes.describe_data(delivered_first),
        terms=say(
            "page.terms",
            balanced=any(analysis.balanced for analysis in analyses),
            in_python=in_python,
        ),
        data_digest=dataset.digest,
        studies=sections,
        delivery=notes.describe_delivery(summary, in_python),
        larger_images=notes.describe_larger_images(project.delivered),
        cautions=warnings,
        passed_checks=passed_checks,
        slices=describe_slices(summary.slices),
        doubtful_labels=_doubtful_gallery(project, thumbnails),
        corrections={
            "classes": dataset.classes,
            "decided": list(dataset.corrections.items()),
            "digest": dataset.digest,
        },
        costs=tables.costs_table(summary),
        pairs=tables.pairs_table(summary),
        comparison_figure=project_figures.comparison,
        data_notes=notes.list_data_notes(dataset, summary.data),
        data_figures=project_figures.samples,
        data_galleries=_data_galleries(project, thumbnails),
        assumptions=notes.list_assumptions(project.delivered),
    )


def _build_section(
    project: ProjectAnalysis,
    analysis: StudyAnalysis,
    folder: Path,
    thumbnails: ThumbnailCache,
    in_main_part: bool,
    in_python: bool,
) -> StudySection:
    name = analysis.name
    study, evidence = project.summary.studies[name], project.evidence[name]
    performance, verdict = study.performance, describe_verdict(study, in_python)

    if analysis is project.delivered:
        max_classes, max_mistakes = MAX_CLASSES_IN_MAIN_PART, MAX_GALLERY_PHOTOS
    else:
        max_classes, max_mistakes = tables.MAX_ROWS, MAX_FOLDED_MISTAKES

    study_figures = figures.save_study_figures(analysis, folder)
    sweep_figures = study_figures.pop(figures.SWEEP_SECTION, [])
    main_figure = sweep_figures.pop(0) if in_main_part and sweep_figures else None
    test_figures = study_figures.pop(figures.TEST_SECTION, [])
    cure_figures, curves = [], []
    if evidence:
        cure_figures = figures.save_cure_figures(evidence, name, folder)
    if evidence and verdict.more_data:
        curves = figures.save_learning_curve(evidence, verdict.more_data, name, folder)
    # The learning curve's caption gives the finding about more data.
    shown_apart = CAUTION_KEYS + (MORE_DATA_KEYS if curves else ())
    findings = [finding for finding in verdict.findings if finding != verdict.next_step]

    failures = ""
    if performance:
        worst = analysis.worst_confusion
        failures = say("page.failures", study=name, nested=analysis.nested, worst=worst)
    return StudySection(
        name=name,
        model=notes.describe_model(analysis),
        verdict=verdict,
        in_main_part=in_main_part,
        brief=say(
            "page.other_study",
            headline=verdict.headline,
            claim=study.claim,
            metric=study.metric_name,
        ),
        caution_findings=verdict.with_keys(CAUTION_KEYS),
        other_findings=[finding for finding in findings if finding.key not in shown_apart],
        recipe=notes.describe_recipe(analysis),
        method=notes.describe_method(analysis),
        settings=tables.settings_table(analysis),
        main_figure=main_figure,
        sweep_figures=sweep_figures,
        other_figures={title: saved for title, saved in study_figures.items() if saved},
        untried_cures=describe_untried_cures(
            study.untried, project.has_encoder, verdict.next_paragraph
        ),
        cure_figures=cure_figures + curves,
        test_results=notes.describe_test_results(analysis, study),
        test_figures=test_figures,
        failures=failures,
        classes=tables.classes_table(performance.classes if performance else (), max_classes),
        mistakes=_mistakes_gallery(analysis, thumbnails, max_mistakes),
        heatmaps=heatmap_galleries(analysis, thumbnails, partial(_caption_mistake, analysis)),
        detection=tables.detection_table(study, _is_adjusted(analysis), in_python),
        deferrals=tables.deferral_table(study) if _shows_confidence(analysis) else None,
    )


def _shows_confidence(analysis: StudyAnalysis) -> bool:
    """Return whether an answer's probability says how sure the model is of it.

    With adjusted class weights, a rare class's answers have low probabilities on purpose.
    """
    return analysis.gives_probabilities and not _is_adjusted(analysis)


def _is_adjusted(analysis: StudyAnalysis) -> bool:
    return analysis.delivered is not None and analysis.delivered.recipe.class_weight == "adjusted"


def _abridge(section: StudySection) -> StudySection:
    """Keep only what shows why a study lost. Its advice would contradict the winner's."""
    return replace(
        section,
        verdict=replace(section.verdict, next_paragraph=""),
        caution_findings=[],
        other_findings=[],
        sweep_figures=section.sweep_figures[:1],
        other_figures={},
        untried_cures=[],
        test_results=[],
        detection=None,
        deferrals=None,
    )


# Galleries


def _caption_label(analysis: StudyAnalysis, row: int) -> str:
    """Return an image's label and split. Under nested cross-validation it has no fixed split."""
    label = analysis.dataset.classes[analysis.dataset.labels[row]]
    return label if analysis.nested else f"{label} ({analysis.split_names[row]})"


def _explain_names(analysis: StudyAnalysis, rows: Iterable[int]) -> str:
    """Return a sentence to append, if a validation image's name seems to give another split."""
    names, splits = analysis.dataset.names, analysis.split_names
    misleads = any(splits[row] == "validation" and names[row].startswith("train") for row in rows)
    return f" {say('page.source_names')}" if misleads and not analysis.nested else ""


def _caption_mistake(analysis: StudyAnalysis, index: int) -> str:
    test, classes = analysis.test_predictions, analysis.dataset.classes
    return say(
        "page.mistake",
        label=classes[test["label"][index]],
        predicted=classes[test["predicted"][index]],
        confidence=test["confidence"][index] if _shows_confidence(analysis) else None,
    )


def _mistakes_gallery(
    analysis: StudyAnalysis, thumbnails: ThumbnailCache, max_photos: int
) -> Gallery:
    test, dataset, mistakes = analysis.test_predictions, analysis.dataset, analysis.mistake_order
    photos = []
    if dataset.is_images and len(mistakes):
        for index in mistakes[pick_varied(dataset, test["row"][mistakes], max_photos)]:
            predicted = dataset.classes[test["predicted"][index]]
            caption = _caption_mistake(analysis, index)
            photos.append(thumbnails.add(int(test["row"][index]), caption, predicted))
    note = say("page.mistakes_note", shown=len(photos), mistakes=len(mistakes))
    return Gallery(f"Mistakes of {analysis.name}", photos, note)


def _doubtful_gallery(project: ProjectAnalysis, thumbnails: ThumbnailCache) -> Gallery | None:
    """Show the flagged labels or, if there are none, the most doubtful ones."""
    dataset, check = project.dataset, project.label_check
    if check is None:
        return None
    issues = check.issues
    undecided = []
    for index in check.order:
        row = check.rows[index]
        is_disputed = issues.suggested[index] != dataset.labels[row]
        is_decided = normalize_name(dataset.names[row]) in dataset.corrections
        if is_disputed and not is_decided:
            undecided.append(index)
    flagged = [index for index in undecided if issues.flagged[index]]
    shown = np.array(flagged or undecided[:MAX_UNFLAGGED_PHOTOS], int)
    if len(shown) > MAX_GALLERY_PHOTOS:
        shown = shown[pick_varied(dataset, check.rows[shown], MAX_GALLERY_PHOTOS)]

    photos = []
    for index in sorted(shown, key=lambda index: -issues.doubt[index]):
        row, suggested = check.rows[index], dataset.classes[issues.suggested[index]]
        caption = say(
            "page.doubtful", label=dataset.classes[dataset.labels[row]], suggested=suggested
        )
        photos.append(thumbnails.add(row, caption, suggested))
    note = say("page.doubtful_note", shown=len(photos), flagged=len(flagged), labels=check.summary)
    if not check.summary.judged_all:
        note += _explain_names(project.delivered, check.rows[shown])
    return Gallery("Labels to check", photos, note)


def _data_galleries(project: ProjectAnalysis, thumbnails: ThumbnailCache) -> list[Gallery]:
    """Show some pairs of copies, and the largest sets of siblings."""
    if not project.dataset.is_images:
        return []
    galleries = [_leaks_gallery(project, thumbnails)]
    for number, rows in enumerate(project.sibling_sets[:MAX_SIBLING_SETS], 1):
        evenly_spaced = np.unique(np.linspace(0, len(rows) - 1, MAX_PHOTOS_PER_SET).astype(int))
        photos = [
            thumbnails.add(row, _caption_label(project.delivered, row))
            for row in rows[evenly_spaced]
        ]
        note = say("page.siblings_note", images=len(rows))
        galleries.append(Gallery(f"Siblings, example {number}", photos, note))
    return galleries


def _leaks_gallery(project: ProjectAnalysis, thumbnails: ThumbnailCache) -> Gallery:
    # Take a pair of each kind in turn, so that a frequent kind does not crowd out the others.
    shown = []
    for index in range(MAX_LEAK_PAIRS):
        for (kind, _), pairs in project.leak_pairs.items():
            if index < len(pairs):
                shown.append(("two labels" if kind == "conflict" else kind, pairs[index]))
    photos = []
    for number, (kind, pair) in enumerate(shown[:MAX_LEAK_PAIRS], 1):
        for row in pair:
            caption = f"Pair {number}, {kind}: {_caption_label(project.delivered, row)}"
            photos.append(thumbnails.add(row, caption))
    rows = [row for _, pair in shown[:MAX_LEAK_PAIRS] for row in pair]
    note = say("page.copies_note") + _explain_names(project.delivered, rows)
    return Gallery("Copies", photos, note)
