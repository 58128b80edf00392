"""Galleries of the data set's images, large enough to judge, with their names as text."""

import io
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from PIL.Image import Image, Resampling

from fitgap.config.params import DataConfig
from fitgap.data import images, sources
from fitgap.data.dataset import HEIGHT, WIDTH, Dataset
from fitgap.data.sources.collection import natural_sorted
from fitgap.errors import UserError

THUMBNAIL_SIZE = 224
# An image that is enlarged more than this shows its pixels as squares.
MAX_SMOOTH_SCALE = 3
FOLDER = "figures/photos"


@dataclass(frozen=True)
class Photo:
    # The thumbnail's path, relative to the reports.
    path: str
    # The image's name in the source.
    name: str
    caption: str
    label: str = ""
    predicted: str = ""


@dataclass(frozen=True)
class Gallery:
    title: str
    photos: Sequence[Photo]
    note: str = ""
    # Whether each photo is a picture beside its heatmap.
    wide: bool = False

    @property
    def classes(self) -> list[str]:
        return natural_sorted({photo.label for photo in self.photos})


def scale_picture(image: Image, size: int) -> Image:
    """Scales an image for display, so that its longer side has this size."""
    scale = size / max(image.size)
    resampling = Resampling.NEAREST if scale > MAX_SMOOTH_SCALE else Resampling.LANCZOS
    return image.resize([max(1, round(length * scale)) for length in image.size], resampling)


class ThumbnailCache:
    """Makes thumbnails of a data set's images, and holds their files in memory.

    Use it as a context manager: it opens the source to read images that the data set has resized.
    `data` is None for images that came from Python.
    """

    def __init__(self, dataset: Dataset, data: DataConfig | None = None) -> None:
        self.dataset = dataset
        self.data = data
        # By path. report.html embeds them all, and only those that README.md shows are saved.
        self.files: dict[str, bytes] = {}
        self._open_sources = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open_sources.close()

    def add(self, row: int, caption: str, predicted: str = "") -> Photo:
        """Makes the thumbnail of an image, and returns its entry for a gallery."""
        image = images.to_pil(self.read_pixels(row))
        file_format = "png" if MAX_SMOOTH_SCALE * max(image.size) < THUMBNAIL_SIZE else "jpeg"
        thumbnail = scale_picture(image, THUMBNAIL_SIZE)
        return self.add_drawn(thumbnail, f"{row}.{file_format}", row, caption, predicted)

    def add_drawn(
        self, drawing: Image, file_name: str, row: int, caption: str, predicted: str = ""
    ) -> Photo:
        """Like `add`, for a picture that the caller has drawn of an image."""
        buffer, path = io.BytesIO(), f"{FOLDER}/{file_name}"
        drawing.save(buffer, file_name.rpartition(".")[2])
        self.files[path] = buffer.getvalue()
        label = self.dataset.classes[self.dataset.labels[row]]
        return Photo(path, self.dataset.names[row], caption, label, predicted)

    def read_pixels(self, row: int) -> np.ndarray:
        """Returns the source's image if the data set's is resized, or else the data set's."""
        dataset = self.dataset
        pixels = np.asarray(dataset.inputs[row])
        if dataset.file_info is None:
            return pixels
        original_shape = (dataset.file_info[row, HEIGHT], dataset.file_info[row, WIDTH])
        if original_shape == pixels.shape[:2] or self._read_original is None:
            return pixels
        try:
            original = self._read_original(dataset.names[row], THUMBNAIL_SIZE)
            scale = dataset.preprocessing.scale
            linear_range = scale.linear_range if scale else None
            return images.to_uint8(original, dataset.preprocessing.pixel_range, linear_range)
        except images.UnreadableImageError:
            return pixels

    @cached_property
    def _read_original(self) -> Callable[..., np.ndarray] | None:
        """A function that reads an image from the source, or None if that cannot be opened."""
        if self.data is None:
            return None
        try:
            return self._open_sources.enter_context(sources.open_originals(self.data))
        except UserError:
            return None
