"""Error against decay, as curves that MLflow can draw.

Its line charts draw a run's histories, never a line through several runs. So the chosen run holds
the whole sweep, a step a decay. A history cannot be rewritten, so each sweep has names of its own.
"""

import math
from collections.abc import Iterator
from typing import Any

from fitgap.utils.files import digest

LINES = ("train", "test", "validation", "chosen")


class Sweep:
    def __init__(self, rows: list[dict[str, Any]]) -> None:
        """`rows` are a verdict's `by_decay`."""
        self.rows, self._prefix = rows, f"sweep {digest(rows)[:4]}/"
        self.axis, self.lines = (
            self._prefix + "log10 of the decay",
            [self._prefix + at for at in LINES],
        )

    def __bool__(self) -> bool:
        return len(self.rows) > 1

    @property
    def places(self) -> list[float]:
        """MLflow has no log scale for this axis. A decay of 0 stands left of the rest."""
        logs = [math.log10(row["weight_decay"]) for row in self.rows if row["weight_decay"]]
        return [math.floor(logs[0] - 0.5)] * (len(logs) < len(self.rows)) + logs

    def points(self) -> Iterator[tuple[str, float, int]]:
        errors = [
            (step, side, row[side]) for step, row in enumerate(self.rows) for side in LINES[:3]
        ]
        known = [(self._prefix + side, at, step) for step, side, at in errors if at is not None]
        yield from known
        for step, (row, place) in enumerate(zip(self.rows, self.places, strict=True)):
            yield self.axis, place, step
            # An upright line, on two further steps.
            for end, height in enumerate((0, max(at for _, at, _ in known)) * row["chosen"]):
                yield self.axis, place, len(self.rows) + end
                yield self.lines[-1], height, len(self.rows) + end
