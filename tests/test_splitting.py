"""The holdout split, folds, subsamples and label noise."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitgap.config.params import SplitConfig
from fitgap.data import splitting
from fitgap.data.dataset import TEST
from fitgap.data.partition import Partition
from fitgap.errors import UserError
from support import fashion, generated

POINTS = generated("xor", 4000)


def assignments(dataset, config):
    """Return the set of (identity, split) pairs."""
    splits = splitting.holdout_split(dataset, config).by_name()
    return {(key, split) for split, rows in splits.items() for key in dataset.identities[rows]}


def test_shares_are_near_those_asked_for_and_follow_the_seed():
    splits = splitting.holdout_split(POINTS, SplitConfig(test=0.25, validation=0.4))
    shares = [len(rows) / len(POINTS) for rows in splits.by_name().values()]
    assert shares == pytest.approx([0.45, 0.3, 0.25], abs=0.02)
    assert assignments(POINTS, SplitConfig(seed=1)) != assignments(POINTS, SplitConfig(seed=0))


@given(st.lists(st.integers(0, 199), min_size=1), st.integers(0, 9))
def test_no_image_changes_split_when_others_are_added_copied_or_moved(rows, seed):
    whole = POINTS.take(np.arange(200))
    config = SplitConfig(seed=seed)
    assert assignments(whole.take(rows), config) <= assignments(whole, config)


def test_an_official_test_set_stays_the_test_set():
    dataset = fashion()
    splits = splitting.holdout_split(dataset, SplitConfig(test=0.5, seed=3))
    assert np.array_equal(splits.test, np.flatnonzero(dataset.source_splits == TEST))


def test_smaller_training_sets_lie_within_larger_ones():
    rows = np.arange(1000)
    small, large = (set(splitting.subsample(POINTS, rows, size, 0)) for size in (50, 300))
    assert (len(small), len(large), small < large) == (50, 300, True)


def test_label_noise_gives_its_share_a_wrong_class_by_identity():
    dataset = fashion(None, 5000, 1)
    rows = np.arange(5000)
    noisy = splitting.noisy_labels(dataset, rows, 0.2, 0)
    offsets = np.bincount((noisy - dataset.labels[rows]) % 10) / 5000
    assert offsets[0] == pytest.approx(0.8, abs=0.015)
    assert offsets[1:] == pytest.approx([0.2 / 9] * 9, abs=0.008)
    assert np.array_equal(splitting.noisy_labels(dataset, rows[::-3], 0.2, 0), noisy[::-3])


def test_folds_are_stratified_and_share_out_the_non_test_images():
    dataset = fashion()
    splits = splitting.holdout_split(dataset, SplitConfig())
    folds = splitting.folds(dataset, splits, 5, SplitConfig())
    validated = np.sort(np.concatenate([fold.validation for fold in folds]))
    assert np.array_equal(validated, splits.non_test)
    assert all(np.array_equal(fold.non_test, splits.non_test) for fold in folds)
    counts = np.array([np.bincount(dataset.labels[fold.validation]) for fold in folds])
    assert np.ptp(counts, axis=0).max() <= 1


@pytest.mark.parametrize("resample", [splitting.folds, splitting.random_splits])
@pytest.mark.parametrize("kind", ["groups", "copies"])
def test_resampling_parts_no_group_and_no_copies(resample, kind):
    rows = np.random.default_rng(0).integers(40, size=400)
    dataset = POINTS.take(rows)
    if kind == "groups":
        dataset = dataclasses.replace(POINTS.take(np.arange(400)), groups=dataset.identities)
    splits = resample(dataset, splitting.holdout_split(dataset, SplitConfig()), 3, SplitConfig())
    assert len({fold.validation.tobytes() for fold in splits}) == 3
    for fold in splits:
        assert sum(len(set(rows[indices])) for indices in fold.by_name().values()) == 40


def test_lacking_classes_are_named():
    dataset = fashion()
    is_shirt = dataset.labels == 2
    test_rows = np.r_[np.flatnonzero(dataset.labels == 0)[:2], dataset.labels.tolist().index(1)]
    untested = dataset.take(np.r_[0:400, test_rows])
    untested.source_splits[-3:] = TEST
    summary = splitting.summarise(untested, splitting.holdout_split(untested, SplitConfig()))
    (lacking,) = summary.warnings()
    assert "test set has no image of shirt" in lacking
    assert "folds" in lacking

    untrained = dataset.take(np.flatnonzero(~is_shirt | (dataset.source_splits == TEST)))
    with pytest.raises(UserError, match="No training image is left for shirt"):
        splitting.summarise(untrained, splitting.holdout_split(untrained, SplitConfig()))


@pytest.mark.parametrize("seed", range(3))
def test_every_one_of_many_small_classes_is_trained_on(seed):
    labels, config = np.arange(5000) // 5, SplitConfig(seed=seed)
    whole = fashion(None, 5000, 0)
    small = dataclasses.replace(whole, labels=labels, classes=list(map(str, range(1000))))
    assert len(set(labels[splitting.holdout_split(small, config).train])) == 1000
    # Only a class that chance left without training images is touched, and only by one image.
    train_rows = splitting.holdout_split(whole, config).train
    assert (
        len(assignments(small, config) - assignments(whole, config))
        == 1000 - len(set(labels[train_rows]))
        > 0
    )


def test_images_that_are_all_identical_are_called_so():
    same = dataclasses.replace(fashion(test=0), identities=np.zeros(400, np.uint64))
    with pytest.raises(UserError, match="All 400 images are identical"):
        splitting.summarise(same, splitting.holdout_split(same, SplitConfig()))


def users_images(class_counts, groups=None):
    """Return a data set that counts as a user's, with these many images of each class."""
    labels = np.repeat(range(len(class_counts)), class_counts)
    return dataclasses.replace(
        fashion(None, len(labels), 0),
        labels=labels,
        classes=list(map(str, range(len(class_counts)))),
        file_info=np.ones((len(labels), 4), int),
        groups=groups,
    )


