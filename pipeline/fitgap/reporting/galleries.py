"""Images large enough to judge, with their names as text that can be searched and copied."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL.Image import Resampling

from fitgap.data import images, sources
from fitgap.data.dataset import Dataset
from fitgap.errors import UserError
from fitgap.settings.params import Data

SIDE = 224
FOLDER = "figures/photos"


@dataclass(frozen=True)
class Photo:
    path: str
    # Its name in the source.
    name: str
    caption: str


@dataclass(frozen=True)
class Gallery:
    title: str
    photos: Sequence[Photo]


class Darkroom(ExitStack):
    """Writes a data set's images into the reports: from the source, where that shows more."""

    def __init__(self, reports: Path, dataset: Dataset, data: Data | None = None) -> None:
        super().__init__()
        self.reports, self.dataset, self.data = reports, dataset, data

    @cached_property
    def _originals(self) -> Callable[[str], np.ndarray] | None:
        # Images from Python have no source.
        with suppress(UserError):
            return self.enter_context(sources.originals(self.data)) if self.data else None
        return None

    def _pixels(self, row: int) -> np.ndarray:
        dataset, pixels = self.dataset, np.asarray(self.dataset.inputs[row])
        sizes = dataset.originals
        if sizes is not None and tuple(sizes[row, :2]) != pixels.shape[:2] and self._originals:
            with suppress(images.Unreadable):
                original = self._originals(dataset.names[row])
                return images.as_bytes(original, dataset.preparation.pixel_range)
        return pixels

    def photo(self, row: int, caption: str) -> Photo:
        image = images.as_image(self._pixels(row))
        scale = SIDE / max(image.size)
        size = [max(1, round(side * scale)) for side in image.size]
        # A small image shows its pixels as squares, which PNG keeps sharp.
        way, suffix = (Resampling.NEAREST, "png") if scale > 2 else (Resampling.LANCZOS, "jpeg")
        (self.reports / FOLDER).mkdir(parents=True, exist_ok=True)
        image.resize(size, way).save(self.reports / (path := f"{FOLDER}/{row}.{suffix}"))
        return Photo(path, self.dataset.names[row], caption)
