"""Lays one texture over another, for pictures that were framed a little differently.

A framing moves the two edges of one axis. It is a matrix, so one product scores all framings of
an axis at once, and the two axes take turns.
"""

from functools import cache

import numpy as np

# How far an edge can move, as shares of the side.
MOVES = np.linspace(-1 / 7, 1 / 7, 17)
UNMOVED = len(MOVES) ** 2 // 2
# Between neighbouring pixels of a texture.
USUAL_CORRELATION = 0.7


@cache
def _framings(side: int) -> np.ndarray:
    """(framings, side, side). A pixel that would come from outside the picture is zero."""
    pixels = np.arange(side)
    first, last = (moves.reshape(-1, 1) for moves in np.meshgrid(MOVES, MOVES))
    sources = pixels + side * first + (pixels + 0.5) * (last - first)
    weights = (1 - abs(sources[..., None] - pixels)).clip(0)
    # A blend of two pixels is fainter than either, which would count against its framing.
    part = sources % 1
    strength = np.sqrt(1 - 2 * part * (1 - part) * (1 - USUAL_CORRELATION))
    return (weights / strength[..., None]).astype(np.float32)


def _best_down(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    framings = _framings(one.shape[1])
    rows_by_rows = (one @ other.swapaxes(1, 2)).reshape(len(one), -1)
    return (rows_by_rows @ framings.reshape(len(framings), -1).T).argmax(1)


def improved(one: np.ndarray, other: np.ndarray, across: np.ndarray) -> tuple[np.ndarray, ...]:
    """The best framing of `other` downwards, given that across; then across, given that."""
    framings = _framings(one.shape[1])
    down = _best_down(one, other @ framings[across].swapaxes(1, 2))
    return down, _best_down(one.swapaxes(1, 2), (framings[down] @ other).swapaxes(1, 2))


def overlaid(
    one: np.ndarray, other: np.ndarray, down: np.ndarray, across: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Both, and zero where they do not overlap."""
    framings = _framings(one.shape[1])
    inside = framings.sum(2) > 0.9
    shared = inside[down][:, :, None] & inside[across][:, None, :]
    return one * shared, framings[down] @ other @ framings[across].swapaxes(1, 2) * shared
