"""Shares a CPU's cores among a stack's networks.

A small convolution gains little from a second thread, but two networks side by side run nearly
twice as fast. PyTorch computes outside Python's lock, so threads suffice.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from fitgap.settings.recipe import Recipe


class Inline(Executor):
    """Works at once, in the caller's thread."""

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        done: Future[Any] = Future()
        done.set_result(work(*args, **kwargs))
        return done


def takes_a_thread(recipe: Recipe) -> bool:
    """Dropout draws from one generator for the whole process, and a user's network may too."""
    return recipe.model in ("mlp", "convnet") and not recipe.dropout


def network_threads(recipes: Sequence[Recipe], device: str) -> AbstractContextManager[Executor]:
    return side_by_side(len(recipes) if all(map(takes_a_thread, recipes)) else 1, device)


@contextmanager
def side_by_side(tasks: int, device: str) -> Iterator[Executor]:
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
