"""A stack's state between two steps, from which it goes on as if it had never stopped."""

import io
import time
from pathlib import Path
from typing import Any

import torch

from fitgap.utils.files import read_checksummed, write_checksummed

State = dict[str, Any]


class Checkpoint:
    def __init__(self, path: Path, seconds: float) -> None:
        self.path, self.seconds = path, seconds
        self._saved_at = time.monotonic()

    def part(self, number: int) -> "Checkpoint":
        """For some of the stack's members, which train by themselves."""
        return Checkpoint(self.path.with_name(f"{self.path.name}-{number}"), self.seconds)

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.seconds

    def save(self, state: State) -> None:
        content = io.BytesIO()
        torch.save(state, content)
        write_checksummed(self.path, content.getvalue())
        self._saved_at = time.monotonic()

    def load(self, device: torch.device) -> State | None:
        """None if there is none, or it is damaged: starting again gives the same result."""
        content = read_checksummed(self.path)
        if content is None:
            return None
        return torch.load(io.BytesIO(content), device, weights_only=True)
