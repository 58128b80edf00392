"""Finds a stored model's images in today's data, although their pixels may have changed."""

import numpy as np

from fitgap.config.params import DataConfig
from fitgap.data import images, sources
from fitgap.data.dataset import SPLITS, Dataset
from fitgap.data.identity import identity
from fitgap.data.perceptual_hash import NO_MATCH, match_hashes
from fitgap.data.sources.decoding import parallel_map
from fitgap.results import StudyResults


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
    """Identifies files as the releases did that stored no perceptual hashes.

    Those may have read a large JPEG whole, a TIFF's first page alone, or deep pixels clipped.
    """
    jpeg_size = 1 if study.preparation.reduced_jpegs else None
    pixel_range = study.preparation.pixel_range
    with sources.open_originals(data) as read_pixels:

        def identify(name: str) -> int:
            pixels = read_pixels(name, jpeg_size, study.all_pages)
            if pixels.dtype != np.uint8 and pixel_range:
                if not images.is_standard_range(pixel_range):
                    return identity(pixels.astype(np.float64))
                pixels = images.to_uint8(pixels, pixel_range)
            return identity(pixels)

        return np.fromiter(
            parallel_map(identify, names, "Finding the champion's images"), np.uint64
        )
