"""What weakens the claim, in words."""

from fitgap.analysis.summary import ProjectSummary
from fitgap.data.dataset import Caution


def list_cautions(summary: ProjectSummary) -> list[Caution]:
    return [Caution(*caution) for caution in summary._cautions]
