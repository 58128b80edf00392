"""Images in memory, brought to the form that every source of files takes."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fitgap.config import paths
from fitgap.config.params import DataConfig
from fitgap.data import sources
from fitgap.data.dataset import SPLITS, TEST, TRAIN, Dataset
from fitgap.data.sources import arrays, own
from fitgap.data.sources.collection import Collection, Entry, normal
from fitgap.errors import UserError
from fitgap.serving.model import as_array, pixels_of

TITLE = "Images from Python"


def _column(name: str, values: Any, count: int) -> np.ndarray:
    if not hasattr(values, "__len__") or isinstance(values, str):
        raise UserError(f"{name} should have a value for each image, not be {values!r}.")
    try:
        array = as_array(values)
    except ValueError:
        raise UserError(f"{name} should have one value for each image, not lists.") from None
    if len(array) != count:
        raise UserError(f"There are {count:,} images, but {len(array):,} {name}.")
    if array.dtype.kind in "fO" and any(
        one is None or one != one for one in array.ravel().tolist()
    ):
        raise UserError(f"Some of the {name} are missing. Leave those images out.")
    return array


def _from_data_set(data_set: Any) -> tuple[list[Any], list[Any]]:
    """Read once, since a transform can be random; from a seed, so that a second call agrees."""
    torch.manual_seed(0)
    indexed = hasattr(data_set, "__len__") and not isinstance(
        data_set, torch.utils.data.IterableDataset
    )
    pairs = (data_set[at] for at in range(len(data_set))) if indexed else data_set
    inner = data_set
    while isinstance(inner, torch.utils.data.Subset):
        inner = inner.dataset
    names = None if getattr(inner, "target_transform", None) else getattr(inner, "classes", None)
    pictures, labels = [], []
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UserError("A data set should give pairs of an image and its label.")
        pictures.append(_light(pair[0]))
        label = pair[1].tolist() if hasattr(pair[1], "tolist") else pair[1]
        labels.append(names[label] if names and isinstance(label, int) else label)
    return pictures, labels


def _light(image: Any) -> Any:
    """Photographs would fill the memory, so they are shrunk to the most that fitgap takes."""
    if isinstance(image, Image.Image) and max(image.size) > 1024:
        image = image.copy()
        image.thumbnail((1024, 1024))
    return image


def _side(prefix: str, images: Any, labels: Any) -> tuple[Callable[[int], Any], list[str]]:
    """A function from a row to its image, and the labels."""
    if isinstance(images, torch.utils.data.Dataset):
        images, own_labels = _from_data_set(images)
        labels = own_labels if labels is None else labels
    if isinstance(images, np.ndarray | torch.Tensor) and str(images.dtype)[:2] not in ("ob", "<U"):
        images = arrays.stack_of(f"{prefix}images", as_array(images))
    elif hasattr(images, "tolist"):
        images = images.tolist()
    if not isinstance(images, Sequence | np.ndarray) or isinstance(images, str | bytes):
        raise UserError(
            f"{prefix}images should be an array, a tensor, a list of images or a data set, not "
            f"{type(images).__name__}."
        )
    if not len(images):
        raise UserError(f"There are no {prefix}images.")
    if labels is None:
        raise UserError(f"{prefix}labels are missing. Give one for each image.")
    column = _column(f"{prefix}labels", labels, len(images))
    return images.__getitem__, arrays.label_names(f"{prefix}labels", column, len(images))


def collect(images: Any, labels: Any, test: Any, groups: Any) -> Collection | None:
    """None if `images` names a source."""
    if isinstance(images, str | os.PathLike):
        for key, value in {"labels": labels, "test": test, "groups": groups}.items():
            if value is not None:
                raise UserError(f"{key} goes with images in memory. {images} brings its own.")
        return None
    splits = {TRAIN: _side("", images, labels)}
    if isinstance(test, torch.utils.data.Dataset):
        test = (test, None)
    if test is not None:
        if not isinstance(test, tuple | list) or len(test) != 2:
            raise UserError("test should be a pair, (images, labels), or a data set.")
        splits[TEST] = _side("test ", *test)
    entries = [
        Entry(f"{SPLITS[side]} {row}", label, side)
        for side, (_, names) in splits.items()
        for row, label in enumerate(names)
    ]
    if groups is not None:
        # They may go on through the test images. If not, each of those is a group of its own.
        whole = hasattr(groups, "__len__") and len(groups) == len(entries)
        keys = _column("groups", groups, len(entries if whole else splits[TRAIN][1])).tolist()
        names = [normal(str(key)) or "''" for key in keys] + [
            one.name for one in entries[len(keys) :]
        ]
        entries = [one._replace(group=name) for one, name in zip(entries, names, strict=True)]

    def pixels(name: str) -> np.ndarray:
        side, row = name.split()
        return pixels_of(splits[SPLITS.index(side)][0](int(row)))

    return Collection(entries, pixels)


def dataset(collection: Collection | None, data: DataConfig) -> Dataset:
    into: Path = paths.in_project(paths.DECODED)
    if collection is None:
        return sources.read(data, into)
    sources.require_no_paths(data, "an array")
    return sources.for_task(own.decoded(collection, data, TITLE, into), data)
