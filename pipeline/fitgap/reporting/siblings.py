"""What the report says of the sets of siblings: how many, which, and what they were worth."""

from typing import Any

import numpy as np

from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.study import StudyAnalysis
from fitgap.data.dataset import TEST, Caution, Dataset
from fitgap.data.siblings.memory import as_text
from fitgap.reporting.galleries import Gallery, ThumbnailCache
from fitgap.utils.formatting import count, percent

COLUMNS = ("set", "path", "label", "side", "key", "drawn_by")
MOST_SETS, MOST_OF_A_SET = 4, 5


def sets(dataset: Dataset) -> list[np.ndarray]:
    """The rows of each, the largest first."""
    rows = np.flatnonzero(dataset.has_siblings)
    rows = rows[np.argsort(dataset.split_keys[rows], kind="stable")]
    starts = np.unique(dataset.split_keys[rows], return_index=True)[1]
    return sorted(np.split(rows, starts)[1:], key=len, reverse=True)


def rows(view: StudyAnalysis) -> list[dict[str, Any]]:
    dataset, drawn_by = view.dataset, view.copies.drawn_by
    own = (dataset.apart or dataset).split_keys
    drawn_by = dataset.split_keys if drawn_by is None else drawn_by
    numbered: list[tuple[int | str, int]] = [
        (number, row) for number, one in enumerate(sets(dataset), 1) for row in one
    ]
    # Alone by now, but still on the side of a set that it was in.
    numbered += [
        ("", row) for row in np.flatnonzero(~dataset.has_siblings & (own != drawn_by)).tolist()
    ]
    cells = (
        (
            *(number, dataset.names[row], dataset.classes[dataset.labels[row]]),
            *(view.side_names[row], as_text(own[row]), as_text(drawn_by[row])),
        )
        for number, row in numbered
    )
    return [dict(zip(COLUMNS, one, strict=True)) for one in cells]


def worth(view: StudyAnalysis) -> dict[str, float]:
    tested = [own for one in view.checks("mixed") if (own := one.predictions("test"))]
    if not tested:
        return {}
    return {"error_ignoring_siblings": round(Mistakes.mean(view.judge.pooled(tested)).error, 12)}


def worth_in_words(view: StudyAnalysis, figures: dict[str, float]) -> list[str]:
    if "error_ignoring_siblings" not in figures:
        return []
    return [
        f"The {view.metric_words} of {view.name} is {percent(figures['error_ignoring_siblings'])} "
        f"if siblings are ignored, {percent(view.metrics['claimed_error'])} if not."
    ]


def found_in_words(dataset: Dataset) -> list[str]:
    if not (found := sets(dataset)):
        return []
    where = (
        "fold, and wherever fitgap makes the split" if TEST in dataset.given else "side and fold"
    )
    return [
        f"{sum(map(len, found)):,} of {count(len(dataset), 'image')} have siblings, which seem to "
        f"show the same thing. They make {count(len(found), 'set')}, the largest of "
        f"{len(found[0]):,}. A set stays together in each {where}."
    ]


def cautions(view: StudyAnalysis, figures: dict[str, float]) -> list[Caution]:
    texts = []
    if view.dataset.siblings_matter:
        cure = (
            "The claim is for new things, so keep the sets of reports/siblings.csv together in any "
            "other test. If these are only look-alikes, set split.siblings to ignore."
        )
        texts.append(
            " ".join([*found_in_words(view.dataset), *worth_in_words(view, figures), cure])
        )
    if view.copies.chained:
        texts.append(
            f"{count(view.copies.chained, 'image')} resemble each other in chains too long to keep "
            "on one side, so only the closest are kept together, and the claim may still flatter. "
            "If you know which belong together, name them with data.group."
        )
    return [Caution("siblings", text) for text in texts]


def galleries(view: StudyAnalysis, darkroom: ThumbnailCache) -> list[Gallery]:
    dataset, made = view.dataset, []
    for number, own in enumerate(sets(dataset)[:MOST_SETS] if dataset.is_images else (), 1):
        shown = own[np.unique(np.linspace(0, len(own) - 1, MOST_OF_A_SET).astype(int))]
        photos = [
            darkroom.photo(row, dataset.classes[dataset.labels[row]] + view.side_in_words(row))
            for row in shown
        ]
        made.append(Gallery(f"Set {number}: {count(len(own), 'image')}", photos))
    return made
