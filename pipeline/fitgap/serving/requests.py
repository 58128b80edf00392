"""Answers a call to the MLflow model."""

import base64
import binascii
import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from fitgap.data import images
from fitgap.errors import UserError
from fitgap.serving.classifier import Classifier


def _pixels(one: Any, side: int | None) -> np.ndarray:
    if isinstance(one, np.ndarray | list):
        return images.from_any_layout(np.asarray(one))
    if not isinstance(one, str | bytes):
        raise images.UnreadableImageError(f"is {type(one).__name__}")
    # A server is sent base64, as text.
    file = one.encode() if isinstance(one, str) else one
    with contextlib.suppress(binascii.Error):
        file = base64.b64decode(file.replace(b"\n", b""), validate=True)
    return images.read(file, side)


def _prepared(classifier: Classifier, number: int, one: Any) -> np.ndarray:
    try:
        return classifier.prepare(_pixels(one, classifier.study.jpeg_side))
    except images.UnreadableImageError as reason:
        raise UserError(
            f"Input {number}, counted from 0, {reason}. Send an image file's bytes, its base64, "
            "or its pixels."
        ) from None


def answer(classifier: Classifier, given: Any) -> pd.DataFrame:
    """`given` is a list, column or array of images, or an array of points."""
    if not classifier.takes_images:
        return as_table(classifier, list(map(classifier.prepare, given)))
    if isinstance(given, dict) and len(given) == 1:
        (given,) = given.values()
    if isinstance(given, np.ndarray) and given.dtype.kind in "USO":
        given = given.ravel().tolist()
    if isinstance(given, pd.DataFrame):
        given = given.iloc[:, 0] if given.size else []
    given = [given] if is_one_image(given, classifier.study.input_shape) else given
    return as_table(classifier, [_prepared(classifier, *one) for one in enumerate(given)])


def is_one_image(given: Any, own: tuple[int, ...]) -> bool:
    """Three axes can be one image with its channels, or a batch of grey ones."""
    shape = tuple(getattr(given, "shape", ()))
    if len(shape) == 3:
        return shape[0] == own[2] == 3 or (shape[2] in (1, 3, 4) and shape[1:] != own[:2])
    return isinstance(given, str | Path | bytes | Image.Image) or len(shape) == 2


def as_table(classifier: Classifier, prepared: list[np.ndarray]) -> pd.DataFrame:
    if not prepared:
        raise UserError("There is no input. Send one image or more.")
    answers, by_class = classifier.predict(np.stack(prepared))
    table = pd.DataFrame(by_class, columns=classifier.study.class_columns())
    table.insert(0, "label", [classifier.classes[number] for number in answers])
    table.insert(1, classifier.recipe.output_name, by_class.max(1))
    return table
