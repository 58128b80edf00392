"""Answers a call to the MLflow model."""

import base64
import io
from typing import Any

import numpy as np
import pandas as pd

from fitgap.data import images
from fitgap.errors import UserError
from fitgap.serving.classifier import Classifier


def _pixels(number: int, file: bytes | str) -> np.ndarray:
    try:
        # JSON has no bytes, so a server is sent base64.
        content = base64.b64decode(file) if isinstance(file, str) else file
        return images.decode(io.BytesIO(content))
    except (images.Unreadable, ValueError, TypeError) as reason:
        said = reason if isinstance(reason, images.Unreadable) else "is no file"
        raise UserError(
            f"Input {number}, counted from 0, {said}. Send an image file's bytes, or their base64."
        ) from None


def answer(classifier: Classifier, given: Any) -> pd.DataFrame:
    """`given` is one column of image files, or an array of points."""
    originals = given
    if classifier.takes_images:
        originals = (_pixels(*numbered) for numbered in enumerate(given.iloc[:, 0]))
    prepared = [classifier.prepare(one) for one in originals]
    if not prepared:
        raise UserError("There is no input. Send one image or more.")
    answers, by_class = classifier.predict(np.stack(prepared))
    table = pd.DataFrame(by_class, columns=classifier.study.class_columns())
    table.insert(0, "label", [classifier.classes[number] for number in answers])
    table.insert(1, classifier.recipe.answer_measure, by_class.max(1))
    return table
