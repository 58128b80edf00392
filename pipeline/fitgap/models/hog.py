"""Histograms of oriented gradients, for a whole batch at once.

The numbers are those of scikit-image, whose loop over blocks would outlast a study's training.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

ORIENTATIONS, BLOCK = 9, 2
# So that one strong edge cannot drown the rest of its block.
CAP, FAINT = 0.2, 1e-5


def _gradients(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's strength and orientation, in the channel where it is strongest."""
    levels = images.astype(np.float64)
    down, across = np.zeros_like(levels), np.zeros_like(levels)
    down[:, 1:-1] = levels[:, 2:] - levels[:, :-2]
    across[:, :, 1:-1] = levels[:, :, 2:] - levels[:, :, :-2]
    strongest = (down**2 + across**2).argmax(3, keepdims=True)
    down, across = (np.take_along_axis(one, strongest, 3)[..., 0] for one in (down, across))
    degrees = np.rad2deg(np.arctan2(down, across)) % 180
    return np.hypot(down, across), (degrees * ORIENTATIONS / 180).astype(int)


def _of_length_one(blocks: np.ndarray) -> np.ndarray:
    return blocks / np.sqrt((blocks**2).sum(-1, keepdims=True) + FAINT**2)


def histograms(images: np.ndarray, cell: int) -> np.ndarray:
    """Of bytes (n, height, width, channels), in cells of this many pixels a side."""
    count, rows, columns = len(images), images.shape[1] // cell, images.shape[2] // cell
    strength, orientation = (one[:, : rows * cell, : columns * cell] for one in _gradients(images))
    numbered = np.arange(count * rows * columns).reshape(count, rows, columns)
    bins = ORIENTATIONS * numbered.repeat(cell, 1).repeat(cell, 2) + orientation
    sums = np.bincount(bins.ravel(), strength.ravel(), numbered.size * ORIENTATIONS)
    cells = sums.reshape(count, rows, columns, ORIENTATIONS) / cell**2
    windows = np.moveaxis(sliding_window_view(cells, (BLOCK, BLOCK), (1, 2)), 3, -1)
    blocks = windows.reshape(count, -1, BLOCK**2 * ORIENTATIONS)
    return _of_length_one(_of_length_one(blocks).clip(max=CAP)).reshape(count, -1)
