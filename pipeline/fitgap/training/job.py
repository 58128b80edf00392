"""One stack's training, described in full, so that another process or machine can do it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fitgap.learning.checkpoint import Checkpoint
from fitgap.learning.examples import Examples, Streamed, room_for_data
from fitgap.learning.fit import Outcome, fit
from fitgap.learning.stack import Listener
from fitgap.recipe import Recipe


@dataclass(frozen=True)
class Side:
    # Of the table: the pixels or features of many images, which jobs share.
    rows: np.ndarray
    # `labels`, and for training maybe `clean_labels` and `soft_labels`.
    targets: dict[str, np.ndarray]


@dataclass(frozen=True)
class Job:
    recipes: list[Recipe]
    sides: dict[str, Side]
    classes: int
    seed: int
    last_epoch: int | None = None
    # Inputs whose predictions draw a decision boundary.
    grid: np.ndarray | None = None
    checkpoint: Path | None = None
    checkpoint_seconds: float = 0

    def examples(self, table: np.ndarray, device: str) -> dict[str, Examples]:
        """Sides are held on the device while they fit, and the rest are read as needed."""
        room, examples = room_for_data(torch.device(device)), {}
        for name, side in self.sides.items():
            inputs = Streamed(table, side.rows)
            size = len(side.rows) * table[0].nbytes
            held = size <= room
            room -= size * held
            targets = {key: torch.tensor(values) for key, values in side.targets.items()}
            examples[name] = Examples(inputs[:] if held else inputs, **targets)
        return examples

    def run(
        self,
        table: np.ndarray,
        device: str,
        listener: Listener | None = None,
        advance: Callable[[float], None] | None = None,
    ) -> list[Outcome]:
        probes, path = {}, self.checkpoint
        if self.grid is not None:
            labels = torch.zeros(len(self.grid), dtype=torch.long)
            probes["grid"] = Examples(torch.tensor(self.grid), labels)
        return fit(
            self.recipes,
            self.examples(table, device),
            self.classes,
            seed=self.seed,
            device=device,
            listener=listener,
            advance=advance,
            last_epoch=self.last_epoch,
            probes=probes,
            checkpoint=Checkpoint(path, self.checkpoint_seconds) if path else None,
        )
