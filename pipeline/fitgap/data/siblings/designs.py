"""Tells two pictures of one thing from pictures of two things of one design.

Manufactured parts, printed forms and objects before one backdrop share much of their texture. So
a linked pair is compared again after its references, other images that resemble it, are regressed
out of both textures. This is a partial correlation: what the references show too is no evidence.
"""

import numpy as np

from fitgap.data.siblings.sets import label_components
from fitgap.data.siblings.similarity import (
    Alignment,
    Descriptors,
    blur,
    correlate,
    degrees_of_freedom,
    z_score,
)

NUM_REFERENCES = 8
# Makes the regression solvable with missing references. It is tiny beside a texture's energy.
RIDGE = 100.0

# A link holds if this much evidence remains, or this share of its evidence.
MIN_REMAINING_EVIDENCE, MIN_REMAINING_SHARE = 6.0, 0.6
# Little detail remains of a simple picture, so a link also holds if that correlates this much.
MIN_REMAINING_CORRELATION = 0.85

# Only a larger set can be taken for a design. It is judged by a sample of its links.
MAX_SIZE_OF_SMALL_SET, LINKS_SAMPLED = 24, 16
# In a film, what remains of neighbouring frames correlates at least this much.
MIN_FILM_CORRELATION = 0.4
# After a blur of this many pixels, noise and shake stay under this share of the contrast.
DIFFERENCE_SIGMA, MIN_VISIBLE_DIFFERENCE = 1.0, 0.6


def share_more_than_a_design(
    descriptors: Descriptors,
    ranking: np.ndarray,
    pairs: np.ndarray,
    evidence: np.ndarray,
    is_doubtful: np.ndarray,
) -> np.ndarray:
    """Return for each of the linked (pairs, 2) whether the link holds without the design.

    `ranking` lists each image's nearest neighbours. Only doubtful links are tested.
    """
    sets = label_components(pairs, len(ranking))
    is_design = _find_designs(descriptors, ranking, sets, pairs[is_doubtful])

    # Siblings as references would explain each other away, so these come from outside the set.
    # Only in a set that is a design can its own members serve, if they are far down the ranking.
    is_eligible = sets[ranking] != sets[:, None]
    is_eligible[is_design[sets], -NUM_REFERENCES:] = True
    ranks = np.argsort(~is_eligible, axis=1, kind="stable")[:, :NUM_REFERENCES]
    references = np.take_along_axis(np.where(is_eligible, ranking, -1), ranks, 1)

    is_tested = is_doubtful & (references[pairs[:, 0]] >= 0).any(1)
    remaining, correlation = _compare_remaining_detail(descriptors, references, pairs[is_tested])
    min_evidence = np.minimum(MIN_REMAINING_EVIDENCE, MIN_REMAINING_SHARE * evidence[is_tested])
    holds = np.ones(len(pairs), bool)
    holds[is_tested] = (remaining >= min_evidence) | (correlation >= MIN_REMAINING_CORRELATION)
    return holds


def _find_designs(
    descriptors: Descriptors, ranking: np.ndarray, sets: np.ndarray, pairs: np.ndarray
) -> np.ndarray:
    """Return for each set whether it shows many things of one design, and not a film of one.

    Each image of a design has something of its own, which even its nearest neighbours lack. A
    film's frames share what changes with their neighbours, or else differ only by noise.
    """
    sizes = np.bincount(sets)
    is_design = np.zeros(len(sizes), bool)
    pairs = pairs[sizes[sets[pairs[:, 0]]] > MAX_SIZE_OF_SMALL_SET]
    if not len(pairs):
        return is_design
    pairs = pairs[np.argsort(sets[pairs[:, 0]], kind="stable")]
    large_sets, starts, counts = np.unique(sets[pairs[:, 0]], return_index=True, return_counts=True)
    offsets = counts[:, None] * np.arange(LINKS_SAMPLED) // LINKS_SAMPLED
    sample = pairs[(starts[:, None] + offsets).ravel()]

    _, correlation = _compare_remaining_detail(descriptors, ranking[:, -NUM_REFERENCES:], sample)
    differences = descriptors.map_batches(
        lambda batch: _peak_difference(descriptors.grey, descriptors.align(sample[batch])),
        len(sample),
        "Comparing similar images",
        "pairs",
    )
    correlation = np.median(correlation.reshape(-1, LINKS_SAMPLED), axis=1)
    difference = np.median(np.concatenate(differences).reshape(-1, LINKS_SAMPLED), axis=1)
    is_unrelated = correlation < MIN_FILM_CORRELATION
    is_design[large_sets] = is_unrelated & (difference >= MIN_VISIBLE_DIFFERENCE)
    return is_design


