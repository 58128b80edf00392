"""Decides which pairs of pictures show the same thing. docs/siblings.md gives the reasons."""

from typing import NamedTuple

import numpy as np

from fitgap.data.siblings import candidates
from fitgap.data.siblings.pictures import Pictures

# Evidence that is enough by itself, and that is enough at this multiple of a look-alike's.
SURE, LIKELY, TIMES_A_LOOK_ALIKE = 11.0, 6.5, 2.5
# Simple pictures have too little texture for that, so their copies are told by their pixels.
SAME_PIXELS, LIKELY_PIXELS, NEARER_THAN_A_LOOK_ALIKE = 0.997, 0.985, 10
# A picture's look-alikes are its neighbours at this rank: near, but past most sets of siblings.
LOOK_ALIKE, IN_FEW_PICTURES = 32, 8
# Neighbours of each picture that get a closer look: upright, turned, framed otherwise, and
# as look-alikes.
LOOKED_AT, LOOKED_AT_AMONG_MANY, MANY = (6, 3, 4, 4), (2, 1, 0, 1), 20_000


class Links(NamedTuple):
    # (links, 2).
    pairs: np.ndarray
    strength: np.ndarray
    # Whether the two are copies, or far more alike than their look-alikes are.
    distinct: np.ndarray

    def where(self, kept: np.ndarray) -> "Links":
        return Links(*(column[kept] for column in self))


NO_LINKS = Links(np.empty((0, 2), np.int64), np.empty(0), np.empty(0, bool))


def find_links(images: np.ndarray, rows: np.ndarray) -> Links:
    """Among these rows of bytes (n, height, width, channels)."""
    pictures, count = Pictures(images, rows), len(rows)
    upright, turned, framed, several = LOOKED_AT if count <= MANY else LOOKED_AT_AMONG_MANY
    rank = min(LOOK_ALIKE, max(IN_FEW_PICTURES, count // 10))
    nearest = candidates.neighbours(pictures.sketches, 1 + rank)
    found = [nearest[:, : 1 + upright], candidates.turned_neighbours(pictures.sketches, 1 + turned)]
    found += [candidates.neighbours(pictures.outlines, 1 + framed)] if framed else []
    pairs = candidates.as_pairs(np.hstack(found))
    evidence, pixels, same_texture = pictures.compare(pairs)
    pixels *= same_texture

    # What chance gives differs from picture to picture: all handwritten ones are alike.
    asked = np.unique(pairs[(evidence >= LIKELY) | (pixels >= LIKELY_PIXELS)])
    last = (nearest[asked] >= 0).sum(1, keepdims=True) - 1
    look_alikes = nearest[asked[:, None], (last - np.arange(several)).clip(0)]
    theirs = pictures.compare(np.column_stack([asked.repeat(several), look_alikes.ravel()]))
    by_chance = np.zeros((2, count))
    by_chance[:, asked] = np.reshape(theirs[:2], (2, -1, several)).max(2)
    usual_evidence, usual_pixels = by_chance[:, pairs].max(2)
    stands_out = evidence >= np.maximum(LIKELY, TIMES_A_LOOK_ALIKE * usual_evidence)
    nearer = 1 - (1 - usual_pixels) / NEARER_THAN_A_LOOK_ALIKE
    distinct = stands_out | (pixels >= nearer.clip(LIKELY_PIXELS, SAME_PIXELS))
    return Links(rows[pairs], evidence, distinct).where(distinct | (evidence >= SURE))
