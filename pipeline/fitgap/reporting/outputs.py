"""The rows of the JSON and CSV files under reports/."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from fitgap.analysis.summary import ProjectSummary, StudySummary
from fitgap.reporting import tables
from fitgap.results import StudyResults

Row = dict[str, Any]


def metrics_row(study: StudySummary) -> Row:
    return study._metrics


def verdict_record(study: StudySummary) -> Row:
    return study._verdict


def decay_rows(study: StudySummary) -> list[Row]:
    return study._verdict["by_decay"]


def trial_rows(summary: ProjectSummary, studies: Sequence[StudyResults]) -> list[Row]:
    views: Any = [
        SimpleNamespace(
            name=study.name,
            swept=study.swept,
            stored=study,
            selected=summary.studies[study.name].selected,
            cured={},
        )
        for study in studies
    ]
    return tables.trial_rows(views)
