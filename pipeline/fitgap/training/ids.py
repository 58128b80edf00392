"""A trial's id: a digest of all that decides its result, and of nothing else."""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

from fitgap.config import fingerprints
from fitgap.config.recipe import Recipe
from fitgap.data.splitting import Splits
from fitgap.models.pretrained import encoder_checksum
from fitgap.utils.files import digest

# Raise one when the same settings come to give other numbers: tests/test_recorded.py insists.
VERSIONS = {"sgd": 1, "adamw": 1, "exact": 1, "hog": 1, "encoder": 1, "fine_tune": 1}
USUAL = {key: field.default for key, field in Recipe.model_fields.items()}


def lockstep(splits: Splits, seed: int, last_epoch: int | None) -> str:
    """Trials with equal values can share batches."""
    rows = [hashlib.sha256(rows.tobytes()).hexdigest() for rows in splits.by_name().values()]
    return digest(rows, seed, last_epoch)


def _chosen(recipe: Recipe) -> dict[str, Any]:
    """Without the keys at their defaults, so that a new key changes no id."""
    return {
        key: at
        for key, at in recipe.effective_settings().items()
        if getattr(recipe, key) != USUAL[key]
    }


class Ids:
    """For one study's recipes, on one kind of device."""

    def __init__(self, recipes: Iterable[Recipe], has_bfloat16: bool) -> None:
        recipes = list(recipes)
        self._has_bfloat16, self._users_code = has_bfloat16, fingerprints.users_code(recipes)
        self.encoder = functools.cache(encoder_checksum)
        # A sweep can vary a key that only some of its settings read. The others are then twins.
        self._twin: dict[Recipe, int] = {}
        seen: Counter[str] = Counter()
        for recipe in recipes:
            self._twin[recipe] = seen[alike := digest(self._deciding(recipe))]
            seen[alike] += 1

    def setting(self, recipe: Recipe) -> str:
        # The letters keep a spreadsheet from reading an id such as 12e345 as a number.
        return "s" + digest(_chosen(recipe), self._twin.get(recipe, 0))

    def trial(self, recipe: Recipe, *place: Any) -> str:
        """`place` holds the data, the rows and the seeds."""
        return "t" + digest(place, self._deciding(recipe), self._twin.get(recipe, 0))

    def features(self, recipe: Recipe) -> Any:
        """What decides an image's features."""
        if recipe.uses_encoder:
            weights = self.encoder(recipe.features)
            return [
                recipe.features,
                recipe.encoder_size,
                recipe.layers,
                weights,
                VERSIONS["encoder"],
            ]
        return self._function(recipe.features)

    def _function(self, name: str) -> Any:
        """The user's own counts by its code, wherever its file lies."""
        if name in self._users_code:
            return [name.partition(":")[2], self._users_code[name]]
        return [name, VERSIONS.get(name)]

    def _network(self, recipe: Recipe) -> Any:
        name = recipe.model
        if recipe.fine_tunes:
            return [name, self.encoder(name), VERSIONS["encoder"], VERSIONS["fine_tune"]]
        return self._function(name)

    def _deciding(self, recipe: Recipe) -> dict[str, Any]:
        descends = recipe.optimizer != "exact"
        return _chosen(recipe) | {
            "model": self._network(recipe),
            "features": self.features(recipe),
            "optimizer": [recipe.optimizer, VERSIONS[recipe.optimizer]],
            "precision": descends and recipe.chosen_precision(self._has_bfloat16),
        }
