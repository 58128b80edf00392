"""The magnetic tiles' groups, as far as their file names and shapes tell them."""

import re
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.sparse.csgraph import connected_components

from fitgap.utils.escaping import write_csv


def with_groups(tiles: Path, manifest: Path) -> Path:
    """Joins photos of near frame numbers and like proportions, which gives 214 rough groups."""
    files = sorted(tiles.glob("*/Imgs/*.jpg"))
    frames = np.array([int(re.split("[_.]", file.name)[2]) for file in files])
    shapes = np.log([np.divide(*Image.open(file).size) for file in files])
    near = (abs(frames[:, None] - frames) < 200) & (abs(shapes[:, None] - shapes) < 0.25)
    rows = [
        {"path": file, "label": file.parts[-3], "group": group}
        for file, group in zip(files, connected_components(near)[1], strict=True)
    ]
    write_csv(manifest, ["path", "label", "group"], rows)
    return manifest
