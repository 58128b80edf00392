"""Predicting on the user's own machine: `Model` in Python, and the command `fitgap predict`."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from fitgap.data import images
from fitgap.data.images import UnreadableImageError
from fitgap.data.sources.collection import list_images
from fitgap.data.sources.decoding import parallel_map
from fitgap.errors import UserError, join_names
from fitgap.results import StudyResults
from fitgap.serving.classifier import IMAGES_PER_BATCH, Classifier
from fitgap.serving.requests import as_batch, predict_table, prepare_input
from fitgap.utils import escaping


class Model:
    """A study's delivered model, with its classes and its way of preparing images."""

    def __init__(self, study: StudyResults) -> None:
        self._classifier = Classifier(study)
        self.classes = study.classes

    def __repr__(self) -> str:
        recipe = self._classifier.recipe
        return f"<fitgap model: {recipe.model} on {recipe.features}, {len(self.classes)} classes>"

    def predict(self, inputs: Any) -> pd.DataFrame:
        """Returns a row for each path, file's bytes, PIL image, array or tensor in `inputs`.

        The columns are `label`, `probability`, and `probability_CLASS` for each class. A loss that
        gives no probabilities has `score` in their place.
        """
        inputs = as_batch(self._classifier, inputs)
        if not hasattr(inputs, "__iter__"):
            raise UserError(f"predict takes a list of images, not {type(inputs).__name__}.")
        prepared = []
        for index, item in enumerate(inputs):
            try:
                prepared.append(prepare_input(self._classifier, item))
            except UnreadableImageError as reason:
                if isinstance(item, str | Path):
                    raise UserError(f"{item}: {reason}.") from None
                raise UserError(f"Input {index}, counted from 0, {reason}.") from None
        return predict_table(self._classifier, prepared)


def predict(study_folder: Path, paths: Sequence[Path], out: TextIO) -> None:
    """Writes a CSV row for each image in these files and folders.

    Unreadable files raise an error only at the end, after the others have their rows.
    """
    files = _find_files(paths)
    classifier = Classifier.load(study_folder)
    if not classifier.takes_images:
        raise UserError(
            f"The study {study_folder.name} was trained on generated points, not on images."
        )
    unreadable: dict[Path, UnreadableImageError] = {}

    def prepare_file(file: Path) -> np.ndarray | None:
        try:
            return prepare_input(classifier, images.read_file(file))
        except UnreadableImageError as reason:
            unreadable[file] = reason
            return None

    prepared = zip(files, parallel_map(prepare_file, files, "Predicting"), strict=True)
    readable = ((file, pixels) for file, pixels in prepared if pixels is not None)
    escaping.write_rows(out, [("path", "label", classifier.recipe.output_name)])
    while batch := list(itertools.islice(readable, IMAGES_PER_BATCH)):
        predicted, by_class = classifier.predict(np.stack([pixels for _, pixels in batch]))
        names = [str(file) for file, _ in batch]
        labels = [classifier.classes[number] for number in predicted]
        confidences = by_class.max(1).round(6).tolist()
        escaping.write_rows(out, zip(names, labels, confidences, strict=True))

    if unreadable:
        lines = [f"  {file}: {unreadable[file]}" for file in files if file in unreadable]
        raise UserError("These files cannot be read, and have no row:\n" + "\n".join(lines))


def _find_files(paths: Sequence[Path]) -> list[Path]:
    missing = [path for path in paths if not path.exists()]
    if missing:
        raise UserError(f"There is no file or folder {join_names(missing)}.")
    files = []
    for path in paths:
        image_files = [path / name for name in list_images(path)] if path.is_dir() else [path]
        if not image_files:
            raise UserError(f"{path} holds no images.")
        files += image_files
    return files
