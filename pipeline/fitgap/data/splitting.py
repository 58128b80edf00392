"""Which images train, validate and test: the plain split, folds, and random splits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from fitgap.config.params import SplitConfig
from fitgap.data.dataset import SPLITS, TEST, TRAIN, VALIDATION, Dataset
from fitgap.data.identity import draws
from fitgap.errors import UserError, join_names
from fitgap.utils.files import load_arrays, save_arrays

NO_ROWS = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Splits:
    """Rows of the data set."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    def by_name(self) -> dict[str, np.ndarray]:
        return {side: getattr(self, side) for side in SPLITS}

    @property
    def non_test(self) -> np.ndarray:
        return np.union1d(self.train, self.validation)

    def save(self, folder: Path) -> None:
        save_arrays(folder, self.by_name())

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**{side: np.array(rows) for side, rows in load_arrays(folder).items()})


def holdout_split(
    dataset: Dataset, split: SplitConfig, drawn_by: np.ndarray | None = None
) -> Splits:
    """A side that the source names is kept as it is; the others are drawn from its train side."""
    splits, keys = np.array(dataset.given), dataset.split_keys if drawn_by is None else drawn_by
    shares = {TEST: split.test, VALIDATION: split.validation}
    chances = {at: draws(keys, SPLITS[at], split.seed) for at in shares if at not in dataset.given}
    for side, chance in chances.items():
        splits[(chance < shares[side]) & (splits == TRAIN)] = side
    # A generated source has two even classes, and more points for the asking.
    if dataset.is_images:
        _train_on_every_class(dataset, splits, split.seed)
    for side, chance in chances.items():
        if dataset.apart and shares[side] and side not in splits:
            _fill(dataset, splits, side, chance)
    return Splits(*(np.flatnonzero(splits == side) for side in (TRAIN, VALIDATION, TEST)))


def _fill(dataset: Dataset, splits: np.ndarray, side: int, chance: np.ndarray) -> None:
    """A few large sets can all miss a side. It then gets the nearest that training can spare."""
    keys, training = dataset.split_keys, splits == TRAIN
    for key in dict.fromkeys(keys[training][np.argsort(chance[training], kind="stable")]):
        moved = training & (keys == key)
        if np.isin(dataset.labels[moved], dataset.labels[training & ~moved]).all():
            splits[moved] = side
            return


def _train_on_every_class(dataset: Dataset, splits: np.ndarray, seed: int) -> None:
    """Chance can hold out a whole small class. One of its images or groups is then taken back."""
    keys, labels = dataset.split_keys, dataset.labels
    lacking = ~np.isin(labels, labels[splits == TRAIN])
    rows = np.flatnonzero(lacking & (dataset.given == TRAIN))
    # From validation rather than from test.
    rows = rows[np.lexsort((draws(keys[rows], "taken back", seed), splits[rows]))]
    taken = keys[rows[np.unique(labels[rows], return_index=True)[1]]]
    splits[np.isin(keys, taken) & (dataset.given == TRAIN)] = TRAIN


def random_splits(dataset: Dataset, outer: Splits, count: int, split: SplitConfig) -> list[Splits]:
    pool = outer.non_test
    held = (
        draws(dataset.split_keys[pool], "random split", split.seed, number) < split.validation
        for number in range(count)
    )
    return [Splits(pool[~out], pool[out], outer.test) for out in held]


def _inseparable(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """Split keys, with one key for all the groups that copies of an image tie together."""
    keys = np.array(dataset.split_keys[rows])
    # Sets are tied already, as far as their size allows.
    while dataset.groups is not None and dataset.apart is None:
        before = keys
        for ties in (dataset.identities[rows], dataset.groups[rows]):
            slots = np.unique(ties, return_inverse=True)[1]
            least = np.full(len(rows), np.iinfo(keys.dtype).max, keys.dtype)
            np.minimum.at(least, slots, keys)
            keys = least[slots]
        if np.array_equal(keys, before):
            break
    return keys


def folds(dataset: Dataset, outer: Splits, count: int, split: SplitConfig) -> list[Splits]:
    """Stratified folds of the non-test images that keep groups and copies whole."""
    pool = outer.non_test
    keys, group_of = np.unique(_inseparable(dataset, pool), return_inverse=True)
    if len(keys) < count:
        raise UserError(f"folds: {count} is more than the {len(keys)} images or groups to share.")
    members = np.zeros((len(keys), len(dataset.classes)))
    np.add.at(members, (group_of, dataset.labels[pool]), 1)
    shares = members / members.sum(0).clip(1)

    # Large groups first, each to the fold that has least of its classes, then least in all.
    filled, sizes = np.zeros((count, len(dataset.classes))), np.zeros(count)
    fold_of = np.empty(len(keys), int)
    for group in np.lexsort((draws(keys, "folds", split.seed), -members.sum(1))):
        fold = fold_of[group] = np.lexsort((sizes, filled @ shares[group]))[0]
        filled[fold] += members[group]
        sizes[fold] += members[group].sum()
    held = (fold_of[group_of] == fold for fold in range(count))
    return [Splits(pool[~out], pool[out], outer.test) for out in held]


def subsample(dataset: Dataset, rows: np.ndarray, count: int | None, seed: int) -> np.ndarray:
    """A random `count` of the rows; a smaller count's images lie within a larger one's."""
    order = np.argsort(draws(dataset.split_keys[rows], "train size", seed), kind="stable")
    return np.sort(rows[order[:count]])


def noisy_labels(dataset: Dataset, rows: np.ndarray, share: float, seed: int) -> np.ndarray:
    """The rows' labels, with about that share moved to another class, any of them alike."""
    keys, labels, classes = dataset.identities[rows], dataset.labels[rows], len(dataset.classes)
    offsets = 1 + (draws(keys, "wrong class", seed) * (classes - 1)).astype(np.int64)
    return np.where(draws(keys, "label noise", seed) < share, (labels + offsets) % classes, labels)


def summarise(dataset: Dataset, splits: Splits) -> dict[str, Any]:
    """Each side's count of each class, and the classes that it lacks."""
    if len(np.unique(dataset.identities)) == 1:
        raise UserError(
            f"All {len(dataset):,} images are identical, so there is nothing to learn. Check that "
            "they were exported whole."
        )
    counts = {
        side: np.bincount(dataset.labels[rows], minlength=len(dataset.classes))
        for side, rows in splits.by_name().items()
    }
    lacking = {
        side: [name for name, held in zip(dataset.classes, count, strict=True) if not held]
        for side, count in counts.items()
        if side == "train" or count.any()
    }
    if lacking["train"]:
        raise UserError(
            f"No training image is left for {join_names(lacking['train'])}. Add images to the "
            "source's training set, or leave the class out with data.classes."
        )
    return {
        "counts": {side: count.tolist() for side, count in counts.items()},
        "lacking": {side: names for side, names in lacking.items() if names},
    }


def warnings(summary: dict[str, Any], has_folds: bool = False) -> list[str]:
    return [
        f"The {side} set has no image of {join_names(names)}. Studies with folds: 5 "
        + ("and split.test: 0 test" if side == "test" else "validate")
        + " on every class."
        for side, names in summary["lacking"].items()
        if side == "test" or not has_folds
    ]
