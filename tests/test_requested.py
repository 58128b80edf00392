"""The images of a to-label.csv in data.source: trained on, never scored, and never a leak."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from PIL import ImageOps

from fitgap.commands.scoring import HeldOutScorer
from fitgap.config.params import DataConfig, SplitConfig
from fitgap.config.parsing import load_params, parse_study
from fitgap.data import sources, splitting
from fitgap.data.dataset import TEST
from fitgap.data.leaks import Copies
from fitgap.data.partition import Partition
from fitgap.data.siblings.sets import Links, build_sets
from fitgap.data.split_record import Place
from fitgap.errors import UserError
from fitgap.results import StudyResults
from fitgap.training.plan import Planner
from projects import run_stages
from support import save, scene

CLASSES = ["cat", "dog"]
BOTH = ["old", "to-label.csv"]
SPLIT = SplitConfig(by="random")


@pytest.fixture(autouse=True)
def old_images():
    for seed in range(40):
        save(scene(seed), f"old/{CLASSES[seed % 2]}/{seed}.png")


def request(**images):
    """Write a filled-in sheet of ten new images, and of these."""
    images |= {f"hard{seed}": scene(seed) for seed in range(100, 110)}
    lines = ["path,label,suggested,stratum,stratum_size"]
    for index, (name, image) in enumerate(images.items()):
        save(image, f"new/{name}.png")
        lines.append(f"new/{name}.png,{CLASSES[index % 2]},cat,1,500")
    Path("to-label.csv").write_text("\n".join(lines))


def read(source, **keys):
    return sources.read(DataConfig(source=source, **keys))


def names(partition, rows):
    return {Path(partition.dataset.names[row]).stem for row in rows}


def planner_of(partition, **keys):
    study = parse_study("a", keys)
    return Planner(study, partition.dataset, partition.splits, SPLIT, copies=partition.copies)


def test_they_join_every_training_set_and_move_no_other_image():
    request()
    before, after = (Partition.build(read(source), SPLIT) for source in ("old", BOTH))
    assert (before.dataset.requested, before.notes) == (None, ())
    assert after.record == before.record
    assert "never scored: 10." in after.notes[0]
    hard = names(after, np.flatnonzero(after.dataset.requested))
    for keys in ({"folds": 3}, {"random_splits": 2}):
        old, new = (planner_of(partition, **keys) for partition in (before, after))
        pairs = zip(old.folds(old.splits), new.folds(new.splits), strict=True)
        for old_splits, new_splits in [(old.splits, new.splits), *pairs]:
            assert names(after, new_splits.train) == names(before, old_splits.train) | hard
            assert names(after, new_splits.validation) == names(before, old_splits.validation)
            assert names(after, new_splits.test) == names(before, old_splits.test)


def test_one_that_repeats_a_held_out_image_gives_way_to_it():
    before = Partition.build(read("old"), SPLIT)
    train, validation, test = (
        int(min(names(before, rows))) for rows in before.splits.by_name().values()
    )
    request(
        copy=scene(test),
        of_test=ImageOps.mirror(scene(test)),
        of_validation=ImageOps.mirror(scene(validation)),
        of_train=ImageOps.mirror(scene(train)),
    )
    Partition.build(read(BOTH), SPLIT, before.record).save()
    read(BOTH).save(Path("data/decoded"))
    after = Partition.load()
    assert after.notes[0].endswith("share its group: 2.")
    assert set(after.copies.by_kind(after.splits)) <= {("conflict", "")}
    planner = planner_of(after, folds=3)
    for split in ("validation", "test"):
        rows = getattr(planner.splits, split)
        assert names(after, rows) == names(before, getattr(before.splits, split))
    repeats = {"copy", "of_test", "of_validation", "of_train"}
    assert names(after, planner.splits.train) & repeats == {"of_train"}
    # A refit can use what only the validation set ruled out.
    assert names(after, planner.splits.non_test) & repeats == {"of_train", "of_validation"}
    for fold in planner.folds(planner.splits):
        trained = names(after, fold.train)
        assert ("of_train" in trained) == (str(train) in trained)
        assert ("of_validation" in trained) == (str(validation) in trained)


def test_a_group_mate_and_the_end_of_a_chain_of_siblings_are_not_trained_on():
    request()
    dataset = read(BOTH)
    mate, sibling, its_sibling, *others = np.flatnonzero(dataset.requested)
    test = np.flatnonzero(~dataset.requested)[:1]
    groups = np.array(dataset.identities)
    groups[mate] = groups[test[0]]
    near = dataset.identities[np.array([[test[0], sibling], [sibling, its_sibling]])]
    copies = Copies(dataclasses.replace(dataset, groups=groups), near)
    splits = splitting.Splits(np.flatnonzero(dataset.requested), splitting.NO_ROWS, test)
    cleaned = copies.without_leaks(splits)
    assert (cleaned.non_test.tolist(), cleaned.test.tolist()) == (others, test.tolist())


def test_a_sibling_of_two_images_does_not_join_their_sets():
    request()
    dataset = read(BOTH)
    bridge, others = np.flatnonzero(dataset.requested)[0], np.flatnonzero(~dataset.requested)[:2]
    pairs = np.array([[bridge, other] for other in others])
    sets = build_sets(dataset, Links(pairs, np.ones(2), np.ones(2, bool)))
    assert (len(set(sets.keys)), len(sets.links.pairs)) == (50, 2)


def test_one_that_the_record_holds_out_is_neither_trained_on_nor_scored():
    request()
    dataset = read(BOTH)
    row = np.flatnonzero(dataset.requested)[0]
    splits = Partition.build(dataset, SPLIT, {int(dataset.identities[row]): Place(TEST)}).splits
    assert np.setdiff1d(range(50), np.union1d(splits.non_test, splits.test)).tolist() == [row]


def test_nested_folds_the_claim_and_the_gate_score_only_the_other_images():
    request(mirrored=ImageOps.mirror(scene(0)))
    project = run_stages(
        tracked=False,
        data={"source": BOTH, "image_size": 16},
        split={"test": 0, "by": "random"},
        studies={"a": {"folds": 2, "weight_decay": 1, "optimizer": "exact"}},
    )
    partition, stored = Partition.load(), StudyResults.load(Path("models/a"))
    old = {str(seed) for seed in range(40)}
    assert {"fold", "inner", "outer", "refit"} <= {result.trial.role for result in stored.results}
    for result in stored.results:
        trained, validated, tested = (
            names(partition, result.predictions(split).get("row", ()))
            for split in ("train", "validation", "test")
        )
        assert validated | tested <= old
        assert "hard100" in trained
        assert ("mirrored" in trained) == ("0" in trained)
    assert "leaked_test_images" not in project.metrics()["a"]
    scorer = HeldOutScorer(load_params().data, stored, None)
    assert (names(partition, scorer.deciding_rows), scorer.num_left_out) == (old, 0)


def test_a_sheet_is_no_source_alone_and_adds_nothing_to_its_labelled_batch():
    request()
    with pytest.raises(UserError, match="every training image is from a to-label"):
        read("to-label.csv")
    rows = [line.split(",")[:2] for line in Path("to-label.csv").read_text().splitlines()]
    Path("all.csv").write_text("\n".join(map(",".join, rows)))
    dataset = read([*BOTH, "all.csv"])
    assert (len(dataset), dataset.requested) == (50, None)
