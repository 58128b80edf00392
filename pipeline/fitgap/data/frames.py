"""Moves a heatmap from a network's grid back onto the picture that it was made from.

A heatmap holds amounts, not intensities: a cell's value is shared among the pixels that it covers,
so the total stays the same at any size.
"""

from collections.abc import Sequence

import numpy as np

from fitgap.config.params import Resize

# Where a picture starts and ends along one axis of a grid, which itself runs from 0 to 1.
Span = tuple[float, float]


def spread(
    grid: np.ndarray, size: Sequence[int], spans: Sequence[Span] = ((0, 1), (0, 1))
) -> np.ndarray:
    """Resamples (..., rows, columns) to (..., height, width) in float32, keeping the sum."""
    row_matrix, column_matrix = map(_sharing_matrix, grid.shape[-2:], size, spans)
    return row_matrix @ grid.astype(np.float32) @ column_matrix.T


def to_original(
    grid: np.ndarray, original_size: Sequence[int], prepared_size: Sequence[int], mode: Resize
) -> np.ndarray:
    """Undoes `images.resize` for a grid that covers the prepared image. Sizes are (height, width).

    What `crop` cut off gets zeros, and what lies on the bars of `pad` is dropped.
    """
    old, new = np.array(original_size[:2]), np.array(prepared_size[:2])
    if mode == "crop":
        length = old * (new / old).max()
        start = (new - length) / 2
    elif mode == "pad":
        length = np.rint(old * (new / old).min()).clip(min=1)
        start = (new - length) // 2
    else:
        length, start = new, np.zeros(2)
    return spread(
        grid, original_size[:2], list(zip(start / new, (start + length) / new, strict=True))
    )


def _sharing_matrix(cells: int, pixels: int, span: Span) -> np.ndarray:
    """Returns the share of each cell that each pixel gets along one axis, (pixels, cells)."""
    edges = cells * np.linspace(*span, pixels + 1).clip(0, 1)[:, None]
    centres = np.arange(cells) + 0.5
    if cells * (span[1] - span[0]) >= pixels:
        shares_before = (edges - centres + 0.5).clip(0, 1)
    else:
        # Linear interpolation. What would spill over a border is mirrored back in.
        mirrored = (centres, -centres, 2 * cells - centres)
        shares_before = np.sum([_triangle_area(edges - peaks) for peaks in mirrored], 0)
    return np.diff(shares_before, axis=0).astype(np.float32)


def _triangle_area(offsets: np.ndarray) -> np.ndarray:
    """Returns the integral of max(0, 1 - |x|) up to each offset."""
    inside = offsets.clip(-1, 1)
    return 0.5 + inside - inside * abs(inside) / 2
