"""What `fit` needs to know of a source, from its listing and a few of its images."""

import contextlib
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fitgap.config.params import DataConfig
from fitgap.data import images, sources
from fitgap.data.dataset import TEST, VALIDATION
from fitgap.data.sources import masks, own
from fitgap.errors import UserError

LOOKED_AT = 24


@dataclass(frozen=True)
class Survey:
    images: int
    # Of each class, without the source's own test images.
    counts: list[int]
    has_validation: bool
    has_test: bool
    # The longer side that most images reach.
    side: int
    # For one image, on one core.
    seconds_to_decode: float = 0
    # The pattern that leaves out what look like masks.
    masks: str | None = None
    # Where the user names groups: how many.
    groups: int | None = None
    # Of two classes, the one with fewer images.
    rarer: str | None = None
    notes: list[str] = field(default_factory=list)


def _of_named_data(data: DataConfig) -> Survey:
    dataset = sources.read(data)
    if not dataset.is_images:
        raise UserError(f"fit is for images, and {data.source} holds points. Use fitgap init.")
    counts = np.bincount(dataset.labels[dataset.given != TEST]).tolist()
    return Survey(len(dataset), counts, False, True, max(dataset.inputs.shape[1:3]))


def survey(data: DataConfig) -> Survey:
    """`data.source` is a name, or an absolute path."""
    if data.source in sources.NAMED_SOURCES:
        return _of_named_data(data)
    with own.opened(Path(data.source), data) as collection:
        entries = own.chosen(collection, data)[0]
        pattern, suspects = masks.find(entries, collection)
        names = {entry.name for entry in suspects}
        entries = [entry for entry in entries if entry.name not in names]
        sizes, start = [], time.perf_counter()
        for entry in entries[:: 1 + len(entries) // LOOKED_AT]:
            with contextlib.suppress(images.UnreadableImageError):
                sizes.append(max(collection.pixels(entry.name).shape[:2]))
    counts = Counter(entry.label for entry in entries if entry.side != TEST)
    return Survey(
        images=len(entries),
        counts=list(counts.values()),
        groups=len({entry.group for entry in entries if entry.group and entry.side != TEST})
        or None,
        rarer=counts.most_common()[1][0] if len(set(counts.values())) == len(counts) == 2 else None,
        has_validation=any(entry.side == VALIDATION for entry in entries),
        has_test=any(entry.side == TEST for entry in entries),
        side=int(np.quantile(sizes or [1], 0.75)),
        seconds_to_decode=(time.perf_counter() - start) / max(1, len(sizes)),
        masks=pattern,
        notes=[f"{len(suspects):,} images look like masks, so {pattern} is left out."]
        * bool(pattern),
    )
