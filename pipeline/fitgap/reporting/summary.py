"""The claim, and all that weakens it: reports/summary.json, and the top of the report."""

from collections.abc import Sequence
from typing import Any

from fitgap.analysis.study import StudyAnalysis
from fitgap.data import splitting, thumbnails
from fitgap.data.dataset import Caution
from fitgap.reporting import comparison, corrections, leaks, shortcuts, siblings
from fitgap.reporting.labels import Labels


def cautions(
    views: Sequence[StudyAnalysis],
    view: StudyAnalysis,
    figures: dict[str, float],
    labels: Labels | None,
    among: Sequence[StudyAnalysis],
) -> list[Caution]:
    """`view` is the study that is delivered, chosen `among` those."""
    dataset, splits = view.dataset, view.splits
    enlarged = (thumbnails.cautions(dataset, one.name, one.settings[0].recipe) for one in views)
    lacking = splitting.warnings(splitting.summarise(dataset, splits), bool(view.protocol.folds))
    return [
        *dataset.cautions,
        *next(filter(None, enlarged), []),
        *leaks.cautions(view, figures),
        *siblings.cautions(view, figures),
        *shortcuts.cautions(dataset, splits),
        *(labels.cautions() if labels else ()),
        *corrections.cautions(view, figures),
        *(Caution("split", text) for text in lacking),
        *comparison.cautions(among, view),
    ]


def stored(
    view: StudyAnalysis, cautions: list[Caution], among: Sequence[StudyAnalysis]
) -> dict[str, Any]:
    return {
        "study": view.name,
        "metric": view.protocol.metric,
        **{f"error{end}": view.metrics[f"claimed_error{end}"] for end in ("", "_low", "_high")},
        "chosen_among": [one.name for one in among],
        "cautions": [caution._asdict() for caution in cautions],
    }
