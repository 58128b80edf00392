"""Turns images in memory into a `Collection`, the form that every source of files takes."""

import itertools
import os
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils import data as torch_data

from fitgap.config import paths
from fitgap.config.params import DataConfig
from fitgap.data import sources
from fitgap.data.dataset import SPLITS, TEST, TRAIN, Dataset
from fitgap.data.sources import containers
from fitgap.data.sources.collection import Collection, Entry
from fitgap.data.sources.labels import several_labels_error, spelling_key
from fitgap.errors import UserError, join_names
from fitgap.serving.requests import as_array, read_pixels

TITLE = "Images from Python"
# The largest `data.image_size`. Larger photos are shrunk as they are read, to save memory.
MAX_IMAGE_SIZE = 1024


@dataclass(frozen=True)
class _LabelledImages:
    # Each is in any form that `Model.predict` takes.
    images: Sequence[Any] | np.ndarray
    labels: list[str]


def collect(images: Any, labels: Any, test: Any, groups: Any) -> Collection | None:
    """Checks and gathers these arguments of `fitgap.study`. Returns None if `images` is a path."""
    if isinstance(images, str | os.PathLike):
        for argument, value in {"labels": labels, "test": test, "groups": groups}.items():
            if value is not None:
                raise UserError(f"{argument} goes with images in memory. {images} brings its own.")
        return None

    splits = {TRAIN: _read_split(images, labels, prefix="")}
    if isinstance(test, torch_data.Dataset):
        test = (test, None)
    if test is not None:
        if not isinstance(test, tuple | list) or len(test) != 2:
            raise UserError("test should be a pair, (images, labels), or a data set.")
        test_images, test_labels = test
        splits[TEST] = _read_split(test_images, test_labels, prefix="test ")

    # An image's name, such as "train 7", is what messages and the report call it.
    places = {
        f"{SPLITS[split]} {row}": (split, row)
        for split in splits
        for row in range(len(splits[split].labels))
    }
    group_by_name = _read_groups(groups, list(places), num_train=len(splits[TRAIN].labels))
    entries = [
        Entry(name, splits[split].labels[row], split, group_by_name.get(name))
        for name, (split, row) in places.items()
    ]

    def pixels(name: str) -> np.ndarray:
        split, row = places[name]
        return read_pixels(splits[split].images[row])

    return Collection(entries, array_reader=pixels)


def collect_batch(images: Any, labels: Any, classes: Sequence[str]) -> Collection:
    """Checks and gathers the arguments of `Model.evaluate`. Any label may be missing."""
    items, labels = _read_images(images, labels, prefix="")
    names = [""] * len(items)
    if isinstance(labels, list | tuple | pd.Series | np.ndarray) and len(labels) == len(items):
        is_given = [np.ndim(label) > 0 or not pd.isna(label) for label in labels]
        given = list(itertools.compress(labels, is_given))
        found = _read_labels("labels", given, len(given)) if given else []
        for row, name in zip(np.flatnonzero(is_given), found, strict=True):
            names[row] = name
    elif labels is not None:
        names = _read_labels("labels", labels, len(items))
    keys = {spelling_key(name) for name in names if name}
    if keys and keys.isdisjoint(map(spelling_key, classes)):
        raise UserError(
            f"None of the labels ({join_names(sorted(keys), 5)}) is a class of the model. Its "
            f"classes are {join_names(classes)}."
        )

    if all(isinstance(item, str | Path) for item in items):
        files = [Path(item).expanduser().as_posix() for item in items]
        return Collection(list(map(Entry, files, names)), root=Path())
    entries = [Entry(f"image {row}", name) for row, name in enumerate(names)]
    return Collection(entries, array_reader=lambda name: read_pixels(items[int(name.split()[1])]))


def read_dataset(collection: Collection | None, config: DataConfig) -> Dataset:
    """Decodes the collection or, if there is none, `config.source`."""
    folder = paths.in_project(paths.DECODED)
    if collection is None:
        return sources.read(config, folder)
    return sources.read_collection(collection, config, TITLE, folder)


def _read_split(images: Any, labels: Any, prefix: str) -> _LabelledImages:
    """Checks the train or test images and their labels. `prefix` names them in messages."""
    images, labels = _read_images(images, labels, prefix)
    if labels is None:
        raise UserError(f"{prefix}labels are missing. Give one for each image.")
    return _LabelledImages(images, _read_labels(f"{prefix}labels", labels, len(images)))


