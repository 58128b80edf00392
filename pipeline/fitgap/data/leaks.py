"""Copies and near-copies of images, which flatter an error when they lie on two sides."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL.Image import Resampling

from fitgap.data.dataset import DROPPED, Dataset
from fitgap.data.images import as_image
from fitgap.data.splitting import Splits
from fitgap.utils.console import progress
from fitgap.utils.files import load_arrays, save_arrays

# The quick check of split.siblings: ignore. docs/siblings.md says what it finds and misses.
MOST_DIFFERING_BITS = 8
MOST_DIFFERENCE = 0.1
ORDERINGS, NEIGHBOURS = 24, 6
HASHED, THUMBNAIL, PATCH = 32, 16, 4
ROWS_A_PASS, IMAGES_A_PASS = 20_000, 256


def _squares(greys: np.ndarray, side: int, way: Resampling) -> np.ndarray:
    """What Pillow makes of each of (n, height, width). It too scales across, and then down."""
    for _ in range(2):
        count, height, width = greys.shape
        column = as_image(greys.reshape(-1, width, 1)).resize((side, count * height), way)
        greys = np.asarray(column).reshape(count, height, side).swapaxes(1, 2)
    return greys


def _hashes_and_thumbnails(dataset: Dataset, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """pHash: whether each of the 8 x 8 slowest cosine waves is stronger than their median."""
    waves = np.cos(np.pi / HASHED * np.arange(8)[:, None] * (np.arange(HASHED) + 0.5))
    strengths = np.empty((len(rows), 64), np.float32)
    thumbnails = np.empty((len(rows), THUMBNAIL**2), np.uint8)
    inputs = np.asarray(dataset.inputs)
    with progress("Looking for near-copies", len(rows), "images") as advance:
        for start in range(0, len(rows), IMAGES_A_PASS):
            images = inputs[rows[part := slice(start, start + IMAGES_A_PASS)]]
            column = as_image(images.reshape(-1, *images.shape[2:])).convert("L")
            greys = np.asarray(column).reshape(images.shape[:3])
            hashed = _squares(greys, HASHED, Resampling.LANCZOS)
            strengths[part] = (waves @ hashed @ waves.T).reshape(len(greys), -1)
            small = _squares(greys, THUMBNAIL, Resampling.BILINEAR)
            thumbnails[part] = small.reshape(len(greys), -1)
            advance(start + len(greys))
    return strengths > np.median(strengths, 1, keepdims=True), thumbnails


def _similar_hashes(bits: np.ndarray) -> Iterator[np.ndarray]:
    """Pairs, an order of the bits at a time. In one or another, near hashes sort side by side."""
    random = np.random.default_rng(0)
    for _ in range(ORDERINGS):
        packed = np.ascontiguousarray(np.packbits(bits[:, random.permutation(64)], axis=1))
        hashes = packed.view(">u8").ravel().astype(np.uint64)
        order, pairs = np.argsort(hashes, kind="stable"), []
        for gap in range(1, NEIGHBOURS + 1):
            one, other = order[:-gap], order[gap:]
            near = np.bitwise_count(hashes[one] ^ hashes[other]) <= MOST_DIFFERING_BITS
            pairs.append(np.column_stack([one[near], other[near]]))
        yield np.sort(np.concatenate(pairs), axis=1)


def _passes(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, 1 + len(rows) // ROWS_A_PASS)


def _alike(pictures: np.ndarray, contrasts: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    kept = []
    for part in _passes(pairs):
        one, other = pictures[part.T].astype(np.float32)
        difference = np.sqrt(np.square(one - other).mean(1))
        kept.append(part[difference <= MOST_DIFFERENCE * contrasts[part.T].min(0)])
    return np.concatenate(kept)


def _near_copies(bits: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """Simple pictures, such as two different shirts, often share a hash. Their pixels decide."""
    contrasts = np.concatenate([part.astype(np.float32).std(1) for part in _passes(thumbnails)])
    # Patches' means differ no more than their pixels, so they rule out most pairs cheaply.
    across = THUMBNAIL // PATCH
    patches = thumbnails.reshape(-1, across, PATCH, across, PATCH).mean((2, 4), dtype=np.float32)
    patches = patches.reshape(-1, across**2)
    codes, count = np.empty(0, np.int64), len(bits)
    for pairs in _similar_hashes(bits):
        alike = _alike(thumbnails, contrasts, _alike(patches, contrasts, pairs))
        codes = np.union1d(codes, alike @ (count, 1))
    return np.column_stack(np.divmod(codes, count))


@dataclass(frozen=True, eq=False)
class Copies:
    dataset: Dataset
    # Pairs of identities (pairs, 2) whose images look the same.
    near: np.ndarray
    # Where siblings were looked for: the key by which each image drew its side,
    drawn_by: np.ndarray | None = None
    # and how many images were in chains of look-alikes that were too large to keep whole.
    chained: int = 0

    @classmethod
    def found_in(cls, dataset: Dataset) -> Self:
        if not dataset.is_images:
            return cls(dataset, np.empty((0, 2), np.uint64))
        rows = np.sort(np.unique(dataset.identities, return_index=True)[1])
        pairs = _near_copies(*_hashes_and_thumbnails(dataset, rows))
        return cls(dataset, dataset.identities[rows[pairs]])

    def save(self, folder: Path) -> None:
        save_arrays(folder / "copies", {"near": self.near})

    @classmethod
    def load(cls, folder: Path, dataset: Dataset) -> Self:
        return cls(dataset, load_arrays(folder / "copies")["near"])

    def leaks(self, rows: np.ndarray, seen: np.ndarray) -> np.ndarray:
        """Pairs: each of `rows` that has a copy among `seen`, and that copy, an exact one first."""
        keys = self.dataset.identities
        row_of = dict(zip(keys[seen].tolist(), seen.tolist(), strict=True))
        both_ways = np.concatenate([self.near, self.near[:, ::-1]]).tolist()
        twin_of = {one: row_of[other] for one, other in both_ways if other in row_of} | row_of
        pairs = zip(rows.tolist(), keys[rows].tolist(), strict=True)
        found = {row: twin_of[key] for row, key in pairs if key in twin_of}
        if self.dataset.apart:
            sets = self.dataset.split_keys
            mate_of = dict(zip(sets[seen].tolist(), seen.tolist(), strict=True))
            pairs = zip(rows.tolist(), sets[rows].tolist(), strict=True)
            found = {row: mate_of[key] for row, key in pairs if key in mate_of} | found
        return np.array(sorted(found.items()), np.int64).reshape(-1, 2)

    def conflicts(self) -> np.ndarray:
        """Pairs of identical images with different labels."""
        keys, labels = self.dataset.identities, self.dataset.labels
        order = np.lexsort((labels, keys))
        order = order[self.dataset.given[order] != DROPPED]
        one, other = order[:-1], order[1:]
        return np.column_stack([one, other])[
            (keys[one] == keys[other]) & (labels[one] != labels[other])
        ]

    def by_kind(self, splits: Splits) -> dict[tuple[str, str], np.ndarray]:
        """Pairs of rows, by kind (copy, near-copy or conflict) and the leaking side."""
        found = {}
        for side, seen in (("test", splits.non_test), ("validation", splits.train)):
            pairs = self.leaks(getattr(splits, side), seen)
            exact = np.equal(*self.dataset.identities[pairs.T])
            found["copy", side], found["near-copy", side] = pairs[exact], pairs[~exact]
        found["conflict", ""] = self.conflicts()
        return {kind: pairs for kind, pairs in found.items() if len(pairs)}

    def warnings(self, splits: Splits) -> list[str]:
        found, sentences = self.by_kind(splits), []
        for side in ("test", "validation"):
            exact, near = (len(found.get((kind, side), ())) for kind in ("copy", "near-copy"))
            if exact or near:
                sentences.append(
                    f"{side.capitalize()} images that repeat one the model has seen: "
                    f"{exact + near:,} of {len(getattr(splits, side)):,} ({exact:,} exactly, "
                    f"{near:,} nearly). They can flatter the {side} error."
                )
        if conflicts := len(found.get(("conflict", ""), ())):
            sentences.append(f"Pairs of identical images with different labels: {conflicts:,}.")
        return sentences
