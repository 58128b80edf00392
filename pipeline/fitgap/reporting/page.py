"""The report's two pages, report.html and README.md.

`Page` holds all that they say, and the templates lay it out in the order of a reader's questions.
"""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.summary import ProjectAnalysis
from fitgap.data.sources.collection import normalize_name
from fitgap.reporting import cautions, figures, notes, tables
from fitgap.reporting.figures import SavedFigure
from fitgap.reporting.findings import FindingText
from fitgap.reporting.galleries import Gallery, ThumbnailCache, pick_varied
from fitgap.reporting.tables import Table
from fitgap.reporting.verdict import (
    BASELINE_KEYS,
    CAUTION_KEYS,
    CURE_KEYS,
    DECAY_KEYS,
    FIT_KEYS,
    MORE_DATA_KEYS,
    VerdictText,
    describe_untried_cures,
    describe_verdict,
)
from fitgap.utils.escaping import Verbatim, markdown_code, markdown_text
from fitgap.utils.files import write_text
from fitgap.utils.formatting import count

# The main part of the page is about the delivered study. The others are folded away below it.
MAX_CLASSES_IN_MAIN_PART = 10
MAX_FOLDED_MISTAKES = 8
MAX_GALLERY_PHOTOS = 96
MIN_DOUBTFUL_PHOTOS = 12
MAX_LEAK_PAIRS = 6
MAX_SIBLING_SETS = 4
MAX_PHOTOS_PER_SET = 5


@dataclass(frozen=True)
class StudySection:
    """What the page says about one study."""

    name: str
    verdict: VerdictText
    # The verdict's findings, by where they are shown.
    fit_findings: list[FindingText]
    baseline_advice: list[FindingText]
    caution_findings: list[FindingText]
    other_findings: list[FindingText]

    recipe: str
    method: list[str]
    settings: Table
    sweep_figures: list[SavedFigure]
    # The remaining figures about training, by the title of their section.
    other_figures: dict[str, list[SavedFigure]]

    cures_tried: bool
    untried_cures: list[str]
    cure_figures: list[SavedFigure]
    curve_figures: list[SavedFigure]

    test_results: list[str]
    test_figures: list[SavedFigure]
    confusion: str
    classes: Table
    mistakes: Gallery
    detection: str | None
    deferrals: Table


@dataclass(frozen=True)
class Page:
    """The templates' variables."""

    title: str
    data: str
    data_digest: str
    # The delivered study comes first.
    studies: list[StudySection]
    delivery: str
    cautions: list[str]
    passed_checks: list[str]
    overview_figure: SavedFigure
    # The study whose cures the main part shows.
    cures_study: StudySection
    doubtful_labels: Gallery | None
    label_notes: list[str]
    # For report.js: the classes, and the corrections that the user has made so far.
    corrections: dict[str, Any]

    validation_pairs: Table
    test_pairs: Table
    comparison_figure: SavedFigure
    data_notes: list[str]
    data_figures: list[SavedFigure]
    data_galleries: list[Gallery]
    assumptions: list[str]


def write_pages(folder: Path, project: ProjectAnalysis) -> None:
    """Draw the figures, and write both pages into the reports folder."""
    with (
        figures.style.figure_style(project.dataset.classes),
        ThumbnailCache(project.dataset, project.params.data) as thumbnails,
    ):
        page = _build_page(project, folder, thumbnails)
    _render(page, folder, thumbnails.files)


def _render(page: Page, folder: Path, photos: dict[str, bytes]) -> None:
    def to_data_url(path: str) -> str:
        subtype = path.rpartition(".")[2].replace("svg", "svg+xml")
        content = photos.get(path) or (folder / path).read_bytes()
        return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"

    def save_photo(path: str) -> Verbatim:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(photos[path])
        return Verbatim(path)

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
    write_text(folder / "report.html", html.get_template("report.html.jinja").render(vars(page)))

    # The Markdown page links to its images, and escapes all text that is not marked verbatim.
    markdown = jinja2.Environment(finalize=markdown_text, **options)
    markdown.filters.update(verbatim=Verbatim, code=markdown_code, save_photo=save_photo)
    write_text(folder / "README.md", markdown.get_template("README.md.jinja").render(vars(page)))


def _build_page(project: ProjectAnalysis, folder: Path, thumbnails: ThumbnailCache) -> Page:
    summary, dataset = project.summary, project.dataset
    analyses = list(project.studies.values())
    project_figures = figures.save_project_figures(analyses, folder)
    others = [analysis for analysis in analyses if analysis is not project.delivered]
    sections = [
        _build_section(project, analysis, folder, thumbnails)
        for analysis in (project.delivered, *others)
    ]
    all_have_folds = all(analysis.protocol.folds for analysis in analyses)
    all_cautions = cautions.list_cautions(summary)
    labels = summary.data.labels
    return Page(
        title=dataset.title,
        data=notes.describe_data(dataset, project.splits, all_have_folds),
        data_digest=dataset.digest,
        studies=sections,
        delivery=notes.describe_delivery(summary),
        cautions=[caution.text for caution in all_cautions],
        passed_checks=cautions.list_passed_checks(summary.data, all_cautions),
        overview_figure=project_figures.overview,
        cures_study=next((section for section in sections if section.cures_tried), sections[0]),
        doubtful_labels=_doubtful_gallery(project, thumbnails),
        label_notes=cautions.describe_label_check(labels) if labels else [],
        corrections={"classes": dataset.classes, "decided": list(dataset.corrections.items())},
        validation_pairs=tables.pairs_table(summary.validation_pairs, "validation"),
        test_pairs=tables.pairs_table(summary.test_pairs, "test"),
        comparison_figure=project_figures.comparison,
        data_notes=notes.list_data_notes(dataset, summary.data),
        data_figures=project_figures.samples,
        data_galleries=_data_galleries(project, thumbnails),
        assumptions=notes.list_assumptions(project.delivered, len(summary.chosen_among) > 1),
    )


