"""The gate's rule: a candidate against a champion. docs/methods/gate.md gives the reasons."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import scipy

from fitgap.analysis.uncertainty import ROUNDING_ERROR, SIGNIFICANCE, Mistakes, paired_test

# With fewer groups, a sign-flip test cannot reach p < 0.05.
MIN_GROUPS_TO_FLIP = 6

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
        groups = None if candidate.groups is None else len(np.unique(candidate.groups))
        if groups is None or groups >= MIN_GROUPS_TO_FLIP:
            p_value = paired_test(candidate, rival).p_value
        else:
            p_value = _p_value_of_few_groups(candidate, rival, groups)
        return cls(
            images=len(candidate.rows),
            candidate=candidate.error,
            rival=rival.error,
            standard_error=candidate.paired_standard_error(rival),
            p_value=p_value,
            significantly_worse=p_value < SIGNIFICANCE and candidate.error > rival.error,
            groups=groups,
        )

    def is_won(self, margin: float) -> bool:
        """Return whether the candidate is better by more than `margin` standard errors."""
        # Strictly more, since one lucky image lies at exactly one standard error.
        return self.rival - self.candidate > margin * self.standard_error + ROUNDING_ERROR


def _p_value_of_few_groups(candidate: Mistakes, rival: Mistakes, groups: int) -> float:
    """Return the larger p-value of a t-test over the groups and a paired test over the images.

    The second keeps a few groups that happen to agree from looking certain.
    """
    over_images = paired_test(replace(candidate, groups=None), replace(rival, groups=None)).p_value
    if groups == 1:
        return over_images
    standard_error = max(candidate.paired_standard_error(rival), ROUNDING_ERROR)
    t = abs(candidate.error - rival.error) / standard_error
    return max(over_images, 2 * float(scipy.special.stdtr(groups - 1, -t)))


def decide(validation: Comparison, test: Comparison | None, margin: float) -> Outcome:
    """Decide on validation. The test images can only veto, so that gating does not tune on them."""
    if test and test.significantly_worse:
        return "regression"
    return "promoted" if validation.is_won(margin) else "kept"
