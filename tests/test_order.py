"""Finding an order among the files, and keeping runs of neighbours together."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fitgap
from fitgap.commands import fit, planner, survey
from fitgap.config.params import SplitConfig
from fitgap.config.parsing import load_params
from fitgap.data import order
from fitgap.data.identity import identities
from fitgap.data.partition import Partition
from fitgap.stages import download, split
from support import fashion, save

SITTING = 20


def sittings(count=20, seed=0):
    """Return images, labels that follow their sitting alone, and each image's sitting.

    A sitting has its own light, so a model can learn the labels of the sittings that it has seen.
    """
    random = np.random.default_rng(seed)
    sitting = np.arange(count * SITTING) // SITTING
    images = random.normal(128, 12, (count, 8, 8))[sitting] + random.normal(
        0, 20, (len(sitting), 8, 8)
    )
    labels = random.permutation(count)[sitting] % 2
    return images.clip(0, 255).astype(np.uint8), labels, sitting


def as_files(images, labels, names=None, **fields):
    return dataclasses.replace(
        fashion(None, len(images), 0),
        classes=list(map(str, range(labels.max() + 1))),
        inputs=images.reshape(len(images), 8, 8, 1),
        labels=labels,
        identities=identities(images),
        names=names or [f"{label}/img{row}.png" for row, label in enumerate(labels)],
        file_info=np.full((len(images), 4), 8),
        **fields,
    )


def has_order(dataset):
    items = order.Items.in_order(dataset, np.arange(len(dataset)), dataset.labels)
    return order.neighbours_are_alike(items)


def count_parted(partition, together):
    """Count the values of `together` that occur in more than one split."""
    by_split = [set(together[rows]) for rows in partition.splits.by_name().values()]
    return sum(map(len, by_split)) - len(set(together))


def stray_share(partition, sitting):
    """Return the share of images that are in another split than most of their sitting."""
    counts = [
        np.bincount(sitting[rows], minlength=99) for rows in partition.splits.by_name().values()
    ]
    return 1 - np.max(counts, 0).sum() / len(sitting)


def test_a_shuffled_split_flatters_and_the_default_does_not():
    images, labels, _ = sittings(40)
    keys = {"weight_decay": 0.1, "model": "linear", "folds": 5}
    found = fitgap.study(images, labels, split={"test": 0}, **keys)
    shuffled = fitgap.study(images, labels, split={"test": 0, "by": "random"}, **keys)
    assert found.claim.error.low < 0.5 < found.claim.error.high
    assert shuffled.claim.error.high < 0.35
    doubts = [pd.read_csv(result.report.with_name("labels.csv")) for result in (found, shuffled)]
    assert doubts[0].equals(doubts[1].assign(side=doubts[0].side))
    assert "800 images were cut into 20 groups" in found.report.read_text()


def test_runs_are_cut_where_the_sittings_change():
    images, labels, sitting = sittings(21)
    # The first sitting is short, so that even cuts would fall inside the others.
    dataset = as_files(images[5:-15], labels[5:-15])
    assert stray_share(Partition.build(dataset, SplitConfig()), sitting[5:-15]) < 0.03
    assert stray_share(Partition.build(dataset, SplitConfig(by="random")), sitting[5:-15]) > 0.3


def test_shuffled_names_and_files_sorted_by_class_have_no_order():
    dataset = fashion(None, 300, 0)
    random = np.random.default_rng(0)
    found = 0
    for _ in range(100):
        numbers = random.permutation(300) + 1000 * dataset.labels
        names = [
            f"{label}/{number}.png" for label, number in zip(dataset.labels, numbers, strict=True)
        ]
        found += has_order(as_files(dataset.inputs, dataset.labels, names))
    assert found <= 3


@pytest.mark.parametrize(
    "pattern",
    ["{label}/DSC{row}.jpg", "class {label}/raw/{row:05}.png", "{label}/day{sitting}/{frame}.png"],
)
def test_one_order_is_followed_through_the_class_folders(pattern):
    images, _, sitting = sittings()
    labels = np.random.default_rng(1).integers(3, size=len(images))
    names = [
        pattern.format(label=label, row=row, sitting=sitting[row], frame=row % SITTING)
        for row, label in enumerate(labels)
    ]
    assert (
        stray_share(Partition.build(as_files(images, labels, names), SplitConfig()), sitting) < 0.03
    )


def test_classes_that_were_photographed_one_after_another_all_reach_every_split():
    images, _, sitting = sittings()
    partition = Partition.build(as_files(images, sitting // 2), SplitConfig())
    assert partition.dataset.without_runs
    for rows in partition.splits.by_name().values():
        assert len(set(partition.dataset.labels[rows])) == 10


def test_copies_beside_each_other_are_no_order():
    dataset = fashion(None, 150, 0)
    assert not has_order(as_files(dataset.inputs.repeat(3, 0), dataset.labels.repeat(3)))


@pytest.mark.parametrize("day_count", [6, 50])
def test_times_decide_the_order_and_equal_ones_stay_together(day_count):
    dataset = fashion(train=400, test=0)
    days = np.random.default_rng(0).integers(day_count, size=400)
    timed = as_files(dataset.inputs, dataset.labels, times=days.astype(float))
    partition = Partition.build(timed, SplitConfig())
    assert not count_parted(partition, days)
    assert all(map(len, partition.splits.by_name().values()))
    runs_by_day = partition.dataset.groups[np.argsort(days)]
    assert np.count_nonzero(np.diff(runs_by_day)) + 1 == min(day_count, 20)
    assert count_parted(Partition.build(timed, SplitConfig(by="random")), days)


def test_order_can_be_asked_for_and_leaves_given_and_built_in_splits_alone():
    config, built_in = SplitConfig(by="order"), fashion(train=200, test=100)
    assert Partition.build(built_in, config).dataset.groups is None
    given = as_files(built_in.inputs, built_in.labels, source_splits=built_in.source_splits)
    partition = Partition.build(given, config)
    assert partition.splits.test.tolist() == list(range(200, 300))
    assert len(set(partition.dataset.groups[:200])) == 20
    assert len(set(partition.dataset.groups[200:])) == 100


def test_a_new_batch_makes_new_runs_and_moves_no_image():
    images, labels, _ = sittings(30)
    first = Partition.build(as_files(images[:400], labels[:400]), SplitConfig())
    second = Partition.build(as_files(images, labels), SplitConfig(), first.record)
    assert first.record.items() <= second.record.items()
    assert not count_parted(second, second.dataset.groups)
    assert len(set(second.dataset.groups[400:]) - set(second.dataset.groups[:400])) >= 5
    assert (
        Partition.build(as_files(images, labels), SplitConfig(), second.record).record
        == second.record
    )


def test_images_that_were_shuffled_keep_their_splits_unless_they_have_an_order_themselves():
    images, labels, sitting = sittings()
    dataset = as_files(images, labels)
    shuffled = Partition.build(dataset, SplitConfig(by="random"))
    assert stray_share(Partition.build(dataset, SplitConfig(), shuffled.record), sitting) < 0.03

    images[:100] = fashion(train=100, test=0).inputs[..., 0]
    first = Partition.build(as_files(images[:100], labels[:100]), SplitConfig())
    second = Partition.build(as_files(images, labels), SplitConfig(), first.record)
    assert (first.dataset.groups, bool(second.dataset.without_runs)) == (None, True)
    assert first.record.items() <= second.record.items()


def test_fit_cross_validates_many_images_that_are_few_runs(monkeypatch):
    def run_split_stage(folder, *stages):
        if stages:
            with monkeypatch.context() as patch:
                patch.chdir(folder)
                download.run(load_params())
                split.run(load_params())

    monkeypatch.setattr(survey, "measure_machine", lambda folder: survey.Machine())
    monkeypatch.setattr(planner, "MIN_HOLDOUT_IMAGES", 100)
    monkeypatch.setattr(fit, "_run_pipeline", run_split_stage)
    images, labels, _ = sittings()
    for source, numbers in (
        ("ordered", range(400)),
        ("shuffled", np.random.default_rng(0).permutation(400)),
    ):
        for image, label, number in zip(images, labels, numbers, strict=True):
            save(image, f"{source}/{label}/{number}.png")
        params = load_params(fit.fit_project(source) / Path("params.yaml"))
        assert (params.split.test == 0) == (source == "ordered")


def test_classes_that_were_photographed_one_after_another_keep_their_sittings_together():
    images, _, sitting = sittings(50)
    partition = Partition.build(as_files(images, sitting // 5), SplitConfig())
    assert stray_share(partition, sitting) < 0.03


def grow(dataset, sizes):
    """Split the first images, then more and more, and check that none moves once it has a run."""
    record = {}
    for size in sizes:
        partition = Partition.build(dataset.take(np.arange(size)), SplitConfig(), record)
        in_runs = {key: place for key, place in record.items() if place.run}
        assert in_runs.items() <= partition.record.items()
        record = partition.record
    return partition


def test_a_few_images_a_day_make_new_runs_in_every_split():
    dataset = fashion(train=600, test=0)
    timed = as_files(dataset.inputs, dataset.labels, times=np.arange(600) // 8 * 1.0)
    partition = grow(timed, range(304, 601, 8))
    assert np.unique(partition.dataset.groups, return_counts=True)[1].max() <= 40
    assert 30 <= (partition.splits.test >= 304).sum() <= 100


def test_sittings_that_arrive_one_at_a_time_stay_together():
    images, labels, sitting = sittings()
    partition = grow(as_files(images, labels), range(SITTING, 401, SITTING))
    # The first few were shuffled, since they could not show an order yet.
    assert all(len(set(partition.dataset.groups[sitting == later])) == 1 for later in range(5, 20))


def test_a_second_date_moves_no_image_of_the_first():
    dataset = fashion(train=400, test=0)
    timed = as_files(dataset.inputs, dataset.labels, times=np.arange(400) // 200 * 1.0)
    first = Partition.build(timed.take(np.arange(200)), SplitConfig())
    assert (
        first.record.items() <= Partition.build(timed, SplitConfig(), first.record).record.items()
    )


@pytest.mark.parametrize(
    "times",
    [
        [1, 2, 3] + [np.nan] * 397,
        [0] * 392 + [1, 1, 2, 2, 3, 3, 4, 4],
        [0, 1] * 100 + [np.nan] * 200,
    ],
    ids=["few known", "one long day", "half known"],
)
def test_times_that_say_little_leave_the_order_to_the_files(times):
    images, labels, sitting = sittings()
    partition = Partition.build(
        as_files(images, labels, times=np.array(times, float)), SplitConfig()
    )
    assert stray_share(partition, sitting) < 0.05
    assert 50 <= len(partition.splits.test) <= 110


def test_many_rare_classes_do_not_keep_every_run_in_train():
    dataset = fashion(train=400, test=0)
    labels = np.where(np.arange(400) % 10, dataset.labels, 3 + np.arange(400) // 10)
    timed = as_files(dataset.inputs, labels, times=np.arange(400.0))
    splits = Partition.build(timed, SplitConfig()).splits
    assert min(len(splits.test), len(splits.validation)) >= 40


def test_with_no_test_set_the_sources_validation_images_get_runs_too():
    images, labels, _ = sittings()
    dataset = as_files(images, labels, source_splits=(np.arange(400) >= 300).astype(np.int8))
    assert len(set(Partition.build(dataset, SplitConfig(test=0)).dataset.groups)) == 20