def _build_section(
    project: ProjectAnalysis, analysis: StudyAnalysis, folder: Path, thumbnails: ThumbnailCache
) -> StudySection:
    name = analysis.name
    study, evidence = project.summary.studies[name], project.evidence[name]
    performance, verdict = study.performance, describe_verdict(study)

    main_keys: tuple[str, ...] = FIT_KEYS + DECAY_KEYS + MORE_DATA_KEYS + CURE_KEYS
    if analysis is project.delivered:
        main_keys += CAUTION_KEYS
        max_classes, max_mistakes = MAX_CLASSES_IN_MAIN_PART, MAX_GALLERY_PHOTOS
    else:
        max_classes, max_mistakes = tables.MAX_ROWS, MAX_FOLDED_MISTAKES
    # Where cures were tried they are the next step, but too few images need a remedy too.
    baseline_advice = [
        finding
        for finding in verdict.with_keys(BASELINE_KEYS)
        if finding.change and finding != verdict.next_step
    ]

    study_figures = figures.save_study_figures(analysis, folder)
    sweep_figures = study_figures.pop(figures.SWEEP_SECTION, [])
    test_figures = study_figures.pop(figures.TEST_SECTION, [])
    cure_figures, curve_figures = [], []
    if evidence:
        cure_figures = figures.save_cure_figures(evidence, name, folder)
    if evidence and verdict.more_data:
        curve_figures = figures.save_learning_curve(evidence, name, folder)

    detection = None
    if performance and performance.detection and study.positive_class is not None:
        detection = notes.describe_detection(performance.detection, study.positive_class)
    return StudySection(
        name=name,
        verdict=verdict,
        fit_findings=verdict.with_keys(FIT_KEYS + DECAY_KEYS),
        baseline_advice=baseline_advice,
        caution_findings=verdict.with_keys(CAUTION_KEYS),
        other_findings=[finding for finding in verdict.findings if finding.key not in main_keys],
        recipe=notes.describe_recipe(analysis),
        method=notes.describe_method(analysis),
        settings=tables.settings_table(analysis),
        sweep_figures=sweep_figures,
        other_figures={title: saved for title, saved in study_figures.items() if saved},
        cures_tried=evidence is not None and evidence.cures_tried,
        untried_cures=describe_untried_cures(study.untried, project.has_encoder),
        cure_figures=cure_figures,
        curve_figures=curve_figures,
        test_results=notes.describe_test_results(analysis, study),
        test_figures=test_figures,
        confusion=notes.describe_confusion(analysis) if performance else "",
        classes=tables.classes_table(performance.classes if performance else (), max_classes),
        mistakes=_mistakes_gallery(analysis, thumbnails, max_mistakes),
        detection=detection,
        deferrals=tables.deferral_table(
            performance.deferrals if performance else (), study.metric_name
        ),
    )


# Galleries


def _caption_label(analysis: StudyAnalysis, row: int) -> str:
    """Return an image's label and split. Under nested cross-validation it has no fixed split."""
    label = analysis.dataset.classes[analysis.dataset.labels[row]]
    return label if analysis.nested else f"{label} ({analysis.split_names[row]})"


def _mistakes_gallery(
    analysis: StudyAnalysis, thumbnails: ThumbnailCache, max_photos: int
) -> Gallery:
    test, dataset, mistakes = analysis.test_predictions, analysis.dataset, analysis.mistake_order
    photos = []
    if dataset.is_images and len(mistakes):
        for index in mistakes[pick_varied(dataset, test["row"][mistakes], max_photos)]:
            predicted = dataset.classes[test["predicted"][index]]
            caption = f"{dataset.classes[test['label'][index]]}, taken for {predicted}"
            if analysis.gives_probabilities:
                caption += f" ({test['confidence'][index]:.0%} sure)"
            photos.append(thumbnails.add(int(test["row"][index]), caption, predicted))
    note = (
        f"Of {count(len(mistakes), 'mistake')}, each class's most confident come first, and no two "
        "show the same thing. Some may only have the wrong label."
    )
    return Gallery(f"Mistakes of {analysis.name}", photos, note)


def _doubtful_gallery(project: ProjectAnalysis, thumbnails: ThumbnailCache) -> Gallery | None:
    """Show the flagged labels or, if those are few, the most doubtful ones."""
    dataset, check = project.dataset, project.label_check
    if check is None:
        return None
    issues = check.issues
    undecided = []
    for index in check.order:
        row = check.rows[index]
        is_disputed = issues.suggested[index] != dataset.labels[row]
        if is_disputed and normalize_name(dataset.names[row]) not in dataset.corrections:
            undecided.append(index)
    candidates = np.array(undecided[: max(MIN_DOUBTFUL_PHOTOS, check.summary.flagged)], int)
    shown = candidates[pick_varied(dataset, check.rows[candidates], MAX_GALLERY_PHOTOS)]

    photos = []
    for index in sorted(shown, key=lambda index: -issues.doubt[index]):
        row, suggested = check.rows[index], dataset.classes[issues.suggested[index]]
        caption = (
            f"Labelled {_caption_label(project.delivered, row)}, looks like {suggested} "
            f"(doubt {issues.doubt[index]:.0%})"
        )
        photos.append(thumbnails.add(row, caption, suggested))
    return Gallery("The most doubtful labels", photos)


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
        galleries.append(Gallery(f"Set {number}: {count(len(rows), 'image')}", photos))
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
    return Gallery("Copies", photos)
