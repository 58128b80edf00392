"""The cures' budget: what trials cost, in seconds on a reference machine of two slow CPU cores.

The costs come from operation counts and never from a clock, so the budget admits the same cures on
every machine. Changing them changes which cures are tried. `durations` forecasts the real time.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fitgap.config.recipe import DEFAULT_ENCODER_SIZE, Recipe
from fitgap.data.dataset import SPLITS, Dataset
from fitgap.models.features import hog
from fitgap.models.networks import build_network, layer_outputs
from fitgap.models.pretrained import pooled_width
from fitgap.results import Result
from fitgap.training import durations

# The cures of a study may cost this many times as much as the study.
CURE_BUDGET_FACTOR = 4

# The reference machine's speed.
FLOPS_PER_SECOND = 20e9
HOG_SECONDS_PER_IMAGE = 0.0008
ENCODER_SECONDS_PER_PIXEL = 0.04 / 112**2

# Its overheads, which do not depend on the size of the model.
SECONDS_PER_STUDY = 5
SECONDS_PER_TRIAL = 0.1
SECONDS_PER_STEP = 0.003
SECONDS_PER_ITERATION = 0.002

# Every encoder is taken to be a ViT-S. With `layers: middle` it gives five times the features.
MIDDLE_LAYERS_FACTOR = 5

# The exact solver. An L1 iteration is slower: it works in float64, on masked copies.
TYPICAL_ITERATIONS = 50
L1_SLOWDOWN = 4
SOLVER_EVALUATIONS = 10


@functools.cache
def _forward_flops(recipe: Recipe, shape: tuple[int, ...], num_classes: int) -> int:
    """Counts the operations of a forward pass on one input, whose `shape` has channels last."""
    network = build_network(recipe, (shape[-1], *shape[:-1]), num_classes, seed=0)
    flops = 0
    for layer, num_outputs in layer_outputs(network, shape):
        weight = getattr(layer, "weight", None)
        if weight is not None and weight.ndim:
            # Each output of a linear or convolutional layer is a dot product with one row.
            flops += 2 * num_outputs * weight[0].numel()
    return flops


def _encoder_seconds(recipe: Recipe) -> float:
    """Returns the time of one image's pass through the whole encoder."""
    return ENCODER_SECONDS_PER_PIXEL * (recipe.encoder_size or DEFAULT_ENCODER_SIZE) ** 2


@dataclass(frozen=True)
class CostModel:
    """The cost of trials and studies on one data set, in the reference machine's seconds."""

    # (height, width, channels) of an image, or (dimensions,) of a point.
    input_shape: tuple[int, ...]
    num_classes: int
    # How many images need features.
    num_images: int

    @classmethod
    def for_dataset(cls, dataset: Dataset, num_images: int) -> Self:
        return cls(dataset.inputs.shape[1:], len(dataset.classes), num_images)

    def trial_seconds(
        self, recipe: Recipe, num_train: int, num_evaluated: int, epochs: float = 0
    ) -> float:
        """Returns the cost of one trial, without that of its features.

        `epochs` is the number of epochs or solver iterations, if the trial has already run.
        """
        forward = self._forward_seconds(recipe)
        if recipe.optimizer != "exact":
            # With the backward pass, a training image costs three forward passes.
            steps = math.ceil(num_train / recipe.batch_size)
            epoch = 3 * num_train * forward + SECONDS_PER_STEP * steps
            epoch += num_evaluated * forward / recipe.evaluate_every
            return SECONDS_PER_TRIAL + (epochs or recipe.epochs) * epoch

        num_features = forward * FLOPS_PER_SECOND / 2 / self.num_classes
        if recipe.l1:
            num_axes, rotation_flops, slowdown = num_features, 0.0, L1_SLOWDOWN
        else:
            # An L2 problem is first rotated to the principal axes of its inputs.
            num_axes, slowdown = min(num_features, num_train), 1
            rotation_flops = (num_train * num_features + 2 * num_axes**2) * num_axes
        iteration = 2 * num_train * forward * num_axes / num_features + SECONDS_PER_ITERATION
        iterations = epochs or recipe.max_iterations or TYPICAL_ITERATIONS
        return (
            SECONDS_PER_TRIAL
            + rotation_flops / FLOPS_PER_SECOND
            + iterations * (iteration * slowdown)
            + SOLVER_EVALUATIONS * num_evaluated * forward
        )

    def feature_seconds(self, recipes: Iterable[Recipe]) -> float:
        """Returns the cost of encoding every image, once for each encoder and size."""
        seconds_per_image = {
            (recipe.encoder, recipe.encoder_size): _encoder_seconds(recipe)
            for recipe in recipes
            if recipe.encoder
        }
        return self.num_images * sum(seconds_per_image.values())

    def extra_feature_seconds(self, recipe: Recipe, winner: Recipe) -> float:
        """Returns the cost of a recipe's features, given that the winner's are cached."""
        if recipe.features == "hog":
            return 0 if winner.features == "hog" else self.num_images * HOG_SECONDS_PER_IMAGE
        is_cached = (recipe.features, recipe.encoder_view) == (winner.features, winner.encoder_view)
        if is_cached and not recipe.fine_tunes:
            return 0
        return self.feature_seconds([recipe])

    def study_seconds(self, results: Iterable[Result]) -> float:
        """Returns the cost of a study that has run. Trials that diverged do not count."""
        finished = [result for result in results if not result.diverged]
        seconds = SECONDS_PER_STUDY + self.feature_seconds(result.recipe for result in finished)
        for result in finished:
            sizes = {split: len(result.predictions(split).get("row", ())) for split in SPLITS}
            epochs = result.history[-1]["epoch"]
            seconds += self.trial_seconds(
                result.recipe, sizes["train"], sum(sizes.values()), epochs
            )
        return seconds

    def _forward_seconds(self, recipe: Recipe) -> float:
        """Returns the time of one input's forward pass through the layers that train."""
        if recipe.fine_tunes:
            return _encoder_seconds(recipe) * durations.trained_fraction(recipe)
        if recipe.head == "attention":
            flops = durations.ATTENTION_FLOPS_PER_VALUE * durations.token_values(recipe)
            return flops / FLOPS_PER_SECOND
        # The decay does not change the count, so a sweep's recipes share one cache entry.
        flops = _forward_flops(recipe.with_decay(1), self._network_input(recipe), self.num_classes)
        return max(1, flops) / FLOPS_PER_SECOND

    def _network_input(self, recipe: Recipe) -> tuple[int, ...]:
        """Returns the shape of what the network gets: pixels, a point or a feature vector."""
        if recipe.uses_encoder:
            width = pooled_width(recipe.features)
            return (width * MIDDLE_LAYERS_FACTOR if recipe.layers == "middle" else width,)
        *leading, last = self.input_shape
        shape = recipe.input_shape((*leading, min(last, recipe.dimensions or last)))
        if recipe.features == "pixels":
            return shape
        if recipe.features == "hog":
            return hog(np.zeros((1, *shape), np.float32)).shape[1:]
        # The user's own function is taken to give one feature for each input value.
        return (math.prod(shape),)
