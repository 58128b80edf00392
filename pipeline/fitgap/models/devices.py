"""Shares a CPU's cores among a stack's networks.

A small convolution gains little from a second thread, but two networks side by side run nearly
twice as fast. PyTorch computes outside Python's lock, so threads suffice.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch


class Inline(Executor):
    """Works at once, in the caller's thread."""

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        done: Future[Any] = Future()
        done.set_result(work(*args, **kwargs))
        return done


@contextmanager
def thread_pool(tasks: int, device: str) -> Iterator[Executor]:
    threads = torch.get_num_threads()
    if device != "cpu" or (count := min(threads, tasks)) <= 1:
        yield Inline()
        return

    def set_up() -> None:
        torch.set_num_threads(threads // count)
        torch.set_flush_denormal(True)

    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(count, initializer=set_up) as pool:
            yield pool
    finally:
        torch.set_num_threads(threads)


def disable_tf32(device: str) -> None:
    """Or a GPU's convolutions would round to 10 bits. `precision: bfloat16` is the fast path."""
    if device == "cuda":
        torch.backends.cudnn.allow_tf32 = False


def has_bfloat16(device: str) -> bool:
    """Whether it is the faster choice there."""
    return device == "cuda" and torch.cuda.is_bf16_supported(False)
