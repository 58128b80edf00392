"""Pairs worth a closer look: each picture's nearest neighbours, whichever way up they are."""

import math

import faiss
import numpy as np

from fitgap.data.siblings.texture import both_ways, cosines

FREQUENCIES = 8
# Up to here an index would cost more to build than it saves.
MOST_WITHOUT_AN_INDEX = 8000
CELLS_SEARCHED = 3
# Sketches that fit worse every way are taken for upright pictures, framed differently.
CLEARLY_TURNED = 0.7
# Whether to transpose, then whether to flip each axis: all the turns and mirror images.
ORIENTATIONS = [(turn, down, across) for turn in (0, 1) for down in (0, 1) for across in (0, 1)]


def sketch(textures: np.ndarray, frequencies: int = FREQUENCIES) -> np.ndarray:
    """The lowest frequencies, down and across, at length 1."""
    low = both_ways(cosines(textures.shape[1])[:frequencies], textures)
    return low / np.linalg.norm(low, axis=(1, 2), keepdims=True).clip(1e-9)


def _without_orientation(sketches: np.ndarray) -> np.ndarray:
    """A flip only changes signs, and transposing swaps a frequency with its opposite."""
    sizes, opposite = abs(sketches), abs(sketches).swapaxes(1, 2)
    upper = np.triu(np.ones(sizes.shape[1:], bool))
    return np.where(upper, np.maximum(sizes, opposite), np.minimum(sizes, opposite))


def neighbours(sketches: np.ndarray, count: int) -> np.ndarray:
    """The rows of each one's nearest, itself among them. A row of -1 is none."""
    vectors = np.ascontiguousarray(sketches.reshape(len(sketches), -1))
    kind = (
        "Flat" if len(vectors) <= MOST_WITHOUT_AN_INDEX else f"IVF{math.isqrt(len(vectors))},Flat"
    )
    index = faiss.index_factory(vectors.shape[1], kind, faiss.METRIC_INNER_PRODUCT)
    if lists := faiss.try_extract_index_ivf(index):
        lists.nprobe, lists.cp.max_points_per_centroid = CELLS_SEARCHED, 64
    index.train(vectors)
    index.add(vectors)
    return index.search(vectors, count)[1]


def turned_neighbours(sketches: np.ndarray, count: int) -> np.ndarray:
    return neighbours(_without_orientation(sketches), count)


def as_pairs(nearest: np.ndarray) -> np.ndarray:
    """Each pair once, with the lower row first."""
    count, rows = len(nearest), np.arange(len(nearest))[:, None]
    codes = np.minimum(rows, nearest) * count + np.maximum(rows, nearest)
    return np.column_stack(np.divmod(np.unique(codes[(nearest >= 0) & (nearest != rows)]), count))


def best_orientations(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """For pairs of sketches: which of `ORIENTATIONS` lays the other best over the one."""
    odd = (-1.0) ** np.arange(one.shape[1], dtype=np.float32)
    signs = np.stack([np.outer(odd**down, odd**across) for _, down, across in ORIENTATIONS[:4]])
    products = (one * other, one * other.swapaxes(1, 2))
    fits = np.hstack([own.reshape(len(own), -1) @ signs.reshape(4, -1).T for own in products])
    return np.where(fits.max(1) >= CLEARLY_TURNED, fits.argmax(1), 0)


def oriented(pictures: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    for number in np.unique(orientations[orientations > 0]):
        turn, down, across = ORIENTATIONS[number]
        own = pictures[orientations == number]
        own = own.swapaxes(1, 2) if turn else own
        pictures[orientations == number] = own[:, :: 1 - 2 * down, :: 1 - 2 * across]
    return pictures
