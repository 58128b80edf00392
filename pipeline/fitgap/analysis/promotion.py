"""Whether a candidate deserves to replace a rival. docs/retraining.md gives the reasons."""

from dataclasses import dataclass
from typing import Literal

from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.selection import ROUNDING
from fitgap.analysis.uncertainty import compare

Outcome = Literal["promoted", "kept", "regression", "not gated"]


@dataclass(frozen=True)
class Duel:
    """Two models' errors on the same images."""

    images: int
    candidate: float
    rival: float
    standard_error: float
    p_value: float
    significantly_worse: bool
    # None where images are independent.
    groups: int | None = None

    @classmethod
    def between(cls, candidate: Mistakes, rival: Mistakes) -> "Duel":
        test = compare(candidate, rival)
        return cls(
            images=len(candidate.rows),
            candidate=candidate.error,
            rival=rival.error,
            standard_error=candidate.paired_standard_error(rival),
            p_value=test.p_value,
            significantly_worse=test.measurable and test.difference > 0,
            groups=None if candidate.groups is None else len(set(candidate.groups.tolist())),
        )

    def is_won(self, margin: float) -> bool:
        """Strictly, since one lucky image lies at exactly one standard error."""
        return self.rival - self.candidate > margin * self.standard_error + ROUNDING


def decide(validation: Duel, test: Duel | None, margin: float) -> Outcome:
    """The test images can only veto, so that repeated gating does not tune on them."""
    if test and test.significantly_worse:
        return "regression"
    return "promoted" if validation.is_won(margin) else "kept"
