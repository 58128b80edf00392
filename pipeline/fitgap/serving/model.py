"""A delivered model for Python programs: images in, a table out."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps

from fitgap.data import images
from fitgap.errors import UserError
from fitgap.results import StudyResults
from fitgap.serving.classifier import Classifier
from fitgap.serving.requests import as_table, is_one_image


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    return np.asarray(values)


def pixels_of(image: Any, jpeg_side: int | None = None) -> np.ndarray:
    """From a path, a file's bytes, a PIL image, an array or a tensor. May raise `Unreadable`."""
    if isinstance(image, str | Path):
        image = images.content_of(Path(image).expanduser())
    if isinstance(image, bytes):
        return images.read(image, jpeg_side)
    if isinstance(image, Image.Image):
        return images.as_stored(ImageOps.exif_transpose(image))
    return images.from_any_layout(as_array(image))


class Model:
    """A study's delivered model, with its classes and its way of preparing images."""

    def __init__(self, study: StudyResults) -> None:
        self._classifier = Classifier(study)
        self.classes = study.classes

    def __repr__(self) -> str:
        recipe = self._classifier.recipe
        return f"<fitgap model: {recipe.model} on {recipe.features}, {len(self.classes)} classes>"

    def predict(self, inputs: Any) -> pd.DataFrame:
        """A row for each path, file's bytes, PIL image, array or tensor among `inputs`.

        The columns are `label`, `probability`, and `probability_CLASS` for each class. A loss that
        gives no probabilities has `score` in their place.
        """
        inputs = [inputs] if self._is_one(inputs) else inputs
        if not hasattr(inputs, "__iter__"):
            raise UserError(f"predict takes a list of images, not {type(inputs).__name__}.")
        prepared = [self._prepared(*numbered) for numbered in enumerate(inputs)]
        return as_table(self._classifier, prepared)

    def _is_one(self, inputs: Any) -> bool:
        if self._classifier.takes_images:
            return is_one_image(inputs, self._classifier.study.input_shape)
        return len(getattr(inputs, "shape", ())) == 1

    def _prepared(self, number: int, one: Any) -> np.ndarray:
        classifier = self._classifier
        try:
            if classifier.takes_images:
                return classifier.prepare(pixels_of(one, classifier.study.jpeg_side))
            if (point := as_array(one)).shape != classifier.study.input_shape:
                raise images.UnreadableImageError(
                    f"should be {classifier.study.input_shape[0]} numbers"
                )
            return classifier.prepare(point)
        except images.UnreadableImageError as reason:
            name = f"{one}:" if isinstance(one, str | Path) else f"Input {number}, counted from 0,"
            raise UserError(f"{name} {reason}.") from None
