"""The `run` section applied to this machine."""

import functools
import os
import warnings
from pathlib import Path

import joblib
import psutil
import torch

from fitgap.config.params import RunConfig
from fitgap.errors import UserError
from fitgap.utils.console import echo

CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
# The libraries, and the data that a process holds.
PROCESS_BYTES = 3 * 2**30
# Assumed of a cluster's GPUs, whose memory Ray does not tell.
SMALL_GPU = 8 * 2**30


NO_GPU = "PyTorch finds no CUDA GPU"
ON_MPS = "run.device: mps is untested. It computes encoders' features, and the CPU trains."


@functools.cache
def gpu_fault() -> str | None:
    """Why the first card cannot be used, by trying it: a driver or a card can be too old."""
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.device_count():
            return NO_GPU
        try:
            torch.ones(2, 2, device="cuda").square().sum().item()
        # PyTorch built without CUDA fails an assertion.
        except (RuntimeError, AssertionError) as error:
            return f"the GPU failed a first operation ({str(error).strip().splitlines()[0][:200]})"
    return None


def choose_device(run: RunConfig) -> str:
    if run.device == "mps" and not torch.backends.mps.is_available():
        raise UserError("params.yaml: run.device: mps, but PyTorch finds none. Write auto or cpu.")
    if run.device in ("cpu", "mps"):
        return run.device
    if (fault := gpu_fault()) is None:
        return "cuda"
    if run.device == "cuda":
        raise UserError(f"params.yaml: run.device: cuda, but {fault}. Write auto or cpu.")
    if fault != NO_GPU:
        echo(f"Using the CPU, since {fault}.")
    return "cpu"


def cards() -> list[str]:
    """Each GPU that is no older than the first, as CUDA_VISIBLE_DEVICES would name it."""
    numbers, visible = range(torch.cuda.device_count()), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, numbers))
    kind = torch.cuda.get_device_capability
    return [names[at] for at in numbers if kind(at)[0] >= kind(0)[0]]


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
