"""Answers a call to the MLflow model."""

import base64
import binascii
import contextlib
from typing import Any

import numpy as np
import pandas as pd

from fitgap.data import images
from fitgap.errors import UserError
from fitgap.serving.classifier import Classifier


def _prepared(classifier: Classifier, number: int, file: bytes) -> np.ndarray:
    # A server is sent base64, which MLflow decodes for some shapes of request and not for others.
    with contextlib.suppress(binascii.Error):
        file = base64.b64decode(file.replace(b"\n", b""), validate=True)
    try:
        return classifier.prepare(images.read(file))
    except images.Unreadable as reason:
        raise UserError(
            f"Input {number}, counted from 0, {reason}. Send an image file's bytes, or its base64."
        ) from None


def answer(classifier: Classifier, given: Any) -> pd.DataFrame:
    """`given` is one column of image files, or an array of points."""
    if classifier.takes_images:
        prepared = [_prepared(classifier, *numbered) for numbered in enumerate(given.iloc[:, 0])]
    else:
        prepared = list(map(classifier.prepare, given))
    return as_table(classifier, prepared)


def as_table(classifier: Classifier, prepared: list[np.ndarray]) -> pd.DataFrame:
    if not prepared:
        raise UserError("There is no input. Send one image or more.")
    answers, by_class = classifier.predict(np.stack(prepared))
    table = pd.DataFrame(by_class, columns=classifier.study.class_columns())
    table.insert(0, "label", [classifier.classes[number] for number in answers])
    table.insert(1, classifier.recipe.answer_measure, by_class.max(1))
    return table
