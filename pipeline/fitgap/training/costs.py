"""Estimates how long training takes, in seconds on a reference machine of two slow CPU cores.

The estimates come from operation counts and never from a clock, so the cures' budget admits the
same cures on every machine. `fitgap fit` scales them by the speed that it has measured.
"""

import functools
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fitgap.config.params import Study
from fitgap.config.recipe import DEFAULT_ENCODER_SIZE, Recipe
from fitgap.data.dataset import SPLITS, Dataset
from fitgap.models.features import hog
from fitgap.models.networks import build_network, layer_outputs
from fitgap.models.pretrained import pooled_width
from fitgap.results import Result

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
ENCODER_BLOCKS = 12
MIDDLE_LAYERS_FACTOR = 5

# The exact solver. An L1 iteration is slower: it works in float64, on masked copies.
TYPICAL_ITERATIONS = 50
L1_SLOWDOWN = 4
SOLVER_EVALUATIONS = 10

# What a typical study trains beyond the settings that params.yaml lists.
SEARCH_FACTOR = 1.5
DATA_CHECK_FOLDS = 5
CURE_TRIALS = 20


@dataclass(frozen=True)
class SplitSizes:
    """The number of images in each split. With no test images, folds are nested."""

    train: int
    validation: int
    test: int

    @property
    def total(self) -> int:
        return self.train + self.validation + self.test

    def fold(self, num_folds: int) -> "SplitSizes":
        """Returns the sizes when one fold of the non-test images is the validation set."""
        non_test = self.train + self.validation
        validation = non_test // num_folds
        return SplitSizes(non_test - validation, validation, self.test)


def sweep_splits(sizes: SplitSizes, num_folds: int | None) -> list[SplitSizes]:
    """Lists the splits that a study trains all its settings on: the plain one, and each fold."""
    if not num_folds:
        return [sizes]
    fold = sizes.fold(num_folds)
    splits = [sizes] + [fold] * num_folds
    if not sizes.test:
        inner_fold = SplitSizes(fold.train, 0, 0).fold(num_folds)
        splits += [inner_fold] * num_folds**2
    return splits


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
    # The width of an encoder's last layer. None asks the encoder, which loads its weights.
    encoder_width: int | None = None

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
        is_cached = (recipe.features, recipe.layers) == (winner.features, winner.layers)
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

    def planned_study_seconds(self, study: Study, sizes: SplitSizes) -> float:
        """Returns the cost of a study that has not run yet, with its checks and its cures."""
        folds = study.protocol.folds
        sweeps = sum(self._sweep_seconds(study, split) for split in sweep_splits(sizes, folds))
        if study.searched:
            sweeps *= SEARCH_FACTOR

        # The winner is not known, so a trial of it is taken to cost as much as the average one.
        winner_trial = statistics.mean(
            self.trial_seconds(recipe, sizes.train, sizes.total) for recipe in study.settings
        )
        if folds:
            # The refit, and one more for each outer fold.
            num_winner_trials = 1 if sizes.test else 1 + folds
        elif study.settings[0].optimizer == "exact":
            num_winner_trials = DATA_CHECK_FOLDS
        else:
            num_winner_trials = 0

        seconds = SECONDS_PER_STUDY + self.feature_seconds(study.settings)
        seconds += sweeps + num_winner_trials * winner_trial
        if study.protocol.cures:
            seconds += min(CURE_TRIALS * (folds or 1) * winner_trial, CURE_BUDGET_FACTOR * seconds)
        return seconds

    def _sweep_seconds(self, study: Study, sizes: SplitSizes) -> float:
        """Returns the cost of training every setting on one split."""
        seconds = sum(
            self.trial_seconds(recipe, sizes.train, sizes.total) for recipe in study.settings
        )
        first = study.settings[0]
        if first.fine_tunes:
            # The stack shares the frozen blocks. Augmented images pass them again in each epoch.
            num_passes = sizes.total + (first.epochs * sizes.train if first.augment else 0)
            seconds += num_passes * _encoder_seconds(first)
        return seconds

    def _forward_seconds(self, recipe: Recipe) -> float:
        """Returns the time of one input's forward pass through the layers that train."""
        if recipe.fine_tunes:
            return _encoder_seconds(recipe) * recipe.fine_tune / ENCODER_BLOCKS
        # The decay does not change the count, so a sweep's recipes share one cache entry.
        flops = _forward_flops(recipe.with_decay(1), self._network_input(recipe), self.num_classes)
        return max(1, flops) / FLOPS_PER_SECOND

    def _network_input(self, recipe: Recipe) -> tuple[int, ...]:
        """Returns the shape of what the network gets: pixels, a point or a feature vector."""
        if recipe.uses_encoder:
            width = self.encoder_width or pooled_width(recipe.features)
            return (width * MIDDLE_LAYERS_FACTOR if recipe.layers == "middle" else width,)
        *leading, last = self.input_shape
        shape = recipe.input_shape((*leading, min(last, recipe.dimensions or last)))
        if recipe.features == "pixels":
            return shape
        if recipe.features == "hog":
            return hog(np.zeros((1, *shape), np.float32)).shape[1:]
        # The user's own function is taken to give one feature for each input value.
        return (math.prod(shape),)
