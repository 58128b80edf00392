"""Decodes images in parallel, and packs them into one array on disk."""

import functools
import itertools
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np

from fitgap.config import paths
from fitgap.config.params import Preprocessing, Resize
from fitgap.data import depth, images
from fitgap.data.identity import identity
from fitgap.data.sources.remembered import SMALLEST_KEPT, KeptImages
from fitgap.utils.console import progress
from fitgap.utils.files import array_header

LARGEST_KEPT_SIDE = 64
# Each thread holds a whole photograph, so more than this would cost gigabytes.
MOST_THREADS = 16
ITEMS_A_TASK = 32
# Decoded images wait in memory up to this, and then in a file.
BYTES_IN_MEMORY = 2**28
WHOLE = Preprocessing(resize="stretch")

Item = TypeVar("Item")
Made = TypeVar("Made")


def parallel_map(work: Callable[[Item], Made], items: Sequence[Item], title: str) -> Iterator[Made]:
    """In order, and never far ahead. Pillow and hashlib work outside Python's lock."""
    threads = min(MOST_THREADS, os.cpu_count() or 1)
    size = max(1, min(ITEMS_A_TASK, len(items) // (16 * threads)))
    tasks = (items[at : at + size] for at in range(0, len(items), size))
    done = 0
    with ThreadPoolExecutor(threads) as pool, progress(title, len(items), "images") as advance:
        while batch := list(itertools.islice(tasks, 4 * threads)):
            for made in pool.map(lambda task: list(map(work, task)), batch):
                advance(done := done + len(made))
                yield from made


class Decoded(NamedTuple):
    identity: int
    # Height and width, as the source has it.
    size: tuple[int, ...]
    blank: bool
    # As it waits in the packer's file.
    shape: tuple[int, ...]
    start: int
    # The side of the thumbnail that follows it there, or 0.
    thumbnail: int = 0
    reduced: bool = False


class File(NamedTuple):
    """An image that is still to be decoded."""

    content: bytes
    checksum: str


class Deep(NamedTuple):
    extremes: depth.Range
    whole: bool


@functools.lru_cache(4096)
def _shared(shape: tuple[int, ...]) -> tuple[int, ...]:
    """One tuple for the many images of a size."""
    return shape


class Packer:
    """Holds decoded images until all are known, since all of them decide the shape and order."""

    def __init__(
        self,
        size: int | None,
        resize: Resize = "crop",
        pixel_range: depth.Range | None = None,
        most: int | None = None,
    ) -> None:
        """With no `size`, larger images are brought down to `most`, or else to a thumbnail's."""
        self.size, self.side = size, size or max(most or 0, LARGEST_KEPT_SIDE)
        self.preparation = Preprocessing(resize=resize, pixel_range=pixel_range)
        # Of each readable image.
        self.decoded: list[Decoded] = []
        # The darkest and brightest values of each image that has more than 8 bits.
        self.extremes = np.empty((0, 2))

    def __enter__(self) -> Self:
        self._waiting = tempfile.SpooledTemporaryFile(BYTES_IN_MEMORY, dir=str(paths.scratch_dir()))
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.close()

    @property
    def identities(self) -> list[int]:
        return [one.identity for one in self.decoded]

    def decode(
        self, names: Sequence[str], pixels_of: Callable[[str], np.ndarray | File]
    ) -> dict[str, str]:
        """Returns the unreadable names, each with its reason."""
        found = dict(zip(names, self._pass(names, pixels_of, False), strict=True))
        # Deep images are read twice, since all of them decide the range of each.
        if deep := {name: one for name, one in found.items() if isinstance(one, Deep)}:
            self.extremes = np.array([one.extremes for one in deep.values()])
            whole = all(one.whole for one in deep.values())
            chosen = self.preparation.pixel_range or depth.shared_range(self.extremes, whole)
            self.preparation = self.preparation.model_copy(update={"pixel_range": chosen})
            found |= zip(deep, self._pass(list(deep), pixels_of, True), strict=True)
        self.decoded = [one for name in names if isinstance(one := found[name], Decoded)]
        reduced = {"reduced_jpegs": any(one.reduced for one in self.decoded)}
        self.preparation = self.preparation.model_copy(update=reduced)
        return {name: one for name, one in found.items() if isinstance(one, str)}

    def _pass(
        self, names: Sequence[str], pixels_of: Callable[[str], np.ndarray | File], knows_range: bool
    ) -> Iterator[Decoded | Deep | str]:
        kept = KeptImages(self.size, self.side, self.preparation.resize)

        def one(name: str) -> tuple[bytes, Decoded] | Deep | str:
            try:
                source = pixels_of(name)
                if not isinstance(source, File):
                    return self._of_pixels(source, knows_range)
                worth_keeping = len(source.content) >= SMALLEST_KEPT and not knows_range
                if worth_keeping and (known := kept.get(source.checksum)):
                    key, size, blank, shape, *rest = known[1]
                    return known[0], Decoded(key, tuple(size), blank, tuple(shape), *rest)
                made = self._of_file(source.content, knows_range)
                if worth_keeping and not isinstance(made, Deep):
                    kept.add(source.checksum, *made)
                return made
            except images.UnreadableImageError as reason:
                return str(reason)
            except MemoryError:
                return images.NO_MEMORY

        for made in parallel_map(one, names, "Decoding"):
            if isinstance(made, Deep | str):
                yield made
            else:
                yield made[1]._replace(start=self._waiting.tell())
                self._waiting.write(made[0])

    def _of_pixels(self, stored: np.ndarray, knows_range: bool) -> tuple[bytes, Decoded] | Deep:
        if stored.dtype != np.uint8 and not knows_range:
            return Deep(depth.extremes(stored), stored.dtype.kind != "f")
        return self._shrunk(stored)

    def _of_file(self, content: bytes, knows_range: bool) -> tuple[bytes, Decoded] | Deep:
        if not (size := content.startswith(b"\xff\xd8") and images.large_jpeg_size(content)):
            return self._of_pixels(images.read(content), knows_range)
        pixels, decoded = self._shrunk(images.read(content, self.side))
        # Always by an eighth of its size, so that image_size moves no image to another side.
        if min(size) // self.side < 8:
            decoded = decoded._replace(identity=identity(images.read(content, 1)))
        return pixels, decoded._replace(size=size, reduced=True)

    def _shrunk(self, stored: np.ndarray) -> tuple[bytes, Decoded]:
        pixel_range = self.preparation.pixel_range
        pixels = images.as_bytes(stored, pixel_range)
        # An image keeps its identity, and so its side, even if an unusual range should move.
        unusual = stored.dtype != np.uint8 and pixel_range and not depth.is_usual(pixel_range)
        key = identity(stored.astype(np.float64) if unusual else pixels)
        # Small images keep their size for now, in case all turn out to share it.
        small = self.size is None and max(pixels.shape[:2]) <= self.side
        way = self.preparation.resize
        kept = pixels if small else images.resize(pixels, self.side, self.side, way)
        blank = bool((pixels[0, 0] == pixels[-1]).all() and (pixels[0, 0] == pixels).all())
        decoded = Decoded(key, _shared(pixels.shape[:2]), blank, _shared(kept.shape), 0)
        if way == "stretch" and self.side >= images.THUMBNAIL:
            return kept.tobytes(), decoded
        side = min(images.THUMBNAIL, max(pixels.shape[:2]))
        thumbnail = images.prepare(pixels, (side, side, 1), WHOLE)
        return kept.tobytes() + thumbnail.tobytes(), decoded._replace(thumbnail=side)

    def _waiting_at(self, start: int, shape: tuple[int, ...]) -> np.ndarray:
        self._waiting.seek(start)
        return np.frombuffer(self._waiting.read(math.prod(shape)), np.uint8).reshape(shape)

    def thumbnails(self, order: np.ndarray, packed: np.ndarray) -> np.ndarray | None:
        """None where the packed images serve as well."""
        side = max(one.thumbnail for one in self.decoded)
        if not side or all(one.size == packed.shape[1:3] for one in self.decoded):
            return None
        thumbnails = np.empty((len(order), side, side, 1), np.uint8)
        for row, one in enumerate(map(self.decoded.__getitem__, order)):
            own = self._waiting_at(one.start + math.prod(one.shape), (one.thumbnail,) * 2 + (1,))
            thumbnails[row] = images.resize(own, side, side, "stretch")
        return thumbnails

    def packed(self, order: np.ndarray, path: Path | None = None) -> np.ndarray:
        """The readable images in this order, memory-mapped from a .npy file at `path`."""
        shapes = {one.shape for one in self.decoded}
        sizes = {shape[:2] for shape in shapes}
        side = self.size or max(LARGEST_KEPT_SIDE, *map(max, sizes))
        size = sizes.pop() if len(sizes) == 1 else (side, side)
        shape = (*size, max(own[2] for own in shapes))
        # Written, not mapped for writing: a full disk would then crash with no message.
        with path.open("w+b") if path else tempfile.TemporaryFile(dir=paths.scratch_dir()) as file:
            start = file.write(array_header(np.dtype(np.uint8), (len(order), *shape)))
            for one in map(self.decoded.__getitem__, order):
                pixels = self._waiting_at(one.start, one.shape)
                file.write(images.prepare(pixels, shape, self.preparation).tobytes())
            file.flush()
            return np.memmap(file, np.uint8, "r", start, (len(order), *shape))
