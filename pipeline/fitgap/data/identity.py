"""An image's identity, and the chance draws that follow from it.

Drawing from identities, never from positions, keeps copies together and keeps every image's
side, label noise and rank as the data grow or are reordered.
"""

import hashlib
from collections.abc import Iterable

import numpy as np


def key_of(*parts: bytes) -> int:
    hasher = hashlib.blake2b(digest_size=8)
    for part in parts:
        hasher.update(part)
    return int.from_bytes(hasher.digest(), "little")


def identity(pixels: np.ndarray) -> int:
    return key_of(repr(pixels.shape).encode(), pixels.tobytes())


def identities(images: Iterable[np.ndarray]) -> np.ndarray:
    return np.fromiter(map(identity, images), np.uint64)


def draws(keys: np.ndarray, *purpose: object) -> np.ndarray:
    """A number in [0, 1) for each key, independent across keys and across purposes."""
    mixed = keys ^ np.uint64(key_of(repr(purpose).encode()))
    # The finaliser of SplitMix64: every bit of the input reaches every bit of the output.
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return (mixed >> np.uint64(11)) / 2.0**53
