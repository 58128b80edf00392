"""Finds segmentation masks among a source's images, from their names and a few of their pixels."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from fitgap.config.params import DataConfig
from fitgap.data import images
from fitgap.data.dataset import Caution
from fitgap.data.sources.collection import Collection, Entry, params_lines
from fitgap.data.sources.listing import matches
from fitgap.errors import join_names

MASK_WORDS = re.compile("masks?|gt|seg|segmentations?|labels?|annotations?|trimaps?|ground.?truth")
LOOKED_AT, MOST_KINDS = 12, 6
# A mask has a few levels, or is black and white but for soft edges.
MOST_LEVELS, LEAST_BLACK_OR_WHITE = 8, 0.97


def _is_flat(pixels: np.ndarray) -> bool:
    step = 1 + max(pixels.shape) // 256
    values = pixels[::step, ::step, 0].astype(float)
    reach = 0.02 * np.ptp(values)
    at_an_end = (values <= values.min() + reach) | (values >= values.max() - reach)
    return len(np.unique(values)) <= MOST_LEVELS or at_an_end.mean() >= LEAST_BLACK_OR_WHITE


def _are_flat(entries: list[Entry], collection: Collection, exceptions: int) -> bool:
    for entry in entries[:: 1 + len(entries) // LOOKED_AT]:
        try:
            exceptions -= not _is_flat(collection.pixels(entry.name))
        except images.UnreadableImageError:
            exceptions -= 1
        if exceptions < 0:
            return False
    return True


def _patterns(entries: list[Entry]) -> Iterator[str]:
    """Those that could set masks apart: a folder, the last word of a name, or a suffix."""
    folders, endings, suffixes = Counter[str](), Counter[str](), Counter[str]()
    for entry in entries:
        *parents, name = entry.name.lower().split("/")
        folders.update(f"{one}/" for one in parents if MASK_WORDS.search(one))
        if word := re.search(r"[._ -][a-z]+\d?[.](?=\w+$)|^masks?[._ -]", name):
            endings[f"*{word[0]}*" if word.start() else f"{word[0]}*"] += 1
        suffixes[f"*.{name.rpartition('.')[2]}"] += 1
    for kinds in (folders, endings, suffixes):
        yield from (one for one, files in kinds.most_common(MOST_KINDS) if files < len(entries))


def find(entries: list[Entry], collection: Collection) -> tuple[str | None, list[Entry]]:
    """The pattern that would leave them out, and the masks."""
    for pattern in _patterns(entries) if collection.content else ():
        suspects: list[Entry] = []
        rest: list[Entry] = []
        for entry in entries:
            (suspects if matches(entry.name, [pattern]) else rest).append(entry)
        # A class of drawings is flat too, but leaving it out would leave the class empty.
        spares_classes = {one.label for one in suspects} <= {one.label for one in rest}
        named = MASK_WORDS.fullmatch(pattern.strip("*/._ -"))
        if (
            len(suspects) > 1
            and rest
            and (spares_classes or named)
            and _are_flat(suspects, collection, min(len(suspects), LOOKED_AT) // 8)
            and not _are_flat(rest, collection, min(len(rest), LOOKED_AT) // 2)
        ):
            return pattern, suspects
    return None, []


def cautions(entries: list[Entry], collection: Collection, data: DataConfig) -> list[Caution]:
    pattern, suspects = find(entries, collection)
    text = (
        f"{len(suspects):,} of the {len(entries):,} images look like masks, not photos: "
        f"{join_names((one.name for one in suspects), 2)}. A model that sees masks can read "
        "the answer off them. To leave them out, write in params.yaml, under data:"
    )
    lines = params_lines({"exclude": [*data.exclude, pattern]})
    return [Caution("masks", f"{text}\n{lines}")] if pattern else []
