"""Decodes images in parallel, and packs them into one array on disk."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

import numpy as np

from fitgap.data import images
from fitgap.data.identity import identity
from fitgap.project import paths
from fitgap.text.progress import progress

LARGEST_KEPT_SIDE = 64
# Each thread holds a whole photograph, so more than this would cost gigabytes.
MOST_THREADS = 16
ITEMS_A_TASK = 32

Item = TypeVar("Item")
Made = TypeVar("Made")


def in_parallel(work: Callable[[Item], Made], items: Sequence[Item], title: str) -> Iterator[Made]:
    """In order, and never far ahead. Pillow and hashlib work outside Python's lock."""
    threads = min(MOST_THREADS, os.cpu_count() or 1)
    tasks = (items[at : at + ITEMS_A_TASK] for at in range(0, len(items), ITEMS_A_TASK))
    done = 0
    with ThreadPoolExecutor(threads) as pool, progress(title, len(items), "images") as advance:
        while batch := list(itertools.islice(tasks, 4 * threads)):
            for made in pool.map(lambda task: list(map(work, task)), batch):
                advance(done := done + len(made))
                yield from made


class Packer:
    """Holds decoded images in a file until all are known, since all of them decide the shape."""

    def __init__(self, size: int | None) -> None:
        self.size, self.side = size, size or LARGEST_KEPT_SIDE
        self.identities: list[int] = []
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._places: list[tuple[int, tuple[int, ...]]] = []

    def __enter__(self) -> Self:
        self._waiting = tempfile.TemporaryFile(dir=paths.scratch())
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.close()

    def decode(
        self, names: Sequence[str], pixels_of: Callable[[str], np.ndarray]
    ) -> dict[str, str]:
        """Returns the unreadable names, each with its reason."""

        def one(name: str) -> tuple[np.ndarray, int] | str:
            try:
                pixels = pixels_of(name)
            except images.Unreadable as reason:
                return str(reason)
            # Small images keep their size for now, in case all turn out to share it.
            small = self.size is None and max(pixels.shape[:2]) <= self.side
            kept = pixels if small else images.resize(pixels, self.side, self.side)
            return kept, identity(pixels)

        unreadable = {}
        for name, decoded in zip(names, in_parallel(one, names, "Decoding"), strict=True):
            if isinstance(decoded, str):
                unreadable[name] = decoded
                continue
            pixels, key = decoded
            self.identities.append(key)
            shape = self._shapes.setdefault(pixels.shape, pixels.shape)
            self._places.append((self._waiting.tell(), shape))
            self._waiting.write(pixels.tobytes())
        return unreadable

    def packed(self, order: np.ndarray) -> np.ndarray:
        """The readable images in this order, memory-mapped."""
        sizes = {shape[:2] for shape in self._shapes}
        size = sizes.pop() if len(sizes) == 1 else (self.side, self.side)
        shape = (*size, max(own[2] for own in self._shapes))
        # Written, not mapped for writing: a full disk would then crash with no message.
        with tempfile.TemporaryFile(dir=paths.scratch()) as file:
            for start, own in map(self._places.__getitem__, order):
                self._waiting.seek(start)
                pixels = np.frombuffer(self._waiting.read(own[0] * own[1] * own[2]), np.uint8)
                file.write(images.prepare(pixels.reshape(own), shape).tobytes())
            file.flush()
            return np.memmap(file, np.uint8, "r", shape=(len(order), *shape))
