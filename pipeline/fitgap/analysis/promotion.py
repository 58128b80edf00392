"""The gate's rule: a candidate against a champion. docs/methods/gate.md gives the reasons."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from fitgap.analysis.uncertainty import ROUNDING_ERROR, Mistakes, paired_test

Outcome = Literal["promoted", "kept", "regression", "not gated"]


@dataclass(frozen=True)
class Comparison:
    """The errors of a candidate and of its rival on the same images."""

    images: int
    candidate: float
    rival: float
    # Of the difference between the two errors.
    standard_error: float
    p_value: float
    significantly_worse: bool
    # The number of groups. None where the images are independent.
    groups: int | None = None

    @classmethod
    def between(cls, candidate: Mistakes, rival: Mistakes) -> Self:
        test = paired_test(candidate, rival)
        return cls(
            images=len(candidate.rows),
            candidate=candidate.error,
            rival=rival.error,
            standard_error=candidate.paired_standard_error(rival),
            p_value=test.p_value,
            significantly_worse=test.significant and test.difference > 0,
            groups=None if candidate.groups is None else len(np.unique(candidate.groups)),
        )

    def is_won(self, margin: float) -> bool:
        """Return whether the candidate is better by more than `margin` standard errors."""
        # Strictly more, since one lucky image lies at exactly one standard error.
        return self.rival - self.candidate > margin * self.standard_error + ROUNDING_ERROR


def decide(validation: Comparison, test: Comparison | None, margin: float) -> Outcome:
    """Decide on validation. The test images can only veto, so that gating does not tune on them."""
    if test and test.significantly_worse:
        return "regression"
    return "promoted" if validation.is_won(margin) else "kept"
