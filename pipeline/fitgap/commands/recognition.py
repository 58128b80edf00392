"""Finds a stored model's images in today's data, although their pixels may have changed."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fitgap.config.params import DataConfig, Preprocessing
from fitgap.data import images, sources
from fitgap.data.dataset import SPLITS, Dataset
from fitgap.data.identity import identity
from fitgap.data.perceptual_hash import NO_MATCH, are_copies, dct_coefficients, match_hashes
from fitgap.data.sources.decoding import parallel_map
from fitgap.results import StudyResults

# Reads one image. Its arguments are `min_size` and `all_pages`, as in `images.read`.
ReadImage = Callable[[int | None, bool], np.ndarray]


def known_identities(study: StudyResults) -> np.ndarray:
    """Returns the identities of the images that the study had."""
    if study.image_hashes:
        return study.image_hashes["identity"]
    by_split = [study.require_delivered().predictions(split) for split in SPLITS]
    return np.concatenate([predictions["identity"] for predictions in by_split if predictions])


def recognise_images(study: StudyResults, dataset: Dataset, data: DataConfig) -> np.ndarray:
    """Returns each row's identity as the study knew it. A new image keeps its own.

    Only the images that have vanished are sought. A copy of one that is still there is its sibling.
    """
    identities, known = np.array(dataset.identities), known_identities(study)
    has_vanished = np.isin(known, identities, invert=True)
    rows = np.flatnonzero(np.isin(identities, known, invert=True))
    if not (dataset.is_user_data and has_vanished.any() and len(rows)):
        return identities

    vanished = known[has_vanished]
    if study.image_hashes:
        matches = match_hashes(dataset, rows, study.image_hashes["hash"][has_vanished])
        is_found, earlier = matches != NO_MATCH, vanished[matches]
    else:
        earlier = _identities_as_decoded_then(study, [dataset.names[row] for row in rows], data)
        is_found = np.isin(earlier, vanished)
    identities[rows[is_found]] = earlier[is_found]
    return identities


def _identities_as_decoded_then(
    study: StudyResults, names: list[str], data: DataConfig
) -> np.ndarray:
    with sources.open_originals(data) as read_pixels:

        def identify(name: str) -> int:
            return _identify(study, functools.partial(read_pixels, name))

        return np.fromiter(
            parallel_map(identify, names, "Finding the champion's images"), np.uint64
        )


def _identify(study: StudyResults, read: ReadImage) -> int:
    """Identifies an image as the release did that trained the study.

    It may have read a large JPEG whole, a TIFF's first page alone, or deep pixels clipped.
    """
    pixels = read(1 if study.preparation.reduced_jpegs else None, study.all_pages)
    pixel_range = study.preparation.pixel_range
    if pixels.dtype != np.uint8 and pixel_range:
        if not images.is_standard_range(pixel_range):
            return identity(pixels.astype(np.float64))
        pixels = images.to_uint8(pixels, pixel_range)
    return identity(pixels)


class Signature(NamedTuple):
    identity: int
    # Its perceptual hash, before that is cut down to the signs.
    coefficients: np.ndarray


class Recogniser:
    """Tells which images of a batch are among some of those that a study had."""

    def __init__(self, study: StudyResults, identities: np.ndarray) -> None:
        self._study, self._identities = study, set(identities.tolist())
        self._hashes = None
        if stored := study.image_hashes:
            self._hashes = stored["hash"][np.isin(stored["identity"], identities)]

    def sign(self, read: ReadImage, pixels: np.ndarray) -> Signature:
        """Returns an image's signature. `pixels` are its bytes, as the model would see them."""
        size = min(images.THUMBNAIL_SIZE, max(pixels.shape[:2]))
        thumbnail = images.prepare(pixels, (size, size, 1), Preprocessing(resize="stretch"))
        return Signature(_identify(self._study, read), dct_coefficients(thumbnail[None])[0])

    def recognise(self, signatures: Sequence[Signature]) -> np.ndarray:
        found = np.array([signature.identity in self._identities for signature in signatures])
        if self._hashes is None or found.all():
            return found
        coefficients = np.stack([signature.coefficients for signature in signatures])
        return found | are_copies(coefficients, self._hashes)
