"""Turns rows of the data set into the tensors that a recipe trains on."""

import numpy as np
import torch

from fitgap.data.dataset import Dataset
from fitgap.data.splitting import Sides, noisy_labels
from fitgap.learning.examples import Examples
from fitgap.recipe import Recipe
from fitgap.training.features import compute_features

GRID_POINTS = {1: 400, 2: 121}


class Inputs:
    """Lives as long as a study, so each image's features are computed at most once in it."""

    def __init__(self, dataset: Dataset, noise_seed: int, device: str) -> None:
        self.dataset, self.noise_seed, self.device = dataset, noise_seed, device
        self._features: dict[tuple[object, ...], dict[int, np.ndarray]] = {}

    def examples(self, recipe: Recipe, sides: Sides) -> dict[str, Examples]:
        dataset, rows = self.dataset, list(sides.by_name().values())
        train, validation, test = torch.from_numpy(self._of(recipe, np.concatenate(rows))).split(
            [len(part) for part in rows]
        )
        clean, validation_labels, test_labels = (
            torch.tensor(dataset.labels[part]) for part in rows
        )
        fitted = noisy_labels(dataset, sides.train, recipe.label_noise, self.noise_seed)
        soft = dataset.soft_labels
        return {
            "train": Examples(
                train,
                torch.tensor(fitted),
                clean_labels=clean if recipe.label_noise else None,
                soft_labels=None if soft is None else torch.tensor(soft[sides.train]),
            ),
            "validation": Examples(validation, validation_labels),
            "test": Examples(test, test_labels),
        }

    def grid(self, recipe: Recipe) -> tuple[np.ndarray, Examples] | None:
        """Points that cover one- or two-dimensional data, for drawing the decision boundary."""
        if self.dataset.is_images:
            return None
        data = self.dataset.inputs[:, : recipe.dimensions]
        if data.shape[1] not in GRID_POINTS:
            return None
        axes = np.linspace(data.min(0), data.max(0), GRID_POINTS[data.shape[1]]).T
        points = np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes)).astype(np.float32)
        plain = recipe.features == "pixels"
        inputs = points if plain else compute_features(recipe, points, self.device)
        return points, Examples(torch.tensor(inputs), torch.zeros(len(points), dtype=torch.long))

    def _of(self, recipe: Recipe, rows: np.ndarray) -> np.ndarray:
        raw = self.dataset.inputs[..., : recipe.dimensions]
        if recipe.features == "pixels":
            return np.asarray(raw[rows])
        kind = (recipe.features, recipe.encoder_size, recipe.dimensions)
        known = self._features.setdefault(kind, {})
        missing = [row for row in rows.tolist() if row not in known]
        if missing:
            computed = compute_features(recipe, raw[missing], self.device)
            known.update(zip(missing, computed, strict=True))
        return np.stack([known[row] for row in rows.tolist()])
