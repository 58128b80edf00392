"""The features of many images, computed in parts that survive a kill and serve later runs."""

import functools
import hashlib
import tempfile

import numpy as np

from fitgap.project import fingerprints
from fitgap.project.cache import TrialCache
from fitgap.project.files import digest, read_sealed, write_sealed
from fitgap.settings.recipe import Recipe
from fitgap.text.progress import progress
from fitgap.training.features import check_widths, extractor

IMAGES_A_PART = 256


def feature_table(
    recipe: Recipe, inputs: np.ndarray, rows: np.ndarray, device: str, kept: TrialCache
) -> np.ndarray:
    """Memory-mapped floats, one row for each of `rows`."""
    code = fingerprints.package_code(("training/features.py",))
    users_code = fingerprints.users_code([recipe]).get(recipe.features)
    kind = (recipe.features, recipe.encoder_size, code, users_code)
    # An encoder takes seconds to load, and may not be needed.
    loaded = functools.cache(lambda: extractor(recipe, device))
    widths = set()
    with (
        tempfile.TemporaryFile(dir=kept.scratch) as file,
        progress(f"Features ({recipe.features})", len(rows), "images") as advance,
    ):
        for start in range(0, len(rows), IMAGES_A_PART):
            part = np.ascontiguousarray(inputs[rows[start : start + IMAGES_A_PART]])
            path = kept.features / digest(kind, part.shape, hashlib.sha256(part.data).hexdigest())
            content = None if kept.fresh else read_sealed(path)
            if content is None:
                write_sealed(path, content := loaded()(part).tobytes())
            widths.add(len(content) // len(part))
            check_widths(recipe.features, widths)
            file.write(content)
            advance(start + len(part))
        file.flush()
        return np.memmap(file, np.float32, "r").reshape(len(rows), -1)
