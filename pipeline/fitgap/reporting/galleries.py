"""Images large enough to judge, with their names as text that can be searched and copied."""

import io
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL.Image import Resampling

from fitgap.config.params import DataConfig
from fitgap.data import images, sources
from fitgap.data.dataset import Dataset
from fitgap.data.sources.collection import in_natural_order
from fitgap.errors import UserError

SIDE = 224
FOLDER = "figures/photos"


@dataclass(frozen=True)
class Photo:
    path: str
    # Its name in the source.
    name: str
    caption: str
    label: str = ""
    # The class that a model takes it for.
    said: str = ""


@dataclass(frozen=True)
class Gallery:
    title: str
    photos: Sequence[Photo]
    note: str = ""

    @property
    def classes(self) -> list[str]:
        return in_natural_order({photo.label for photo in self.photos})


def varied(dataset: Dataset, rows: np.ndarray, most: int) -> list[int]:
    """Positions in `rows`: one of each set of siblings, and each class in turn, in their order."""
    keys = np.where(dataset.has_siblings, dataset.split_keys, dataset.identities)[rows]
    distinct = np.sort(np.unique(keys, return_index=True)[1]).tolist()
    turns: Counter[int] = Counter()

    def turn(at: int) -> int:
        turns[label := dataset.labels[rows[at]]] += 1
        return turns[label]

    return sorted(distinct, key=turn)[:most]


class ThumbnailCache(ExitStack):
    """Makes pictures of a data set's images: from the source, where that shows more."""

    def __init__(self, reports: Path, dataset: Dataset, data: DataConfig | None = None) -> None:
        super().__init__()
        self.reports, self.dataset, self.data = reports, dataset, data
        # By their paths. The page holds them all, and only those that README.md shows are saved.
        self.files: dict[str, bytes] = {}

    @cached_property
    def _originals(self) -> Callable[..., np.ndarray] | None:
        # Images from Python have no source.
        with suppress(UserError):
            return self.enter_context(sources.originals(self.data)) if self.data else None
        return None

    def _pixels(self, row: int) -> np.ndarray:
        dataset, pixels = self.dataset, np.asarray(self.dataset.inputs[row])
        sizes = dataset.originals
        if sizes is not None and tuple(sizes[row, :2]) != pixels.shape[:2] and self._originals:
            with suppress(images.UnreadableImageError):
                original = self._originals(dataset.names[row], SIDE)
                return images.as_bytes(original, dataset.preparation.pixel_range)
        return pixels

    def photo(self, row: int, caption: str, said: str = "") -> Photo:
        dataset, image = self.dataset, images.as_image(self._pixels(row))
        scale = SIDE / max(image.size)
        size = [max(1, round(side * scale)) for side in image.size]
        # A small image shows its pixels as squares, which PNG keeps sharp.
        sharp = scale > 3
        way, suffix = (Resampling.NEAREST, "png") if sharp else (Resampling.LANCZOS, "jpeg")
        image.resize(size, way).save(file := io.BytesIO(), suffix)
        self.files[path := f"{FOLDER}/{row}.{suffix}"] = file.getvalue()
        return Photo(path, dataset.names[row], caption, dataset.classes[dataset.labels[row]], said)
