"""Leaves the program that called fitgap as it was."""

import random
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from fitgap.training.machine import gpu_fault


def _flushes_denormals() -> bool:
    """PyTorch can set this, but not tell it."""
    return not torch.tensor(1e-40, dtype=torch.float32, device="cpu").mul(1).item()


@contextmanager
def left_as_found() -> Iterator[None]:
    """Also sets aside the caller's settings that would change a result."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        cards = 0 if gpu_fault() else torch.cuda.device_count()
        restore.enter_context(torch.random.fork_rng(range(cards)))
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.callback(torch.set_flush_denormal, _flushes_denormals())
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        restore.callback(sys.path.__setitem__, slice(None), list(sys.path))
        # On a GPU, Lightning and fitgap set these.
        restore.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        for flag in ("allow_tf32", "benchmark"):
            restore.callback(
                setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag)
            )
        handler = signal.getsignal(signal.SIGINT)
        if handler is not None and threading.current_thread() is threading.main_thread():
            restore.callback(signal.signal, signal.SIGINT, handler)
        torch.set_default_dtype(torch.float32)
        restore.enter_context(torch.inference_mode(False))
        restore.enter_context(torch.enable_grad())
        try:
            yield
        except SystemExit as stop:
            # Lightning answers Ctrl-C by ignoring further ones, and ending the program.
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise
