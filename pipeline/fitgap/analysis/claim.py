"""The error that may be claimed for a study's delivered model."""

from dataclasses import dataclass

from fitgap.analysis.uncertainty import Estimate


@dataclass(frozen=True)
class Claim:
    """The error to expect on new images, with its 95% interval."""

    metric: str
    error: Estimate
    images: int
    cross_validated: bool
    leaked_left_out: int
