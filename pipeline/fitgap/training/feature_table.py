"""The features of many images. Each image's are computed once, and kept for later runs.

The cache holds files of up to `IMAGES_A_PART` records: a digest of an image, then its features.
"""

import functools
import hashlib
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from fitgap.config.recipe import Recipe
from fitgap.models.features import IMAGES_A_CALL, check_widths, extractor
from fitgap.training.cache import TrialCache
from fitgap.training.ids import Ids
from fitgap.utils.console import progress
from fitgap.utils.files import digest, read_checksummed, write_checksummed

IMAGES_A_PART = 256
KEY_BYTES = 16


def _records(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The first four bytes give a record's length."""
    length = int.from_bytes(content[:4], "little")
    for start in range(4, len(content), length):
        yield content[start : start + KEY_BYTES], content[start + KEY_BYTES : start + length]


def feature_table(
    recipe: Recipe,
    inputs: np.ndarray,
    rows: np.ndarray,
    device: str,
    kept: TrialCache,
    kind: Any = None,
) -> np.ndarray:
    """Memory-mapped floats, one row for each of `rows`. `kind` is what `Ids.features` gives."""
    prefix = digest(kind or Ids([recipe], False).features(recipe), inputs.shape[1:])
    wanted = defaultdict(list)
    for place, row in enumerate(rows):
        wanted[hashlib.sha256(inputs[row].tobytes()).digest()[:KEY_BYTES]].append(place)
    # An encoder takes seconds to load, and may not be needed.
    loaded = functools.cache(lambda: extractor(recipe, device))

    def parts() -> Iterator[bytes | None]:
        yield from map(
            read_checksummed, () if kept.fresh else sorted(kept.features.glob(f"{prefix}-*"))
        )
        missing = list(wanted)
        for start in range(0, len(missing), IMAGES_A_PART):
            keys = missing[start : start + IMAGES_A_PART]
            picked = rows[[wanted[key][0] for key in keys]]
            # A network's rounding depends on the size of its batch, so the last is filled up.
            filling = -len(keys) % IMAGES_A_CALL if recipe.uses_encoder else 0
            made = loaded()(inputs[np.pad(picked, (0, filling), "edge")])
            records = [key + own.tobytes() for key, own in zip(keys, made, strict=False)]
            content = len(records[0]).to_bytes(4, "little") + b"".join(records)
            write_checksummed(kept.features / f"{prefix}-{digest(b''.join(keys).hex())}", content)
            yield content

    widths, distinct = set(), len(wanted)
    with (
        tempfile.TemporaryFile(dir=kept.scratch) as file,
        progress(f"Features ({recipe.features})", distinct, "images") as advance,
    ):
        for content in filter(None, parts()):
            for key, features in _records(content):
                widths.add(len(features))
                for place in wanted.pop(key, ()):
                    file.seek(place * len(features))
                    file.write(features)
            check_widths(recipe.features, widths)
            advance(distinct - len(wanted))
        file.flush()
        return np.memmap(file, np.float32, "r").reshape(len(rows), -1)