def _compare_remaining_detail(
    descriptors: Descriptors, references: np.ndarray, pairs: np.ndarray
) -> np.ndarray:
    """Return (2, pairs): the evidence and correlation that the first image's references leave.

    `references` holds indices (images, NUM_REFERENCES), with -1 for none.
    """

    def compare(batch: slice) -> np.ndarray:
        alignment = descriptors.align(pairs[batch])
        images, image_of_pair = np.unique(pairs[batch, 0], return_inverse=True)
        others = references[images].ravel()
        onto_first = descriptors.align(np.column_stack([images.repeat(NUM_REFERENCES), others]))
        scores = []
        for textures in descriptors.textures[-2:]:
            basis, _ = onto_first.reframe(onto_first.turn(textures)[1])
            basis[others < 0] = 0
            basis = basis.reshape(len(images), NUM_REFERENCES, *textures.shape[1:])
            a, b = _regress_out(basis[image_of_pair], textures, alignment)
            correlation = correlate(a, b)
            freedom = np.minimum(degrees_of_freedom(a), degrees_of_freedom(b))
            scores.append([z_score(correlation, freedom), correlation])
        return np.max(scores, axis=0)

    batches = descriptors.map_batches(compare, len(pairs), "Comparing similar images", "pairs")
    return np.hstack([np.empty((2, 0)), *batches])


def _regress_out(
    basis: np.ndarray, textures: np.ndarray, alignment: Alignment
) -> tuple[np.ndarray, np.ndarray]:
    """Return both textures of each pair, less their fit by `basis` (pairs, k, size, size)."""
    a, b = alignment.turn(textures)
    reframed, overlap = alignment.reframe(b)
    fits_unmoved = correlate(a, b) >= correlate(a * overlap, reframed)
    reframed[fits_unmoved], overlap[fits_unmoved] = b[fits_unmoved], True

    basis = (basis * overlap[:, None]).reshape(len(a), NUM_REFERENCES, -1)
    targets = np.stack([a * overlap, reframed], axis=1).reshape(len(a), 2, -1)
    gram = basis @ basis.swapaxes(1, 2) + RIDGE * np.eye(NUM_REFERENCES, dtype=np.float32)
    weights = np.linalg.solve(gram, basis @ targets.swapaxes(1, 2))
    residuals = targets - weights.swapaxes(1, 2) @ basis
    return residuals[:, 0].reshape(a.shape), residuals[:, 1].reshape(b.shape)


def _peak_difference(grey: np.ndarray, alignment: Alignment) -> np.ndarray:
    """Return each pair's largest local difference in brightness, as a share of the contrast."""
    a, b = alignment.turn(grey)
    b, overlap = alignment.reframe(b)
    # Reframing amplifies the rows and columns that it interpolates.
    b /= np.where(overlap, alignment.reframe(np.ones_like(b))[0], 1)

    def standardise(images: np.ndarray) -> np.ndarray:
        mean = images.mean((1, 2), keepdims=True, where=overlap)
        return overlap * (images - mean) / (images.std((1, 2), keepdims=True, where=overlap) + 1e-6)

    return abs(blur(standardise(a) - standardise(b), DIFFERENCE_SIGMA)).max((1, 2))