def class_counts(dataset, splits):
    return splitting.summarise(dataset, splits).counts


@pytest.mark.parametrize("seed", range(5))
def test_a_users_splits_are_stratified(seed):
    dataset, config = users_images([200, 50, 10, 5]), SplitConfig(seed=seed)
    splits = splitting.holdout_split(dataset, config)
    counts = class_counts(dataset, splits)
    assert (counts["test"], counts["validation"]) == ([40, 10, 2, 1], [32, 8, 2, 1])
    for fold in splitting.random_splits(dataset, splits, 2, config):
        assert class_counts(dataset, fold)["validation"] == [32, 8, 2, 1]


@pytest.mark.parametrize("seed", range(5))
def test_the_few_groups_of_a_rare_class_reach_every_split(seed):
    dataset = users_images([450, 50], groups=np.arange(500, dtype=np.uint64) // 10)
    counts = class_counts(dataset, splitting.holdout_split(dataset, SplitConfig(seed=seed)))
    assert counts == {"train": [290, 30], "validation": [70, 10], "test": [90, 10]}


def test_classes_of_two_images_still_give_a_test_set():
    dataset = users_images([2] * 300)
    splits = splitting.holdout_split(dataset, SplitConfig())
    assert len(splits.test) == pytest.approx(120, abs=25)
    assert len(set(dataset.labels[splits.train])) == 300


def test_added_images_fill_the_shares_and_move_no_earlier_one():
    dataset = users_images([200, 50])
    first = Partition.build(dataset.take(np.arange(0, 250, 2)), SplitConfig(by="random"))
    second = Partition.build(dataset, SplitConfig(by="random"), first.record)
    assert first.record.items() <= second.record.items()
    assert class_counts(dataset, second.splits)["test"] == [40, 10]
