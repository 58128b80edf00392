"""What should not matter about a user's images, and a caution if it gives the label."""

import numpy as np

from fitgap.analysis.shortcuts import Cue, shortcuts
from fitgap.data.dataset import Caution, Dataset
from fitgap.data.identity import draws
from fitgap.data.splitting import Splits, subsample
from fitgap.errors import join_names
from fitgap.utils.formatting import percent

MOST_IMAGES, FOLDS = 5000, 5
# How a file was made says nothing of its class. What it shows moves its size and colour somewhat.
OF_THE_FILE, OF_THE_CONTENT = 0.6, 1 / 3


def _colours(pixels: np.ndarray) -> np.ndarray:
    """Of pixels (..., channels): brightness, and each channel's lead over it."""
    means = pixels.reshape(-1, pixels.shape[-1]).mean(0)
    return np.r_[means.mean(), means - means.mean()]


def cues(dataset: Dataset, rows: np.ndarray) -> dict[str, Cue]:
    assert dataset.originals is not None
    height, width, size, signature = dataset.originals[rows].T
    border = np.ones(dataset.inputs.shape[1:3], bool)
    depth = max(1, min(border.shape) // 32)
    border[depth:-depth, depth:-depth] = False
    means = np.array([_colours(dataset.inputs[row]) for row in rows])
    edges = (dataset.inputs[row][border] for row in rows)
    borders = np.array([np.r_[_colours(edge), edge.std()] for edge in edges])
    return {
        "width and height": Cue(np.column_stack([height, width, height / width]), OF_THE_FILE),
        "file format": Cue(signature[:, None], OF_THE_FILE),
        "file size": Cue(np.column_stack([size, size / height / width]), OF_THE_CONTENT),
        "brightness or mean colour": Cue(means, OF_THE_CONTENT),
        "border": Cue(borders, (OF_THE_FILE + OF_THE_CONTENT) / 2),
    }


def cautions(dataset: Dataset, splits: Splits) -> list[Caution]:
    if not dataset.is_user_data:
        return []
    rows = subsample(dataset, splits.non_test, MOST_IMAGES, 0)
    folds = (FOLDS * draws(dataset.split_keys[rows], "shortcuts")).astype(int)
    groups = None if dataset.groups is None else dataset.groups[rows]
    found = shortcuts(cues(dataset, rows), dataset.labels[rows], folds, groups)
    if not found:
        return []
    first, others = found[0], join_names(f"{one.cue} ({percent(one.error)})" for one in found[1:])
    text = (
        f"An image's {first.cue} alone can give its label, with a balanced error of "
        f"{percent(first.error)} where the majority class has {percent(first.majority_error)}."
        + f" So can these: {others}."
        * bool(others)
        + " A model can learn that in place of the subject, and the claim would not hold for "
        "images gathered another way. Gather and save every class alike, or test on images from "
        "another camera or place."
    )
    return [Caution("shortcut", text)]
