"""Small synthetic problems whose right answer is known. More samples extend the same sequence."""

import math

import numpy as np

from fitgap.config.params import DataConfig
from fitgap.data.dataset import TRAIN, Dataset
from fitgap.data.identity import identities

GAUSSIAN_DIMENSIONS = 256
# The classes' means are plus and minus this, then zeros; each coordinate has unit variance.
GAUSSIAN_MEAN = (0.6, 0.6, 0.6, 0.6)


def _uniform(data: DataConfig, dimensions: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, (data.samples, dimensions)).astype(np.float32)


def _dataset(
    data: DataConfig,
    classes: list[str],
    points: np.ndarray,
    second_class: np.ndarray,
    bayes_errors: list[float],
    soft_labels: np.ndarray | None = None,
) -> Dataset:
    return Dataset(
        title=data.source,
        classes=classes,
        inputs=points,
        labels=second_class.astype(np.int64),
        identities=identities(points),
        given=np.full(len(points), TRAIN, np.int8),
        names=[f"point {row}" for row in range(len(points))],
        soft_labels=soft_labels,
        bayes_errors=bayes_errors,
    )


def xor(data: DataConfig) -> Dataset:
    points = _uniform(data, 2)
    return _dataset(data, ["same", "different"], points, points.prod(1) < 0, [0.5, 0.0])


def circle(data: DataConfig) -> Dataset:
    """The circle holds half of the square."""
    points, radius = _uniform(data, 2), math.sqrt(2 / math.pi)
    inside = np.linalg.norm(points, axis=1) < radius
    # Seeing x alone, guess "inside" where the circle covers more than half the height.
    reach = math.sqrt(radius**2 - 0.25)
    covered = (reach / 2 + radius**2 * math.asin(reach / radius)) / 2
    one_coordinate = (reach - covered) + (0.5 - covered)
    return _dataset(data, ["outside", "inside"], points, inside, [one_coordinate, 0.0])


def bands(data: DataConfig) -> Dataset:
    points = _uniform(data, 1)
    return _dataset(data, ["outer", "middle"], points, abs(points[:, 0]) < 0.5, [0.0])


def gaussians(data: DataConfig) -> Dataset:
    """The Bayes error is Phi(-|mean|), and the soft labels are the true class probabilities."""
    mean = np.pad(GAUSSIAN_MEAN, (0, GAUSSIAN_DIMENSIONS - len(GAUSSIAN_MEAN)))
    positive = np.random.default_rng(1).random(data.samples) < 0.5
    noise = np.random.default_rng(2).standard_normal((data.samples, len(mean)))
    points = (noise + np.where(positive[:, None], mean, -mean)).astype(np.float32)
    chance = 1 / (1 + np.exp(-2 * points @ mean))
    soft = np.column_stack([1 - chance, chance]).astype(np.float32)
    errors = [math.erfc(math.sqrt(squares / 2)) / 2 for squares in np.cumsum(mean**2)]
    return _dataset(data, ["negative", "positive"], points, positive, errors, soft)
