"""What a recipe trains on: a table of pixels or features, and each side's rows and labels."""

import copy
from collections.abc import Sequence

import numpy as np

from fitgap.config.recipe import Recipe
from fitgap.data.dataset import Dataset
from fitgap.data.images import shrunk
from fitgap.data.splitting import Splits, noisy_labels
from fitgap.models.features import extractor
from fitgap.models.pretrained import pooled_width
from fitgap.results import Arrays
from fitgap.training.cache import TrialCache
from fitgap.training.feature_table import feature_table
from fitgap.training.ids import Ids

GRID_POINTS = {1: 400, 2: 121}


class Inputs:
    """Lives as long as a study, so each image's features are computed at most once in it."""

    def __init__(
        self,
        dataset: Dataset,
        used: np.ndarray,
        noise_seed: int,
        device: str,
        kept: TrialCache,
        ids: Ids | None = None,
        recipes: Sequence[Recipe] = (),
    ) -> None:
        """`used` holds, in order, every row that the study can ask for."""
        self.dataset, self.used, self.noise_seed = dataset, used, noise_seed
        self.device, self.kept, self.ids = device, kept, ids
        self._tables: dict[tuple[object, ...], np.ndarray] = {}
        middle = (one for one in recipes if one.uses_encoder and one.layers == "middle")
        self._with_middle_layers = {recipe.features for recipe in middle}

    def without(self, rows: np.ndarray) -> "Inputs":
        fewer = copy.copy(self)
        fewer.used, fewer._tables = np.setdiff1d(self.used, rows), {}
        return fewer

    def table(self, recipe: Recipe) -> np.ndarray:
        shape = recipe.input_shape(self.dataset.inputs.shape[1:])
        kind = (recipe.features, recipe.encoder_size, recipe.layers, recipe.dimensions, shape)
        if kind not in self._tables:
            self._tables[kind] = np.asarray(self._made(recipe, shape))
        return self._tables[kind]

    def _made(self, recipe: Recipe, shape: tuple[int, ...]) -> np.ndarray:
        if recipe.layers == "last" and recipe.features in self._with_middle_layers:
            # One pass through the encoder then serves both.
            both = self.table(recipe.model_copy(update={"layers": "middle"}))
            return both[:, : pooled_width(recipe.features)]
        table = shrunk(np.asarray(self.dataset.inputs[..., : recipe.dimensions]), shape)
        if recipe.features == "pixels":
            return table
        made_by = self.ids and self.ids.features(recipe)
        return feature_table(recipe, table, self.used, self.device, self.kept, made_by)

    def splits(self, recipe: Recipe, splits: Splits) -> dict[str, Arrays]:
        dataset, made = self.dataset, {}
        for name, rows in splits.by_name().items():
            in_table = rows if recipe.features == "pixels" else np.searchsorted(self.used, rows)
            made[name] = {"rows": in_table, "labels": np.array(dataset.labels[rows])}
        train = made["train"]
        if recipe.label_noise:
            train["clean_labels"] = train["labels"]
            train["labels"] = noisy_labels(
                dataset, splits.train, recipe.label_noise, self.noise_seed
            )
        # A manifest's probabilities are its labels. A generated source's are the true answer,
        # which a model is told only on request.
        if dataset.soft_labels is not None and (dataset.is_images or recipe.soft_labels):
            train["soft_labels"] = np.array(dataset.soft_labels[splits.train])
        return made

    def grid_points(self, recipe: Recipe) -> np.ndarray | None:
        """Points that cover one- or two-dimensional data, for drawing the decision boundary."""
        if self.dataset.is_images:
            return None
        data = self.dataset.inputs[:, : recipe.dimensions]
        if data.shape[1] not in GRID_POINTS:
            return None
        axes = np.linspace(data.min(0), data.max(0), GRID_POINTS[data.shape[1]]).T
        return np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes)).astype(np.float32)

    def grid(self, recipe: Recipe) -> np.ndarray | None:
        points = self.grid_points(recipe)
        if points is None or recipe.features == "pixels":
            return points
        return extractor(recipe, self.device)(points)
