"""Whether a batch of new images differs from the images that a model was measured on.

Each measure of an image (its embedding, brightness, contrast and sharpness) gets the same test: is
the batch's mean further from the reference's than chance would put it? docs/methods/batches.md
gives the reasons.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from fitgap.analysis.uncertainty import wilson_interval
from fitgap.results import Arrays

CUES = ("brightness", "contrast", "sharpness")
# The chance of a false alarm in each test.
LEVEL = 0.005
# Smaller shifts are not drift, however many images show them. In standard deviations.
MIN_EMBEDDING_SHIFT, MIN_CUE_SHIFT = 0.1, 0.3
# About 2% of ordinary images are unknown, but a hard class alone can have several times that.
MAX_UNKNOWN_SHARE = 0.1
# A mean of fewer images would give them away, and say little.
MIN_IMAGES_PER_CLASS = 5
MIN_IMAGES = 10
# Pairs of images are compared, so a larger batch is sampled.
MAX_IMAGES = 2000
# So many files before and after an image, and so many look-alikes, may be related to it.
NEIGHBOURS = 5
LOOK_ALIKE_COSINE = 0.6


@dataclass(frozen=True)
class Shift:
    """How far a measure's mean has moved, for the same mix of classes."""

    # In standard deviations within a class. A cue's has a sign.
    size: float
    # The largest size that does not count as drift.
    limit: float

    @property
    def is_drift(self) -> bool:
        return abs(self.size) > self.limit


@dataclass(frozen=True)
class Drift:
    # By measure: "embedding", and each of `CUES`.
    shifts: dict[str, Shift]
    many_unknown: bool
    # The reference's share of each predicted class, and whether the batch's differ. That alone is
    # no drift: the model still sees the kinds of image that it knows.
    class_shares: tuple[float, ...]
    class_mix_changed: bool

    @property
    def found(self) -> bool:
        return self.many_unknown or any(shift.is_drift for shift in self.shifts.values())


def measure_cues(prepared: np.ndarray) -> np.ndarray:
    """Return the `CUES` (n, 3) of bytes (n, height, width, channels).

    Encoders are trained to ignore these, so an embedding can miss a lamp that fails.
    """
    cues = np.empty((len(prepared), len(CUES)))
    for row, pixels in enumerate(prepared):
        grey = pixels @ np.full(pixels.shape[2], 1 / pixels.shape[2], np.float32)
        edged = np.pad(grey, 1, "edge")
        neighbours = edged[2:, 1:-1] + edged[:-2, 1:-1] + edged[1:-1, 2:] + edged[1:-1, :-2]
        # The Laplacian's size, which unlike its variance is not ruled by a few edges.
        detail = abs(neighbours - 4 * grey).mean()
        brightness, contrast, detail = np.log1p([grey.mean(), grey.std(), detail])
        cues[row] = brightness, contrast, detail - contrast
    return cues


def summarise(
    embeddings: np.ndarray,
    predicted: np.ndarray,
    cues: np.ndarray,
    groups: np.ndarray | None,
    num_classes: int,
    is_held_out: np.ndarray,
) -> Arrays:
    """Return the reference that a model stores: means and spreads, and no image's own values.

    It is empty if there are too few independent images. The usual mix of predicted classes comes
    from the images that were held out, since a model answers otherwise for those that it learned.
    """
    group_ids = np.arange(len(predicted)) if groups is None else np.unique_inverse(groups)[1]
    if len(predicted) < MIN_IMAGES or not group_ids.any():
        return {}
    counts = np.bincount(predicted, minlength=num_classes)
    reference = {"counts": counts, "groups": np.array([group_ids.max() + 1])}
    for name, values in _by_measure(embeddings, cues).items():
        means = _class_means(values, predicted, num_classes)
        reference[f"{name}.means"] = means.astype(np.float32)
        reference[f"{name}.noise"] = _describe_noise(values - means[predicted], group_ids)
    if len(np.unique(group_ids[is_held_out])) > 1:
        predicted, group_ids = predicted[is_held_out], np.unique_inverse(group_ids[is_held_out])[1]
    one_hot = np.eye(num_classes)[predicted]
    reference["classes.counts"] = np.bincount(predicted, minlength=num_classes)
    reference["classes.noise"] = _describe_noise(one_hot - one_hot.mean(0), group_ids)
    return reference


