"""Which trials a study needs, on which images, and whether the data allow them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fitgap.config import fingerprints, user_code
from fitgap.config.params import MOST_TRIALS, SplitConfig, Study
from fitgap.config.recipe import Recipe
from fitgap.data import splitting
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import NO_ROWS, Splits
from fitgap.errors import UserError
from fitgap.results import Role, Trial
from fitgap.training.ids import Ids, lockstep


@dataclass(frozen=True)
class Planned:
    trial: Trial
    splits: Splits
    # Names the images and the last epoch: trials with equal values can share batches.
    lockstep: str
    last_epoch: int | None = None


class Planner:
    def __init__(self, study: Study, dataset: Dataset, splits: Splits, split: SplitConfig) -> None:
        self.study, self.dataset, self.splits, self.split = study, dataset, splits, split
        self.protocol = study.protocol
        # Of the workers, which tell it before anything is planned.
        self.has_bfloat16 = False
        self.users_code = fingerprints.users_code(study.settings)
        self.users_files = {
            name: content
            for reference in self.users_code
            for name, content in user_code.project_files(reference).items()
        }

    @cached_property
    def ids(self) -> Ids:
        """Made when first needed, since it loads the study's encoders."""
        return Ids(self.study.settings, self.has_bfloat16)

    @property
    def nested(self) -> bool:
        """With no test images, each fold takes a turn as the test set."""
        return not len(self.splits.test)

    @property
    def refits(self) -> bool:
        if self.protocol.refit is not None:
            return self.protocol.refit
        return self.nested and any(recipe.train_size is None for recipe in self.study.settings)

    @property
    def used_rows(self) -> np.ndarray:
        """Every row that a trial of the study can train on or be measured on."""
        sizes = [recipe.train_size or len(self.dataset) for recipe in self.study.settings]
        whole = self.refits or self.protocol.cross_validates
        splits = self.splits if whole else self.cut(self.splits, max(sizes))
        return np.union1d(splits.non_test, splits.test)

    def folds(self, within: Splits) -> list[Splits]:
        if self.protocol.folds:
            count = self.protocol.folds
            # Nobody could know how few sets would be found, or be left beside an outer fold.
            if self.dataset.apart or within is not self.splits:
                count = max(2, min(count, len(np.unique(self.dataset.split_keys[within.non_test]))))
            return splitting.folds(self.dataset, within, count, self.split)
        count = self.protocol.random_splits or 0
        return splitting.random_splits(self.dataset, within, count, self.split)

    def sweep(
        self,
        role: Role,
        splits: Splits,
        fold: int | None = None,
        outer_fold: int | None = None,
        recipes: Sequence[Recipe] = (),
    ) -> list[Planned]:
        """Every setting, or else these, with every seed, on one split."""
        seeds = range(self.protocol.seed, self.protocol.seed + self.protocol.seeds)
        sizes = {recipe.train_size for recipe in recipes or self.study.settings}
        cut = {size: self.cut(splits, size) for size in sizes}
        return [
            self.trial(recipe, role, cut[recipe.train_size], seed, fold, outer_fold)
            for recipe in recipes or self.study.settings
            for seed in seeds
        ]

    def cross_validation(
        self,
        role: Role,
        within: Splits,
        outer_fold: int | None = None,
        recipes: Sequence[Recipe] = (),
    ) -> list[Planned]:
        folds = enumerate(self.folds(within))
        return [
            one
            for fold, splits in folds
            for one in self.sweep(role, splits, fold, outer_fold, recipes)
        ]

    def cut(self, splits: Splits, size: int | None) -> Splits:
        train = splitting.subsample(self.dataset, splits.train, size, self.split.seed)
        return dataclasses.replace(splits, train=train)

    def trial(
        self,
        recipe: Recipe,
        role: Role,
        splits: Splits,
        seed: int,
        fold: int | None = None,
        outer_fold: int | None = None,
        last_epoch: int | None = None,
    ) -> Planned:
        batches = lockstep(splits, seed, last_epoch)
        # The split's seed draws the label noise.
        place = (self.dataset.digest, self.split.seed, role, fold, outer_fold, batches)
        trial = Trial(
            id=self.ids.trial(recipe, *place),
            setting=self.ids.setting(recipe),
            role=role,
            fold=fold,
            outer_fold=outer_fold,
            seed=seed,
            recipe=recipe,
            encoder=recipe.encoder and self.ids.encoder(recipe.encoder),
        )
        return Planned(trial, splits, batches, last_epoch)

    def outer_splits(self) -> list[Splits]:
        return [Splits(fold.train, NO_ROWS, fold.validation) for fold in self.folds(self.splits)]

    def check(self) -> None:
        """Refuses what these data cannot give, before anything trains."""
        try:
            self._check_splits()
            for recipe in self.study.settings:
                _check_recipe(recipe, self.dataset)
        except UserError as error:
            raise UserError(f"params.yaml: studies.{self.study.name}: {error}") from None

    def _check_splits(self) -> None:
        units = len(np.unique(self.dataset.split_keys))
        if self.nested and self.split.test and units <= len(self.dataset.classes):
            raise UserError(
                f"there are no test images, since the {len(self.dataset):,} images are only "
                f"{units:,} distinct pictures or groups, and each class needs one to train on. "
                "Add others."
            )
        if self.nested and not self.protocol.folds:
            raise UserError(
                "there are no test images. Raise split.test, or add folds: 5 to estimate the "
                "error by nested cross-validation."
            )
        if (trials := self.study.trial_count(self.nested)) > MOST_TRIALS:
            raise UserError(
                f"makes {trials:,} trials{' with its nested folds' * self.nested}; the most is "
                f"{MOST_TRIALS:,}. Use fewer folds, seeds or settings."
            )
        resamples = self.folds(self.splits) or [self.splits]
        if not all(len(splits.validation) for splits in resamples):
            raise UserError("there are no validation images. Add folds: 5 to use every image.")
        if self.nested:
            resamples += [inner for outer in self.outer_splits() for inner in self.folds(outer)]
        fewest = min(len(splits.train) for splits in (self.splits, *resamples))
        wanted = max(recipe.train_size or 2 for recipe in self.study.settings)
        if wanted > fewest:
            raise UserError(
                f"train_size needs {wanted:,} training images, and there are {fewest:,}. "
                "Lower it, or write null for all of them."
            )
        for size in {recipe.train_size for recipe in self.study.settings}:
            subsets = (self.cut(splits, size).train for splits in resamples)
            if any(len(set(self.dataset.labels[rows])) < 2 for rows in subsets):
                raise UserError(
                    "a training set would hold one class only. Raise train_size, or add images."
                )


def _check_recipe(recipe: Recipe, dataset: Dataset) -> None:
    if dataset.is_images and recipe.dimensions:
        raise UserError("dimensions is for generated sources. For images, set data.image_size.")
    if recipe.soft_labels and dataset.soft_labels is None:
        raise UserError(f"soft_labels: {dataset.title} has no class probabilities. Remove the key.")
    if dataset.is_images:
        return
    if (recipe.dimensions or 0) > dataset.inputs.shape[1]:
        raise UserError(f"dimensions: {dataset.title} has only {dataset.inputs.shape[1]}.")
    needs_images = {
        f"model: {recipe.model}": recipe.model == "convnet" or recipe.fine_tunes,
        "input_size": recipe.input_size,
        "augment": recipe.augment,
        f"features: {recipe.features}": recipe.features == "hog" or recipe.uses_encoder,
    }
    for key, needed in needs_images.items():
        if needed:
            raise UserError(f"{key} needs images, and {dataset.title} holds points. Remove it.")
