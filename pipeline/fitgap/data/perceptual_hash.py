"""Perceptual hashes, by which a model recognises its images after they were saved again.

A hash is the signs of an image's lowest DCT coefficients: 18 bytes, which resizing and compression
hardly change.
"""

import numpy as np

from fitgap.data.dataset import Dataset
from fitgap.data.images import LUMA_WEIGHTS

FREQUENCIES = 12
# Photos that were halved in size and saved at JPEG quality 50 stay within this distance.
MAX_DISTANCE = 0.015
VALUES_PER_BATCH = 2**22
NO_MATCH = -1


def hash_images(dataset: Dataset) -> dict[str, np.ndarray]:
    """Return each image's `identity` (n,) and `hash` (n, 18). A built-in source needs none."""
    if not dataset.is_user_data:
        return {}
    signs = _coefficients(dataset, np.arange(len(dataset))) > 0
    return {"identity": np.array(dataset.identities), "hash": np.packbits(signs, axis=1)}


def match_hashes(dataset: Dataset, rows: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return for each row the index of the hash of the same picture, or NO_MATCH.

    The distance is the share of the signs that differ. Each sign weighs as much as the row's own
    coefficient, since compression flips only those near zero.
    """
    coefficients = _coefficients(dataset, rows)
    weighted_signs = coefficients / abs(coefficients).sum(1, keepdims=True).clip(1e-9)
    stored_signs = 2 * np.unpackbits(hashes, axis=1).astype(np.float32) - 1
    matches = []
    for batch in np.array_split(weighted_signs, 1 + len(rows) * len(hashes) // VALUES_PER_BATCH):
        distances = (1 - batch @ stored_signs.T) / 2
        matches.append(np.where(distances.min(1) <= MAX_DISTANCE, distances.argmin(1), NO_MATCH))
    return np.concatenate(matches)


def _coefficients(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """Return the lowest DCT coefficients (rows, FREQUENCIES**2) of the whole pictures, in grey."""
    # There are thumbnails wherever the inputs are cropped, padded or small.
    images = dataset.inputs if dataset.thumbnails is None else dataset.thumbnails
    _, height, width, channels = images.shape
    luma = np.array(LUMA_WEIGHTS if channels == 3 else [1], np.float32)
    batches = []
    for batch in np.array_split(rows, 1 + len(rows) * images[0].size // VALUES_PER_BATCH):
        batches.append(_cosines(height) @ (images[batch] @ luma) @ _cosines(width).T)
    # Pictures have less contrast at higher frequencies. This evens it out, and drops the mean.
    frequencies = np.arange(FREQUENCIES, dtype=np.float32)
    whitened = np.concatenate(batches) * np.hypot(frequencies[:, None], frequencies)
    return whitened.reshape(len(rows), FREQUENCIES**2)


def _cosines(length: int) -> np.ndarray:
    """Return the first rows (FREQUENCIES, length) of the DCT's matrix."""
    positions = (np.arange(length) + 0.5) / length
    return np.cos(np.pi * np.outer(np.arange(FREQUENCIES), positions)).astype(np.float32)
