"""`fitgap predict`: a CSV row for each image in some files and folders."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from fitgap.data import images
from fitgap.data.sources.folder import image_names
from fitgap.data.sources.packing import parallel_map
from fitgap.errors import UserError, join_names
from fitgap.serving.classifier import IMAGES_A_PASS, Classifier
from fitgap.utils import escaping


def _image_files(paths: Sequence[Path]) -> list[Path]:
    if missing := [path for path in paths if not path.exists()]:
        raise UserError(f"There is no file or folder {join_names(missing)}.")
    files = []
    for path in paths:
        found = [path / name for name in image_names(path)] if path.is_dir() else [path]
        if not found:
            raise UserError(f"{path} holds no images.")
        files += found
    return files


def predict(study: Path, paths: Sequence[Path], out: TextIO) -> None:
    """Unreadable files are named at the end, so that they cost the others nothing."""
    files, classifier = _image_files(paths), Classifier.load(study)
    if not classifier.takes_images:
        raise UserError(f"The study {study.name} was trained on generated points, not on images.")
    unreadable, side = {}, classifier.study.jpeg_side

    def prepared(file: Path) -> np.ndarray | None:
        try:
            return classifier.prepare(images.read(images.content_of(file), side))
        except images.UnreadableImageError as reason:
            unreadable[file] = reason
            return None

    decoded = zip(files, parallel_map(prepared, files, "Predicting"), strict=True)
    readable = ((file, pixels) for file, pixels in decoded if pixels is not None)
    escaping.write_rows(out, [("path", "label", classifier.recipe.output_name)])
    while batch := list(itertools.islice(readable, IMAGES_A_PASS)):
        answers, by_class = classifier.predict(np.stack([pixels for _, pixels in batch]))
        names, labels = (str(file) for file, _ in batch), (classifier.classes[at] for at in answers)
        amounts = by_class.max(1).round(6).tolist()
        escaping.write_rows(out, zip(names, labels, amounts, strict=True))
    if unreadable:
        reasons = (f"\n  {file}: {unreadable[file]}" for file in files if file in unreadable)
        raise UserError(f"These files cannot be read, and have no row:{''.join(reasons)}")
