"""An image's identity, a hash of its pixels, and random draws that are seeded by it.

Drawing from identities instead of row numbers keeps copies together. It also keeps each image's
split, label noise and subsampling rank when the data grow or are reordered.
"""

import hashlib
from collections.abc import Iterable

import numpy as np


def hash_key(*parts: bytes) -> int:
    """Return a 64-bit hash of the concatenated parts."""
    hasher = hashlib.blake2b(digest_size=8)
    for part in parts:
        hasher.update(part)
    return int.from_bytes(hasher.digest(), "little")


def identity(pixels: np.ndarray) -> int:
    return hash_key(repr(pixels.shape).encode(), pixels.tobytes())


def identities(images: Iterable[np.ndarray]) -> np.ndarray:
    return np.fromiter(map(identity, images), np.uint64)


def draws(keys: np.ndarray, *purpose: object) -> np.ndarray:
    """Return a uniform number in [0, 1) for each key, independent across keys and purposes."""
    mixed = keys ^ np.uint64(hash_key(repr(purpose).encode()))
    # The finaliser of SplitMix64: every bit of the input affects every bit of the output.
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return (mixed >> np.uint64(11)) / 2.0**53