def _read_images(images: Any, labels: Any, prefix: str) -> tuple[Sequence[Any] | np.ndarray, Any]:
    """Returns the images, and `labels` or else a data set's own."""
    if isinstance(images, torch_data.Dataset):
        images, dataset_labels = _read_torch_dataset(images)
        if labels is None:
            labels = dataset_labels

    # An array of objects or strings lists images or paths, and is not a stack of pixels.
    is_pixel_array = isinstance(images, np.ndarray) and images.dtype.kind not in "OU"
    if is_pixel_array or isinstance(images, torch.Tensor):
        images = containers.as_image_stack(f"{prefix}images", as_array(images))
    elif hasattr(images, "tolist"):
        images = images.tolist()
    if not isinstance(images, Sequence | np.ndarray) or isinstance(images, str | bytes):
        raise UserError(
            f"{prefix}images should be an array, a tensor, a list of images or a data set, not "
            f"{type(images).__name__}."
        )
    if len(images) == 0:
        raise UserError(f"There are no {prefix}images.")
    return images, labels


def _read_labels(argument: str, labels: Any, num_images: int) -> list[str]:
    """Returns the labels as text. The columns of a one-hot DataFrame name its classes."""
    if isinstance(labels, list | tuple | pd.Series):
        for row, label in enumerate(labels):
            # A row of zeros and ones is one-hot, and is judged with the others.
            if isinstance(label, list | tuple | set) and len(label) > 1 and not _is_one_hot(label):
                advice = "give for each image whether it has that label."
                raise several_labels_error(f"Row {row} of {argument}", label, advice)
        # A Series of lists would become an array of objects.
        if isinstance(labels, pd.Series) and labels.map(pd.api.types.is_list_like).any():
            labels = labels.tolist()
    columns = list(labels.columns) if isinstance(labels, pd.DataFrame) else None
    column = _read_column(argument, labels, num_images)
    return containers.label_names(argument, column, num_images, columns)


def _is_one_hot(label: Iterable[Any]) -> bool:
    return all(isinstance(value, float) or value in (0, 1) for value in label)


def _read_groups(groups: Any, image_names: list[str], num_train: int) -> dict[str, str]:
    """Returns the groups by the images' names. `groups` may omit the test images."""
    if groups is None:
        return {}
    covers_test = isinstance(groups, Sized) and len(groups) == len(image_names)
    column = _read_column("groups", groups, len(image_names) if covers_test else num_train)
    return dict(zip(image_names, map(str, column.tolist()), strict=False))


def _read_column(argument: str, values: Any, num_images: int) -> np.ndarray:
    """Returns labels or groups as an array, after checking that every image has one."""
    if not isinstance(values, Sized) or isinstance(values, str):
        raise UserError(f"{argument} should have a value for each image, not be {values!r}.")
    try:
        column = as_array(values)
    except ValueError:
        raise UserError(f"{argument} should have one value for each image, not lists.") from None
    if len(column) != num_images:
        raise UserError(f"There are {num_images:,} images, but {len(column):,} {argument}.")
    if pd.isna(column).any():
        raise UserError(f"Some of the {argument} are missing. Leave those images out.")
    return column


def _read_torch_dataset(dataset: Any) -> tuple[list[Any], list[Any]]:
    """Returns a data set's images and labels, reading each item once."""
    # Its transform may be random, and a second call must see the same images.
    torch.manual_seed(0)
    if isinstance(dataset, torch_data.IterableDataset) or not hasattr(dataset, "__len__"):
        items = iter(dataset)
    else:
        items = (dataset[index] for index in range(len(dataset)))
    class_names = _find_class_names(dataset)

    images, labels = [], []
    for item in items:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise UserError("A data set should give pairs of an image and its label.")
        image, label = item
        if isinstance(image, Image.Image) and max(image.size) > MAX_IMAGE_SIZE:
            image = image.copy()
            image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
        if hasattr(label, "tolist"):
            label = label.tolist()
        images.append(image)
        labels.append(class_names[label] if class_names and isinstance(label, int) else label)
    return images, labels


def _find_class_names(dataset: Any) -> Sequence[Any] | None:
    """Returns a torchvision data set's `classes`, unless a transform has changed its labels."""
    while isinstance(dataset, torch_data.Subset):
        dataset = dataset.dataset
    if getattr(dataset, "target_transform", None):
        return None
    return getattr(dataset, "classes", None)
