"""Chooses among settings. A candidate holds validation results only."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from fitgap.analysis.mistakes import Mistakes

# Errors that differ by less are equal but for the order of their sums.
ROUNDING = 1e-12


@dataclass(frozen=True)
class Candidate:
    mistakes: Mistakes
    loss: float
    # Losses compare only where this is equal.
    loss_kind: Hashable
    weight_decay: float
    parameters: int


def select(candidates: Sequence[Candidate], rule: str) -> int:
    """The winner's position. Ties go to the stronger decay, the smaller model, then the first."""
    positions = sorted(
        range(len(candidates)),
        key=lambda at: (-candidates[at].weight_decay, candidates[at].parameters),
    )
    lowest = min(candidate.mistakes.error for candidate in candidates)
    best = next(at for at in positions if candidates[at].mistakes.error <= lowest + ROUNDING)
    if rule == "error":
        return best

    def is_close(mistakes: Mistakes) -> bool:
        spread = mistakes.paired_standard_error(candidates[best].mistakes)
        # A single extra mistake lies at exactly one standard error.
        return mistakes.error <= lowest + spread + ROUNDING

    close = [at for at in positions if is_close(candidates[at].mistakes)]
    if rule == "loss" and len({candidates[at].loss_kind for at in close}) == 1:
        return min(close, key=lambda at: candidates[at].loss)
    strongest = candidates[close[0]].weight_decay
    equals = [at for at in close if candidates[at].weight_decay == strongest]
    if rule == "loss":
        return min(equals, key=lambda at: round(candidates[at].mistakes.error, 12))
    return equals[0]
