"""A data set's pictures as textures, and how alike any two of them are."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from fitgap.data.images import THUMBNAIL
from fitgap.data.siblings import alignment, candidates
from fitgap.data.siblings.texture import freedom, grey_squares, logarithms, shrunk, texture
from fitgap.utils.console import progress

SMALL, MIDDLE = 14, 28
# A shared frame or watermark correlates weakly, and no amount of detail makes that sure.
MOST_FREEDOM = 300
# Pixels agree wherever the lighting is alike, so they count only with this much texture in common.
LEAST_CORRELATION = 0.6
OUTLINE_FREQUENCIES = 5
VALUES_A_PASS = 2**17

Made = TypeVar("Made")


class Likeness(NamedTuple):
    """One value a pair."""

    # The textures' correlation, in standard errors of what chance gives such pictures.
    evidence: np.ndarray
    # The correlation of the pixels themselves.
    pixels: np.ndarray
    same_texture: np.ndarray


def _correlation(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    def dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.einsum("nij,nij->n", first, second)

    return dot(one, other) / np.sqrt(dot(one, one) * dot(other, other) + 1e-12)


class Pictures:
    def __init__(self, images: np.ndarray, rows: np.ndarray) -> None:
        """These rows of bytes (n, height, width, channels)."""
        count, full = len(rows), min(THUMBNAIL, max(images.shape[1:3]))
        self.sizes = sorted({min(side, full) for side in (SMALL, MIDDLE, full)})
        self.grey = np.empty((count, full, full), np.uint8)
        self.textures = [np.empty((count, side, side), np.int8) for side in self.sizes]
        self.freedom = np.empty((len(self.sizes), count), np.float32)

        def describe(part: slice) -> tuple[np.ndarray, np.ndarray]:
            self.grey[part] = grey_squares(images[rows[part]], full)
            levels = logarithms(self.grey[part])
            for level, side in enumerate(self.sizes):
                own = texture(shrunk(levels, side))
                self.textures[level][part] = np.rint(32 * own).clip(-127, 127)
                self.freedom[level, part] = freedom(own).clip(max=MOST_FREEDOM)
            small = self.textures[0][part].astype(np.float32)
            return candidates.sketch(small), candidates.sketch(levels, OUTLINE_FREQUENCIES)

        described = self._in_passes(describe, count, "Looking for siblings", "images")
        self.sketches, self.outlines = map(np.concatenate, zip(*described, strict=True))

    def _in_passes(
        self, work: Callable[[slice], Made], count: int, title: str, unit: str
    ) -> list[Made]:
        step, made = VALUES_A_PASS // self.grey[0].size, []
        with (
            threadpool_limits(1),
            ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool,
            progress(title, count, unit) as advance,
        ):
            for own in pool.map(work, (slice(at, at + step) for at in range(0, count, step))):
                made.append(own)
                advance(min(count, len(made) * step))
        return made

    def compare(self, pairs: np.ndarray) -> Likeness:
        parts = self._in_passes(
            lambda part: self._likeness(pairs[part]), len(pairs), "Comparing", "pairs"
        )
        empty = Likeness(np.empty(0), np.empty(0), np.empty(0, bool))
        return Likeness(*map(np.concatenate, zip(empty, *parts, strict=True)))

    def _likeness(self, pairs: np.ndarray) -> Likeness:
        first, second = pairs.T
        turns = candidates.best_orientations(self.sketches[first], self.sketches[second])

        def laid_out(stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            turned = candidates.oriented(stored[second], turns)
            return stored[first].astype(np.float32), turned.astype(np.float32)

        levels = [laid_out(own) for own in self.textures]
        across = np.full(len(pairs), alignment.UNMOVED)
        for level in (levels[0], *levels[:2]):
            down, across = alignment.improved(*level, across)
        evidence = best = np.zeros(len(pairs))
        for level, free in list(zip(levels, self.freedom, strict=True))[-2:]:
            aligned = _correlation(*alignment.overlaid(*level, down, across))
            own = np.maximum(aligned, _correlation(*level)).clip(0, 0.999)
            evidence = np.maximum(evidence, np.arctanh(own) * np.sqrt(free[pairs].min(1)))
            best = np.maximum(best, own)
        centred = (own - own.mean((1, 2), keepdims=True) for own in laid_out(self.grey))
        return Likeness(evidence, _correlation(*centred), best >= LEAST_CORRELATION)
