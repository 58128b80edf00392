"""Rough seconds on two slow cores. They are counted, never timed, so a budget repeats itself."""

import functools
import math
from collections.abc import Iterable

import torch

from fitgap.config.recipe import ENCODER_SIDE, Recipe
from fitgap.data.dataset import SPLITS, Dataset
from fitgap.models.features import hog
from fitgap.models.networks import build_network, layer_outputs
from fitgap.models.pretrained import pooled_width
from fitgap.results import Result

OPERATIONS_A_SECOND = 20e9
A_STUDY, A_TRIAL, A_STEP, AN_ITERATION = 5, 0.1, 0.003, 0.002
HOG_AN_IMAGE, ENCODER_A_PIXEL, BLOCKS = 0.0008, 0.04 / 112**2, 12
# The solver's, before it has run. An L1 iteration takes twice the digits, and masked copies.
USUAL_ITERATIONS, L1_SLOWER = 50, 4
# Of an encoder's width, with its middle layers.
WIDER = 5


@functools.cache
def _operations(recipe: Recipe, shape: tuple[int, ...], classes: int) -> int:
    """For one input's scores."""
    made = layer_outputs(build_network(recipe, (shape[-1], *shape[:-1]), classes, seed=0), shape)
    # Each output of a linear or convolutional layer is the product of a row of its weights.
    weights = ((getattr(layer, "weight", None), size) for layer, size in made)
    return sum(2 * size * own[0].numel() for own, size in weights if own is not None and own.ndim)


def _encoding(recipe: Recipe) -> float:
    return ENCODER_A_PIXEL * (recipe.encoder_size or ENCODER_SIDE) ** 2


class Costs:
    def __init__(self, dataset: Dataset, images: int) -> None:
        """`images` is how many get features."""
        self.dataset, self.images = dataset, images

    def _an_image(self, recipe: Recipe) -> float:
        if recipe.fine_tunes:
            return _encoding(recipe) * recipe.fine_tune / BLOCKS
        shape = recipe.input_shape(self.dataset.inputs[0, ..., : recipe.dimensions].shape)
        if recipe.uses_encoder:
            shape = (pooled_width(recipe.features) * (WIDER if recipe.layers == "middle" else 1),)
        elif recipe.features != "pixels":
            blank = torch.zeros(1, *shape).numpy()
            shape = hog(blank).shape[1:] if recipe.features == "hog" else (blank.size,)
        classes = len(self.dataset.classes)
        return max(1, _operations(recipe.with_decay(1), shape, classes)) / OPERATIONS_A_SECOND

    def trial(self, recipe: Recipe, trained: int, measured: int, epochs: float = 0) -> float:
        """With `epochs`, those or the iterations that it really took."""
        once = self._an_image(recipe)
        if recipe.optimizer == "exact":
            iterations = epochs or recipe.max_iterations or USUAL_ITERATIONS
            inputs = once * OPERATIONS_A_SECOND / 2 / len(self.dataset.classes)
            # L2 is solved along the principal axes, which a few trials find together.
            axes = inputs if recipe.l1 else min(inputs, trained)
            finding = 0 if recipe.l1 else (trained * inputs + 2 * axes**2) * axes
            each = 2 * trained * once * axes / inputs + AN_ITERATION
            each *= L1_SLOWER if recipe.l1 else 1
            return (
                A_TRIAL + finding / OPERATIONS_A_SECOND + iterations * each + 10 * measured * once
            )
        epoch = 3 * trained * once + A_STEP * math.ceil(trained / recipe.batch_size)
        epoch += measured * once / recipe.evaluate_every
        return A_TRIAL + (epochs or recipe.epochs) * epoch

    def features(self, recipes: Iterable[Recipe]) -> float:
        """Each kind once."""
        kinds = {(one.encoder, one.encoder_size): _encoding(one) for one in recipes if one.encoder}
        return self.images * sum(kinds.values())

    def further_features(self, recipe: Recipe, winner: Recipe) -> float:
        if recipe.features == "hog":
            return self.images * HOG_AN_IMAGE * (winner.features != "hog")
        known = (recipe.features, recipe.layers) == (winner.features, winner.layers)
        return 0 if known and not recipe.fine_tunes else self.features([recipe])

    def study(self, results: Iterable[Result]) -> float:
        sound = [one for one in results if not one.diverged]
        seconds = A_STUDY + self.features(one.recipe for one in sound)
        for one in sound:
            sizes = [len(one.predictions(side).get("row", ())) for side in SPLITS]
            seconds += self.trial(one.recipe, sizes[0], sum(sizes), one.history[-1]["epoch"])
        return seconds
