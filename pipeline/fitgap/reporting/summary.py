"""The claim, and all that weakens it: reports/summary.json, and the top of the report."""

from collections.abc import Sequence
from typing import Any

from fitgap.data import splitting, thumbnails
from fitgap.data.dataset import Caution
from fitgap.reporting import comparison, corrections, leaks, shortcuts, siblings
from fitgap.reporting.labels import Labels
from fitgap.reporting.study import StudyView


def cautions(
    views: Sequence[StudyView],
    view: StudyView,
    figures: dict[str, float],
    labels: Labels | None,
    among: Sequence[StudyView],
) -> list[Caution]:
    """`view` is the study that is delivered, chosen `among` those."""
    dataset, sides = view.dataset, view.sides
    enlarged = (thumbnails.cautions(dataset, one.name, one.settings[0].recipe) for one in views)
    lacking = splitting.warnings(splitting.summarise(dataset, sides), bool(view.protocol.folds))
    return [
        *dataset.cautions,
        *next(filter(None, enlarged), []),
        *leaks.cautions(view, figures),
        *siblings.cautions(view, figures),
        *shortcuts.cautions(dataset, sides),
        *(labels.cautions() if labels else ()),
        *corrections.cautions(view, figures),
        *(Caution("split", text) for text in lacking),
        *comparison.cautions(among, view),
    ]


def stored(view: StudyView, cautions: list[Caution], among: Sequence[StudyView]) -> dict[str, Any]:
    return {
        "study": view.name,
        "metric": view.protocol.metric,
        **{f"error{end}": view.metrics[f"claimed_error{end}"] for end in ("", "_low", "_high")},
        "chosen_among": [one.name for one in among],
        "cautions": [caution._asdict() for caution in cautions],
    }
