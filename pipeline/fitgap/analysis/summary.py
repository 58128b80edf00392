"""What a project's studies found, as plain numbers."""

from dataclasses import dataclass
from typing import Any

from fitgap.analysis.claim import Claim


@dataclass(frozen=True)
class StudySummary:
    name: str
    metric: str
    claim: Claim | None
    train_error: float
    validation_error: float
    weight_decay: float | None
    delivered_trial: str | None
    selected: tuple[str, ...]
    cured: dict[str, str]
    _metrics: dict[str, Any]
    _verdict: dict[str, Any]


@dataclass(frozen=True)
class ProjectSummary:
    studies: dict[str, StudySummary]
    delivered_name: str
    chosen_among: tuple[str, ...]
    _cautions: list[tuple[str, str]]

    @property
    def delivered(self) -> StudySummary:
        return self.studies[self.delivered_name]
