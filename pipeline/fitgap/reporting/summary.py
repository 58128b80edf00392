"""The claim, and all that weakens it: reports/summary.json, and the top of the report."""

from typing import Any

from fitgap.data import splitting
from fitgap.data.dataset import Caution
from fitgap.reporting import corrections, leaks, shortcuts, siblings
from fitgap.reporting.labels import Labels
from fitgap.reporting.study import StudyView


def cautions(view: StudyView, figures: dict[str, float], labels: Labels | None) -> list[Caution]:
    dataset, sides = view.dataset, view.sides
    lacking = splitting.warnings(splitting.summarise(dataset, sides))
    return [
        *dataset.cautions,
        *leaks.cautions(view, figures),
        *siblings.cautions(view, figures),
        *shortcuts.cautions(dataset, sides),
        *(labels.cautions() if labels else ()),
        *corrections.cautions(view, figures),
        *(Caution("split", text) for text in lacking),
    ]


def stored(view: StudyView, cautions: list[Caution]) -> dict[str, Any]:
    return {
        "study": view.name,
        "metric": view.protocol.metric,
        **{f"error{end}": view.metrics[f"claimed_error{end}"] for end in ("", "_low", "_high")},
        "cautions": [caution._asdict() for caution in cautions],
    }
