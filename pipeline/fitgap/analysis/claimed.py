"""The test results that a model carries, so that new images can be held to them anywhere."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import TypeAdapter

from fitgap.analysis.claim import Claim
from fitgap.analysis.performance import ClassResult, Detection
from fitgap.analysis.sampling import mean_of
from fitgap.analysis.uncertainty import Estimate
from fitgap.results import StudyResults


@dataclass(frozen=True)
class Claimed:
    claim: Claim
    # By class, for those that have test images.
    recalls: dict[str, Estimate]
    # Only for a model that applies a threshold.
    detection: Detection | None

    @classmethod
    def of(cls, study: StudyResults) -> Self | None:
        """Return what a stored model claims. Earlier releases stored nothing."""
        return TypeAdapter(cls).validate_python(study.claimed) if study.claimed else None

    def balanced_error_of(self, classes: Sequence[str]) -> Estimate:
        """Return the claimed balanced error, for a batch that may have only some of the classes."""
        recalls = [self.recalls[name] for name in classes if name in self.recalls]
        if len(recalls) in (0, len(self.recalls)):
            return self.claim.error
        return mean_of(recalls).complement()


def with_claim(
    study: StudyResults, claim: Claim, classes: Sequence[ClassResult], detection: Detection | None
) -> StudyResults:
    """Return the study as one that carries these results."""
    recalls = {result.name: result.recall for result in classes if result.recall}
    claimed = Claimed(claim, recalls, detection if study.threshold else None)
    return dataclasses.replace(study, claimed=dataclasses.asdict(claimed))
