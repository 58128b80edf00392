"""The `run` section applied to this machine."""

import torch

from fitgap.errors import UserError
from fitgap.params import Run


def choose_device(run: Run) -> str:
    if run.device == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    if run.device == "cuda":
        raise UserError(
            "params.yaml: run.device: cuda, but PyTorch finds no CUDA GPU. Write auto or cpu."
        )
    return "cpu"


def set_up(run: Run) -> str:
    """Returns the device."""
    # Decayed weights sink to denormal numbers, on which some CPUs are many times slower.
    torch.set_flush_denormal(True)
    if run.workers:
        torch.set_num_threads(run.workers)
    return choose_device(run)
