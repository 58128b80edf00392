"""Decodes a collection's images in parallel, and packs them into one array on disk."""

import dataclasses
import hashlib
import itertools
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import PIL

from fitgap.config import fingerprints, paths
from fitgap.config.params import DataConfig, Preprocessing
from fitgap.data import images, scaling
from fitgap.data.identity import identity
from fitgap.data.sources.collection import Collection
from fitgap.utils.console import progress
from fitgap.utils.files import array_header, digest, read_checksummed, write_checksummed

# Without data.image_size or an encoder, larger images are shrunk to this.
DEFAULT_SIZE = 64
# Each thread holds a whole photograph, so more than this would cost gigabytes.
MAX_THREADS = 16
MAX_ITEMS_PER_TASK = 32
# Decoded images are buffered in memory up to this, and then in a file.
MAX_BUFFER_BYTES = 2**28
# A smaller file is decoded as quickly as it would be read from the cache.
MIN_CACHED_FILE_BYTES = 12_000
# libjpeg can decode at down to one part in this many.
MAX_JPEG_REDUCTION = 8

_STRETCH = Preprocessing(resize="stretch")

T = TypeVar("T")
R = TypeVar("R")


def parallel_map(function: Callable[[T], R], items: Sequence[T], title: str) -> Iterator[R]:
    """Map in threads, in order, with a progress bar, and never far ahead of the consumer.

    Threads are enough because Pillow and hashlib release the GIL.
    """
    threads = min(MAX_THREADS, os.cpu_count() or 1)
    task_size = max(1, min(MAX_ITEMS_PER_TASK, len(items) // (16 * threads)))
    tasks = (items[start : start + task_size] for start in range(0, len(items), task_size))
    done = 0
    with ThreadPoolExecutor(threads) as pool, progress(title, len(items), "images") as advance:
        while next_tasks := list(itertools.islice(tasks, 4 * threads)):
            for results in pool.map(lambda task: list(map(function, task)), next_tasks):
                done += len(results)
                advance(done)
                yield from results


@dataclass(frozen=True, slots=True)
class FileInfo:
    checksum: str
    size: int
    # The first two bytes as a number, which tell the file's format.
    signature: int


@dataclass(frozen=True, slots=True)
class ImageInfo:
    """What is known of a decoded image apart from its pixels."""

    identity: int
    # The height and width in the source.
    original_size: tuple[int, ...]
    is_blank: bool
    # The shape of the buffered pixels, and the size of the thumbnail that follows them, or 0.
    shape: tuple[int, ...]
    thumbnail_size: int
    is_reduced_jpeg: bool = False


@dataclass(frozen=True)
class _DecodedImage:
    info: ImageInfo
    # The pixels, then the thumbnail if there is one.
    content: bytes


@lru_cache(4096)
def _intern(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return one tuple for all the images of a size, to save memory."""
    return shape


def _deep_identity(original: np.ndarray, common_range: images.PixelRange) -> int:
    """Identify a deep image by its bytes on a standard scale, or else by its own values.

    Any other range can move as images are added, which must not change an identity.
    """
    low, high = images.measure_range(original)
    slack = images.FLOAT_OVERSHOOT * common_range[1]
    if images.is_standard_range(common_range) and -slack <= low <= high <= common_range[1] + slack:
        return identity(images.to_uint8(original, common_range))
    return identity(original.astype(np.float64))


class _ImageCache:
    """Decoded images in .fitgap/, by the checksums of their files. A damaged entry is a miss."""

    def __init__(self, settings: object) -> None:
        code = fingerprints.package_code(fingerprints.STAGE_CODE["download"])
        version = digest(code, PIL.__version__, settings)
        self._folder = paths.cache_dir() / paths.IMAGE_CACHE / version

    def get(self, checksum: str) -> _DecodedImage | None:
        entry = None if paths.ignores_caches() else read_checksummed(self._folder / checksum)
        if not entry:
            return None
        header, _, content = entry.partition(b"\n")
        fields = json.loads(header)
        for name in ("original_size", "shape"):
            fields[name] = _intern(tuple(fields[name]))
        return _DecodedImage(ImageInfo(**fields), content)

    def put(self, checksum: str, image: _DecodedImage) -> None:
        header = json.dumps(dataclasses.asdict(image.info)).encode()
        # Another thread may be writing the entry for a copy of the same file.
        with suppress(FileNotFoundError):
            write_checksummed(self._folder / checksum, header + b"\n" + image.content)


class Decoder:
    """Decodes images into a buffer, and then packs them.

    The two steps are apart because the final shape and order depend on all the images.
    """

    def __init__(self, collection: Collection, data: DataConfig) -> None:
        self.preprocessing = Preprocessing(resize=data.resize, pixel_range=data.pixel_range)
        # By name, of each image that was decoded and of each file that was read.
        self.image_info: dict[str, ImageInfo] = {}
        self.file_info: dict[str, FileInfo] = {}
        # The darkest and brightest values (n, 2) of the images that have more than 8 bits.
        self.deep_ranges = np.empty((0, 2))

        self._collection = collection
        self._is_denoised = data.task == "denoised"
        self._fixed_size = data.image_size
        self._max_size = data.image_size or max(data.encoder_size or 0, DEFAULT_SIZE)
        self._cache = _ImageCache([self._fixed_size, self._max_size, data.resize])
        self._offsets: dict[str, int] = {}
        self._unreadable: dict[str, str] = {}
        self._is_range_known = False

    def __enter__(self) -> Self:
        self._buffer = tempfile.SpooledTemporaryFile(MAX_BUFFER_BYTES, dir=str(paths.scratch_dir()))
        return self

    def __exit__(self, *_: object) -> None:
        self._buffer.close()

    def decode(self, names: Sequence[str]) -> dict[str, str]:
        """Decode these images. Return the names of the unreadable ones, each with the reason."""
        deep = self._decode_into_buffer(names)
        # Deep images are read a second time, once all of them have decided their common range.
        if deep:
            self.deep_ranges = np.array([image.typical_range for image in deep.values()])
            has_bytes = bool(self.image_info)
            pixel_range, scale = scaling.choose_scale(
                list(deep.values()), self.preprocessing.pixel_range, has_bytes
            )
            if self._is_denoised:
                # That task makes its images from the bytes, so bytes are what its model is given.
                scale = scale.model_copy(update={"byte_range": pixel_range})
            self.preprocessing = self.preprocessing.model_copy(
                update={"pixel_range": pixel_range, "scale": scale}
            )
            self._is_range_known = True
            self._decode_into_buffer(list(deep))
        reduced = any(info.is_reduced_jpeg for info in self.image_info.values())
        self.preprocessing = self.preprocessing.model_copy(update={"reduced_jpegs": reduced})
        return {name: self._unreadable[name] for name in names if name in self._unreadable}

    def pack(self, names: Sequence[str], path: Path | None) -> np.ndarray:
        """Return these images as uint8 (n, height, width, channels), mapped from a .npy file.

        The file is written to `path`, or else is temporary.
        """
        shapes = {self.image_info[name].shape for name in names}
        sizes = {shape[:2] for shape in shapes}
        if len(sizes) == 1:
            height, width = sizes.pop()
        else:
            height = width = self._fixed_size or max(DEFAULT_SIZE, *map(max, sizes))
        shape = (height, width, max(channels for _, _, channels in shapes))
        # Written, not mapped for writing: with a map, a full disk would crash with no message.
        with path.open("w+b") if path else tempfile.TemporaryFile(dir=paths.scratch_dir()) as file:
            header_size = file.write(array_header(np.dtype(np.uint8), (len(names), *shape)))
            for name in names:
                pixels = self._read_buffer(self._offsets[name], self.image_info[name].shape)
                file.write(images.prepare(pixels, shape, self.preprocessing).tobytes())
            file.flush()
            return np.memmap(file, np.uint8, "r", header_size, (len(names), *shape))

    def pack_thumbnails(self, names: Sequence[str], inputs: np.ndarray) -> np.ndarray | None:
        """Return grey thumbnails (n, size, size, 1), or None where `inputs` serve as well."""
        infos = [self.image_info[name] for name in names]
        size = max(info.thumbnail_size for info in infos)
        if not size or all(info.original_size == inputs.shape[1:3] for info in infos):
            return None
        thumbnails = np.empty((len(names), size, size, 1), np.uint8)
        for row, (name, info) in enumerate(zip(names, infos, strict=True)):
            offset = self._offsets[name] + math.prod(info.shape)
            thumbnail = self._read_buffer(offset, (info.thumbnail_size, info.thumbnail_size, 1))
            thumbnails[row] = images.resize(thumbnail, size, size, "stretch")
        return thumbnails

    def _read_buffer(self, offset: int, shape: tuple[int, ...]) -> np.ndarray:
        self._buffer.seek(offset)
        return np.frombuffer(self._buffer.read(math.prod(shape)), np.uint8).reshape(shape)

    def _decode_into_buffer(self, names: Sequence[str]) -> dict[str, scaling.Measures]:
        """Decode the images, and return those that have to wait for the range."""
        deep = {}
        results = parallel_map(self._try_decode, names, "Reading the images")
        for name, result in zip(names, results, strict=True):
            if isinstance(result, _DecodedImage):
                self.image_info[name], self._offsets[name] = result.info, self._buffer.tell()
                self._buffer.write(result.content)
            elif isinstance(result, scaling.Measures):
                deep[name] = result
            else:
                self._unreadable[name] = result
        return deep

    def _try_decode(self, name: str) -> _DecodedImage | scaling.Measures | str:
        """Decode one image in a worker thread. Return the reason if it is unreadable."""
        try:
            if self._collection.has_files:
                return self._decode_file(name)
            return self._shrink_unless_deep(self._collection.read(name))
        except images.UnreadableImageError as error:
            return str(error)
        except MemoryError:
            return images.OUT_OF_MEMORY

    def _decode_file(self, name: str) -> _DecodedImage | scaling.Measures:
        content = self._collection.read_file(name)
        checksum = hashlib.sha256(content).hexdigest()
        self.file_info[name] = FileInfo(checksum, len(content), int.from_bytes(content[:2]))
        # A deep image is never cached, since its 8 bits depend on the other images.
        use_cache = len(content) >= MIN_CACHED_FILE_BYTES and not self._is_range_known
        if use_cache and (cached := self._cache.get(checksum)):
            return cached
        image: _DecodedImage | scaling.Measures
        if jpeg_size := images.large_jpeg_size(content):
            image = self._decode_large_jpeg(content, jpeg_size)
        else:
            image = self._shrink_unless_deep(images.read(content))
        if use_cache and isinstance(image, _DecodedImage):
            self._cache.put(checksum, image)
        return image

    def _decode_large_jpeg(self, content: bytes, original_size: tuple[int, int]) -> _DecodedImage:
        image = self._shrink(images.read(content, self._max_size))
        info = dataclasses.replace(image.info, original_size=original_size, is_reduced_jpeg=True)
        # Its identity always comes from the smallest scale, so that image_size changes no split.
        if min(original_size) // self._max_size < MAX_JPEG_REDUCTION:
            info = dataclasses.replace(info, identity=identity(images.read(content, 1)))
        return _DecodedImage(info, image.content)

    def _shrink_unless_deep(self, original: np.ndarray) -> _DecodedImage | scaling.Measures:
        if original.dtype != np.uint8 and not self._is_range_known:
            return scaling.measure(original)
        return self._shrink(original)

    def _shrink(self, original: np.ndarray) -> _DecodedImage:
        pixel_range, mode = self.preprocessing.pixel_range, self.preprocessing.resize
        scale = self.preprocessing.scale
        linear_range = scale.linear_range if scale else None
        pixels = images.to_uint8(original, pixel_range, linear_range)
        original_size = pixels.shape[:2]
        if original.dtype == np.uint8 or not pixel_range:
            key = identity(pixels)
        else:
            key = _deep_identity(original, linear_range or pixel_range)
        # The first test is cheap, and rules out nearly every image.
        is_blank = bool((pixels[-1] == pixels[0, 0]).all() and (pixels == pixels[0, 0]).all())

        # Small images keep their size until packing, in case all turn out to share it.
        if self._fixed_size is None and max(original_size) <= self._max_size:
            resized = pixels
        else:
            resized = images.resize(pixels, self._max_size, self._max_size, mode)
        content, thumbnail_size = resized.tobytes(), 0
        # The sibling search needs the whole picture, and enough of its detail.
        if mode != "stretch" or self._max_size < images.THUMBNAIL_SIZE:
            thumbnail_size = min(images.THUMBNAIL_SIZE, max(original_size))
            thumbnail = images.prepare(pixels, (thumbnail_size, thumbnail_size, 1), _STRETCH)
            content += thumbnail.tobytes()
        shape = _intern(resized.shape)
        info = ImageInfo(key, _intern(original_size), is_blank, shape, thumbnail_size)
        return _DecodedImage(info, content)
