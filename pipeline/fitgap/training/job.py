"""One stack's training, described in full, so that another process or machine can do it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fitgap.config.recipe import Recipe
from fitgap.training.batches import Examples, Streamed, room_for_data
from fitgap.training.checkpoint import Checkpoint
from fitgap.training.fit import Arrays, Learned, fit
from fitgap.training.stack import Listener


@dataclass(frozen=True)
class Job:
    recipes: list[Recipe]
    # Each side's `rows` in the table of pixels or features, which jobs share, and its `labels`.
    # Training may also have `clean_labels` and `soft_labels`.
    splits: dict[str, Arrays]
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
        for name, side in self.splits.items():
            rows = side["rows"]
            held = (size := len(rows) * table[0].nbytes) <= room
            room -= size * held
            inputs = torch.from_numpy(np.asarray(table[rows])) if held else Streamed(table, rows)
            targets = {key: torch.tensor(side[key]) for key in side if key != "rows"}
            examples[name] = Examples(inputs, **targets)
        return examples

    def arguments(self, table: np.ndarray, device: str) -> dict[str, Any]:
        """Those of `fit`, made where it runs."""
        probes, path = {}, self.checkpoint
        if self.grid is not None:
            labels = torch.zeros(len(self.grid), dtype=torch.long)
            probes["grid"] = Examples(torch.tensor(self.grid), labels)
        return {
            "recipes": self.recipes,
            "splits": self.examples(table, device),
            "classes": self.classes,
            "seed": self.seed,
            "device": device,
            "last_epoch": self.last_epoch,
            "probes": probes,
            "checkpoint": Checkpoint(path, self.checkpoint_seconds) if path else None,
        }

    def run(
        self,
        table: np.ndarray,
        device: str,
        listener: Listener | None = None,
        advance: Callable[[float], None] | None = None,
    ) -> list[Learned]:
        """For a program that trains a job without workers."""
        return fit(**self.arguments(table, device), listener=listener, advance=advance)
