"""From a caller's inputs to a table of predictions.

Every input goes through `prepare_input`, whether it comes from Python, `fitgap predict` or a call
to the MLflow model. Stored MLflow models call `answer` by this module's name, so neither may move.
"""

import base64
import binascii
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps

from fitgap.data import images
from fitgap.data.images import UnreadableImageError
from fitgap.data.scaling import OffScaleError
from fitgap.errors import UserError
from fitgap.serving.classifier import IMAGES_PER_BATCH, Classifier, of_labels

# A matrix with longer sides than this, and rows of at least this length, may be flattened images.
MAX_ASPECT_RATIO, MIN_FLATTENED_LENGTH = 8, 64


def answer(classifier: Classifier, request: Any) -> pd.DataFrame:
    """Answers a call to the MLflow model: a list, column or array of images, or an array of points.

    An image is a file's bytes, their base64, or its pixels. It is never a path.
    """
    batch = as_batch(classifier, _unwrap_request(request))

    def prepare_each() -> Iterator[np.ndarray]:
        for index, item in enumerate(batch):
            try:
                yield prepare_input(classifier, _decode_request_item(item))
            except UnreadableImageError as reason:
                message = f"Input {index}, counted from 0, {reason}."
                if classifier.takes_images and not isinstance(reason, OffScaleError):
                    message += " Send an image file's bytes, its base64, or its pixels."
                raise UserError(message) from None

    return predict_table(classifier, prepare_each(), row_index(batch))


def _unwrap_request(request: Any) -> Any:
    """Takes the inputs out of the containers in which MLflow delivers them."""
    if isinstance(request, dict) and len(request) == 1:
        (request,) = request.values()
    if isinstance(request, np.ndarray) and request.dtype.kind in "USO":
        return request.ravel().tolist()
    if isinstance(request, pd.DataFrame):
        return request.iloc[:, 0] if request.size else []
    return request


def _decode_request_item(item: Any) -> bytes | np.ndarray:
    """Returns a file's bytes or an array, so that no request can make a server open a path."""
    if isinstance(item, np.ndarray | list):
        return np.asarray(item)
    if not isinstance(item, str | bytes):
        raise UnreadableImageError(f"is {type(item).__name__}")
    content = item.encode() if isinstance(item, str) else item
    try:
        return base64.b64decode(content.replace(b"\n", b""), validate=True)
    except binascii.Error:
        return content


def as_batch(classifier: Classifier, inputs: Any) -> Any:
    """Wraps a single image or point in a list. A table gives its only column."""
    if isinstance(inputs, pd.DataFrame):
        if not classifier.takes_images:
            return pd.Series(list(inputs.to_numpy()), inputs.index)
        if len(inputs.columns) != 1:
            raise UserError(
                f"The table has {len(inputs.columns):,} columns. Give the one that holds the "
                "images, or an array shaped (images, height, width)."
            )
        inputs = inputs.iloc[:, 0]
    if isinstance(inputs, pd.Series) and (classifier.takes_images or inputs.dtype == object):
        return inputs
    shape = tuple(getattr(inputs, "shape", ()))
    if not classifier.takes_images:
        is_single = len(shape) == 1
    elif len(shape) == 3:
        # Three axes can be one image with its channels, or a batch of grey images.
        height, width, channels = classifier.study.input_shape
        has_channels_first = shape[0] == channels == 3
        has_channels_last = shape[2] in (1, 3, 4) and shape[1:] != (height, width)
        is_single = has_channels_first or has_channels_last
    elif len(shape) == 2:
        _refuse_flattened(shape, classifier.study.input_shape)
        is_single = True
    else:
        is_single = isinstance(inputs, str | Path | bytes | Image.Image)
    return [inputs] if is_single else inputs


def _refuse_flattened(shape: tuple[int, ...], input_shape: tuple[int, ...]) -> None:
    """Refuses a matrix that may hold an image in each row, instead of being one image."""
    rows, length = shape
    height, width, channels = input_shape
    if shape == (height, width):
        return
    candidates = [(height, width), (height, width, channels)]
    # The images may have been resized for training, so any square counts if no photo is so long.
    if max(shape) > MAX_ASPECT_RATIO * min(shape) and length >= MIN_FLATTENED_LENGTH:
        candidates += [(math.isqrt(length),) * 2, (*(math.isqrt(length // 3),) * 2, 3)]
    for image_shape in candidates:
        if math.prod(image_shape) == length:
            raise UserError(
                f"An array of shape {shape} can be read in two ways.\n"
                f"If each row is an image, give x.reshape{(rows, *image_shape)}.\n"
                "If it is one image, give [x]."
            )


def row_index(batch: Any) -> pd.Index | None:
    """Returns a Series' index, which its predictions need in order to join its table."""
    return batch.index if isinstance(batch, pd.Series) else None


def prepare_input(classifier: Classifier, item: Any) -> np.ndarray:
    """Returns one image or point as the classifier takes it, or raises `UnreadableImageError`."""
    study = classifier.study
    if classifier.takes_images:
        return classifier.prepare(read_pixels(item, study.jpeg_size, study.all_pages))
    point = as_array(item)
    if point.shape != study.input_shape:
        raise UnreadableImageError(f"should be {study.input_shape[0]} numbers")
    return classifier.prepare(point)


def read_pixels(image: Any, jpeg_size: int | None = None, all_pages: bool = True) -> np.ndarray:
    """Returns (height, width, channels) from a path, file's bytes, PIL image, array or tensor.

    The other arguments are those of `images.read`.
    """
    if isinstance(image, str | Path):
        image = images.read_file(Path(image).expanduser())
    if isinstance(image, bytes):
        return images.read(image, jpeg_size, all_pages)
    if isinstance(image, Image.Image):
        return images.from_pil(ImageOps.exif_transpose(image))
    return images.from_any_layout(as_array(image))


def as_array(values: Any) -> np.ndarray:
    """Converts as `np.asarray` does, and also a tensor on any device or in bfloat16."""
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    tensor = values.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def predict_table(
    classifier: Classifier, prepared: Iterable[np.ndarray], index: pd.Index | None
) -> pd.DataFrame:
    """Returns a row for each input: its label, that label's probability, and every class's.

    Images also get the column `unknown`. Only one batch of them is held at a time.
    """
    inputs, tables = iter(prepared), []
    while batch := list(itertools.islice(inputs, IMAGES_PER_BATCH)):
        answers = classifier.answer(np.stack(batch))
        table = pd.DataFrame(answers.by_class, columns=classifier.study.class_columns())
        table.insert(0, "label", [classifier.classes[number] for number in answers.predicted])
        table.insert(
            1, classifier.recipe.output_name, of_labels(answers.by_class, answers.predicted)
        )
        if classifier.takes_images:
            table["unknown"] = answers.unknown
        tables.append(table)
    if not tables:
        raise UserError("There is no input. Send one image or more.")
    joined = pd.concat(tables, ignore_index=True)
    return joined if index is None else joined.set_axis(index)
