"""The gate's rule: a candidate against a champion. docs/methods/gate.md gives the reasons."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import scipy

from fitgap.analysis.threshold import threshold_for_recall
from fitgap.analysis.uncertainty import ROUNDING_ERROR, SIGNIFICANCE, Mistakes, paired_test

# With fewer groups, a sign-flip test cannot reach p < 0.05.
MIN_GROUPS_TO_FLIP = 6
BOOTSTRAP_SAMPLES = 500

Outcome = Literal["promoted", "kept", "regression", "not gated"]


@dataclass(frozen=True)
class Comparison:
    """The errors, or the false alarms, of a candidate and of its rival on the same images."""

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

    @classmethod
    def at_recall(
        cls, scores: np.ndarray, is_positive: np.ndarray, recall: float, groups: np.ndarray | None
    ) -> Self:
        """Compare false alarms, with each model's threshold set to reach `recall` on these images.

        `scores` (2, images) are the candidate's and the rival's. Most of the noise comes from the
        few positives that set a threshold, so the bootstrap sets it again for each sample.
        """
        candidate, rival = _false_alarms(scores, is_positive, recall)
        units = np.arange(len(is_positive))
        standard_error = _bootstrap_difference(scores, is_positive, recall, units)
        count = len(units)
        if groups is not None:
            count = len(np.unique(groups))
            # The larger of the two, since a few groups can happen to agree.
            over_groups = _bootstrap_difference(scores, is_positive, recall, groups)
            standard_error = max(standard_error, over_groups)
        t = abs(candidate - rival) / max(standard_error, ROUNDING_ERROR)
        p_value = 2 * float(scipy.special.stdtr(count - 1 or len(units) - 1, -t))
        return cls(
            images=len(units),
            candidate=candidate,
            rival=rival,
            standard_error=standard_error,
            p_value=p_value,
            significantly_worse=p_value < SIGNIFICANCE and candidate > rival,
            groups=None if groups is None else count,
        )

    def is_won(self, margin: float) -> bool:
        """Return whether the candidate is better by more than `margin` standard errors."""
        # Strictly more, since one lucky image lies at exactly one standard error.
        return self.rival - self.candidate > margin * self.standard_error + ROUNDING_ERROR

    def is_lost(self, margin: float) -> bool:
        return self.candidate - self.rival > margin * self.standard_error + ROUNDING_ERROR


def _false_alarms(scores: np.ndarray, is_positive: np.ndarray, recall: float) -> list[float]:
    """Return, for each model, the share of negatives that reach its threshold for `recall`."""
    return [
        float(np.mean(row[~is_positive] >= threshold_for_recall(row[is_positive], recall)))
        for row in scores
    ]


def _bootstrap_difference(
    scores: np.ndarray, is_positive: np.ndarray, recall: float, groups: np.ndarray
) -> float:
    """Return the standard error of the difference in false alarms, by resampling whole groups."""
    rng = np.random.default_rng(0)
    names, group_ids = np.unique(groups, return_inverse=True)
    count, differences = len(names), []
    for _ in range(BOOTSTRAP_SAMPLES):
        times_drawn = np.bincount(rng.integers(count, size=count), minlength=count)
        sample = np.repeat(np.arange(len(groups)), times_drawn[group_ids])
        if is_positive[sample].any() and not is_positive[sample].all():
            candidate, rival = _false_alarms(scores[:, sample], is_positive[sample], recall)
            differences.append(candidate - rival)
    return float(np.std(differences) * np.sqrt(count / max(1, count - 1)))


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


def decide(
    validation: Comparison, test: Comparison | None, margin: float, tie_wins: bool = False
) -> Outcome:
    """Decide on validation. The test images can only veto, so that gating does not tune on them."""
    if test and test.significantly_worse:
        return "regression"
    is_enough = not validation.is_lost(margin) if tie_wins else validation.is_won(margin)
    return "promoted" if is_enough else "kept"
