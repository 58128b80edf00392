"""The `run` section applied to this machine."""

import os
from pathlib import Path

import joblib
import psutil
import torch

from fitgap.errors import UserError
from fitgap.settings.params import Run

CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
# The libraries, and the data that a process holds.
PROCESS_BYTES = 3 * 2**30
# Assumed of a cluster's GPUs, whose memory Ray does not tell.
SMALL_GPU = 8 * 2**30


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


def cards() -> list[str]:
    """Each GPU, as CUDA_VISIBLE_DEVICES would name it."""
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(number) for number in range(count)]


def use_threads(wanted: int | None) -> None:
    # Decayed weights sink to denormal numbers, on which some CPUs are many times slower.
    torch.set_flush_denormal(True)
    # PyTorch counts a container's host's cores, and joblib those that the container may use.
    torch.set_num_threads(wanted or min(torch.get_num_threads(), joblib.cpu_count()))


def room_for_stacks(device: str, processes: int = 1) -> int:
    """Bytes for a stack's members. From totals, not what is free, so that a run repeats itself."""
    limits = (path.read_text().strip() for path in CONTAINER_LIMITS if path.is_file())
    total = min([psutil.virtual_memory().total, *(int(at) for at in limits if at.isdigit())])
    room = (total // processes - PROCESS_BYTES) // 2
    if device == "cuda":
        room = min(room, torch.cuda.get_device_properties(0).total_memory // 2)
    return max(room, total // processes // 10)