def detect_drift(
    reference: Arrays,
    embeddings: np.ndarray,
    predicted: np.ndarray,
    cues: np.ndarray,
    unknown: np.ndarray,
    groups: np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> Drift | None:
    """Test a batch, whose images are in the order of their files. None if that cannot be done.

    `weights` says how many images each stands for, if they are a sample of the batch.
    """
    if not reference or len(predicted) < MIN_IMAGES:
        return None
    weights = np.ones(len(predicted)) if weights is None else weights
    batch_size, counts = weights.sum(), reference["counts"]
    rows = np.sort(np.random.default_rng(0).permutation(len(predicted))[:MAX_IMAGES])
    predicted, weights = predicted[rows], weights[rows] / weights[rows].sum()
    measures = _by_measure(embeddings[rows], cues[rows])
    residuals = {
        name: values - _class_means(values, predicted, len(counts))[predicted]
        for name, values in measures.items()
    }
    related = _find_related(residuals["embedding"], rows, None if groups is None else groups[rows])
    chance = _Chance(weights, batch_size, related, int(reference["groups"][0]))

    shares = np.bincount(predicted, weights, len(counts))
    # A rare class has no mean of its own, and the overall mean is worth about one of its images.
    reference_size = 1 / (shares**2 / np.where(counts < MIN_IMAGES_PER_CLASS, 1, counts)).sum()
    shifts = {}
    for name, values in measures.items():
        means, noise = reference[f"{name}.means"], reference[f"{name}.noise"]
        difference = weights @ values - shares @ means
        if name == "embedding":
            size, least = _length_across_classes(difference, means), MIN_EMBEDDING_SHIFT
        else:
            size, least = difference[0], MIN_CUE_SHIFT
        deviation = np.sqrt(noise[0])
        limit = chance.limit(noise, residuals[name], reference_size) / deviation
        shifts[name] = Shift(float(size / deviation), max(least, float(limit)))

    num_held_out = reference["classes.counts"].sum()
    usual_shares = reference["classes.counts"] / num_held_out
    # Files are often sorted by class, so the batch's neighbours say nothing about chance here.
    mix_limit = chance.limit(reference["classes.noise"], np.zeros((len(rows), 1)), num_held_out)
    effective_size = reference["embedding.noise"][0] / chance.batch_variance(
        reference["embedding.noise"], residuals["embedding"]
    )
    z = scipy.special.ndtri(1 - LEVEL)
    least_unknown = wilson_interval(weights @ unknown[rows], effective_size, z).low
    return Drift(
        shifts=shifts,
        many_unknown=bool(least_unknown > MAX_UNKNOWN_SHARE),
        class_shares=tuple(usual_shares.tolist()),
        class_mix_changed=bool(np.linalg.norm(shares - usual_shares) > mix_limit),
    )


@dataclass(frozen=True)
class _Chance:
    """How far chance alone moves the mean of a batch."""

    # They sum to 1.
    weights: np.ndarray
    batch_size: float
    # (n, n): the pairs that may not be independent, with each image and itself.
    related: np.ndarray
    reference_groups: int

    def batch_variance(self, noise: np.ndarray, residuals: np.ndarray) -> float:
        """Return the variance of the mean, by the reference's groups or, if more, by its own."""
        variance, design_effect, _ = noise
        share = self.weights @ self.weights + (design_effect - 1) / self.batch_size
        weighted = self.weights[:, None] * residuals
        # Centring on the batch's own means has hidden this share of the variance.
        hidden = min(0.5, self.weights @ self.related @ self.weights)
        own = (weighted * (self.related @ weighted)).sum() / (1 - hidden)
        return float(max(variance * min(1, share), own))

    def limit(self, noise: np.ndarray, residuals: np.ndarray, reference_size: float) -> float:
        """Return the distance between the two means that chance exceeds at the rate `LEVEL`."""
        variance, design_effect, dimensions = noise
        expected = self.batch_variance(noise, residuals)
        expected += variance * min(1, design_effect / reference_size)
        degrees = dimensions * (self.reference_groups - 1)
        return float(np.sqrt(expected * scipy.special.fdtri(dimensions, degrees, 1 - LEVEL)))


def _by_measure(embeddings: np.ndarray, cues: np.ndarray) -> Arrays:
    by_cue = {name: cues[:, [column]] for column, name in enumerate(CUES)}
    return {"embedding": embeddings.astype(np.float64), **by_cue}


def _class_means(values: np.ndarray, classes: np.ndarray, num_classes: int) -> np.ndarray:
    """Return the means (classes, d). A rare class gets the overall mean."""
    means = np.tile(values.mean(0), (num_classes, 1))
    for number in np.flatnonzero(np.bincount(classes) >= MIN_IMAGES_PER_CLASS):
        means[number] = values[classes == number].mean(0)
    return means


def _describe_noise(residuals: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return the total variance, the design effect, and the effective number of dimensions.

    The design effect says how many times more a mean varies because images come in groups.
    """
    sums = np.zeros((group_ids.max() + 1, residuals.shape[1]))
    np.add.at(sums, group_ids, residuals)
    gram = sums @ sums.T if len(sums) < sums.shape[1] else sums.T @ sums
    # The floors are for a measure that never varies.
    squares, trace = max(1e-9, (residuals**2).sum()), np.trace(gram)
    design_effect = max(1, trace / squares * len(sums) / (len(sums) - 1))
    dimensions = max(1, trace**2 / max(1e-18, (gram**2).sum()))
    return np.array([squares / len(residuals), design_effect, dimensions])


def _find_related(
    residuals: np.ndarray, positions: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """Return which pairs (n, n) are of one group, neighbours among the files, or look-alikes."""
    related = abs(positions[:, None] - positions) <= NEIGHBOURS
    if groups is not None:
        related |= groups[:, None] == groups
    directions = residuals / np.linalg.norm(residuals, axis=1, keepdims=True).clip(1e-12)
    cosines = directions @ directions.T
    # A short embedding makes many pairs alike by chance, so only the nearest count.
    nearest = np.sort(cosines, axis=1)[:, [-min(len(cosines), 2 * NEIGHBOURS)]]
    alike = cosines >= nearest.clip(LOOK_ALIKE_COSINE)
    return related | alike | alike.T


def _length_across_classes(difference: np.ndarray, class_means: np.ndarray) -> float:
    """Return the length of the part of a difference that no mix of the classes could give.

    The predicted mix is allowed for already, but it is not quite the true one.
    """
    axes = (class_means - class_means.mean(0)).T.astype(np.float64)
    explained = axes @ np.linalg.lstsq(axes, difference, rcond=1e-4)[0]
    return float(np.linalg.norm(difference - explained))
