"""Python's garbage collector, set for short programs that import large libraries."""

import atexit
import gc


def collect_seldom() -> None:
    """By default it searches their objects again and again on import, and once more on exit."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
