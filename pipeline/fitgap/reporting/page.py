"""What the report says, in the order of the reader's questions. `pages` lays it out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fitgap.analysis.study import StudyAnalysis
from fitgap.data.dataset import Caution
from fitgap.reporting import (
    comparison,
    corrections,
    cures,
    figures,
    leaks,
    mistakes,
    notes,
    siblings,
    tables,
    verdict,
)
from fitgap.reporting.drawing import Order, Picture, drawn
from fitgap.reporting.figures import cures as cure_figures
from fitgap.reporting.figures import sheets
from fitgap.reporting.figures.studies import overview, studies_compared
from fitgap.reporting.galleries import ThumbnailCache
from fitgap.reporting.labels import Labels
from fitgap.reporting.operating import Operating

# The main part shows so many classes, and a study that is folded away so many mistakes.
HARDEST_CLASSES, FOLDED_MISTAKES = 10, 8
CURES, CURVE = "cures", "curve"


@dataclass(frozen=True)
class Judged:
    view: StudyAnalysis
    verdict: verdict.Verdict
    # Its entries of metrics.json beyond the view's own.
    further: dict[str, float]
    operating: Operating | None


def _pictures(studies: Sequence[Judged], darkroom: ThumbnailCache) -> dict[Any, list[Picture]]:
    """By a study's name and section, or by the name of a figure of the whole project."""
    views = [one.view for one in studies]
    dataset, splits = views[0].dataset, views[0].splits
    orders: list[tuple[Any, Order]] = [
        ("overview", ("figures", lambda: [overview(views)])),
        ("compared", ("figures", lambda: [studies_compared(views)])),
        ("data", ("figures", lambda: sheets.samples(dataset, splits) if dataset.is_images else ())),
    ]
    for one in studies:
        view, evidence = one.view, one.verdict.evidence
        own = [(section, partial(kind, view)) for section, kind in figures.kinds(view)]
        if evidence:
            own.append((CURES, partial(cure_figures.effects, evidence)))
        if evidence and one.verdict.about("more_data"):
            own.append((CURVE, partial(cure_figures.learning_curve, evidence)))
        orders += [((view.name, at), (f"figures/{view.name}", make)) for at, make in own]
    pictures: dict[Any, list[Picture]] = defaultdict(list)
    made = drawn([order for _, order in orders], darkroom.reports)
    for (place, _), saved in zip(orders, made, strict=True):
        pictures[place] += saved
    return pictures


def _study(
    judged: Judged, leads: bool, has_an_encoder: bool, pictures: Any, darkroom: ThumbnailCache
) -> dict[str, Any]:
    view, further, operating = judged.view, judged.further, judged.operating
    told = judged.verdict
    main = [*verdict.FIT_KEYS, "decay_", "more_data", "cure", "no_cure"]
    main += verdict.CAUTION_KEYS if leads else ()
    return {
        "name": view.name,
        "verdict": told,
        "fit": told.about(*verdict.FIT_KEYS, "decay_"),
        # Next is about the cures where they were tried, but too few images need another remedy.
        "further_advice": [
            one
            for one in told.about(*verdict.BASELINE_KEYS)
            if one.change and one != told.next_step
        ],
        "doubts": told.about(*verdict.CAUTION_KEYS),
        "other_findings": [one for one in told.findings if one not in told.about(*main)],
        "untried": cures.untried(view, has_an_encoder) if view.chosen else [],
        "treated": view.protocol.cures and bool(view.chosen),
        "recipe": notes.recipe(view),
        "method": notes.method(view),
        "settings": tables.settings_table(view),
        "cure_figures": pictures[view.name, CURES],
        "curve_figures": pictures[view.name, CURVE],
        "sweep_figures": pictures[view.name, figures.SWEEP],
        "test_figures": pictures[view.name, figures.TEST],
        "sections": {
            section: pictures[view.name, section]
            for section in figures.SECTIONS
            if section not in (figures.SWEEP, figures.TEST) and pictures[view.name, section]
        },
        "test_results": [
            *notes.test_results(view),
            *leaks.restated_in_words(view, further),
            *siblings.worth_in_words(view, further),
            *corrections.in_words(view, further),
        ],
        "alarms": operating.notes() if operating else [],
        "passing_on": operating and operating.table(),
        "classes": tables.classes_table(view, HARDEST_CLASSES if leads else tables.MOST_ROWS),
        "commonest": mistakes.commonest(view) if view.test_predictions else "",
        "mistakes": mistakes.gallery(
            view, darkroom, mistakes.MOST_SHOWN if leads else FOLDED_MISTAKES
        ),
    }


def _checks_passed(
    lead: StudyAnalysis, cautions: Sequence[Caution], labels: Labels | None
) -> list[str]:
    """What was looked for, and gave no caution."""
    dataset, kinds = lead.dataset, {caution.kind for caution in cautions}
    checks = {
        "leaks": [leaks.in_brief(lead.copies, lead.splits)] * dataset.is_images,
        "siblings": siblings.found_in_words(dataset),
        "shortcut": [notes.NO_SHORTCUT] * dataset.is_user_data,
        "labels": [labels.estimate] if labels else [],
    }
    return [line for kind, lines in checks.items() if kind not in kinds for line in lines]


def described(
    studies: Sequence[Judged],
    lead: StudyAnalysis,
    by_validation: bool,
    cautions: Sequence[Caution],
    labels: Labels | None,
    darkroom: ThumbnailCache,
) -> dict[str, Any]:
    views, dataset, splits = [one.view for one in studies], lead.dataset, lead.splits
    pictures = _pictures(studies, darkroom)
    has_an_encoder = any(one.recipe.encoder for view in views for one in view.settings)
    told = [
        _study(one, one.view is lead, has_an_encoder, pictures, darkroom)
        for one in sorted(studies, key=lambda one: one.view is not lead)
    ]
    return {
        "title": dataset.title,
        "data": notes.data(dataset, splits, all(view.protocol.folds for view in views)),
        "digest": dataset.digest,
        "which": comparison.which(views, lead, by_validation),
        "warnings": [caution.text for caution in cautions],
        "passed": _checks_passed(lead, cautions, labels),
        "studies": told,
        # The study whose cures the main part shows.
        "treated": next((one for one in told if one["treated"]), told[0]),
        "overview": pictures["overview"][0],
        "compared": pictures["compared"][0],
        "choice": tables.Table(
            ["studies", "validation errors", "paired test"], comparison.rows(views), 3
        ),
        "pairs": tables.Table(
            ["studies", "test errors", "paired test"], verdict.between_studies(views), 3
        ),
        "assumptions": notes.assumptions(dataset, splits)
        + [comparison.CHOSEN_ON_THE_CLAIMS_IMAGES] * (lead.nested and by_validation),
        "data_notes": leaks.data_notes(lead.copies, splits),
        "data_figures": pictures["data"],
        "data_galleries": [leaks.gallery(lead, darkroom), *siblings.galleries(lead, darkroom)],
        "label_notes": labels.notes() if labels else [],
        "doubtful": labels.gallery(darkroom) if labels else None,
        "corrections": {"classes": dataset.classes, "decided": list(dataset.decided.items())},
        "photos": darkroom.files,
    }
