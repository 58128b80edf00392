"""Groups, copies and near-copies."""

import csv
import dataclasses
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fitgap.config.params import SplitConfig
from fitgap.data import splitting
from fitgap.data.dataset import SPLITS, Dataset
from fitgap.data.leaks import Copies
from fitgap.data.partition import Partition
from fitgap.errors import UserError
from fitgap.results import StudyResults
from projects import run_stages
from support import fashion, read, save, scene, write_folder


@pytest.fixture
def patients():
    """900 images of 30 patients, with one rare class."""
    whole = fashion(("trouser", "pullover", "coat"), train=1500, test=0, size=12)
    common, rare = np.flatnonzero(whole.labels < 2), np.flatnonzero(whole.labels == 2)
    dataset = whole.take(np.r_[common[:870], rare[:30]])
    for row, pixels in enumerate(dataset.inputs):
        patient = row % 30 if row < 870 else row % 10
        path = Path("scans", dataset.classes[dataset.labels[row]], f"p{patient}_{row}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[..., 0]).save(path)
    return {"source": "scans", "group": r"/(p\d+)_"}


def test_a_small_uneven_grouped_set_never_parts_a_group(patients):
    study = {
        "folds": 3,
        "metric": "balanced_error",
        "class_weight": "balanced",
        "weight_decay": 0.1,
    }
    project = run_stages(tracked=False, data=patients, split={"test": 0}, studies={"a": study})
    names = Dataset.load(Path("data/decoded")).names
    patient = np.array([name.split("/")[1].split("_")[0] for name in names])
    results = StudyResults.load(Path("models/a")).results
    roles = {result.trial.role for result in results}
    assert roles == {"holdout", "fold", "refit", "inner", "outer"}
    for result in results:
        by_split = (result.predictions(split) for split in SPLITS)
        seen = [set(patient[predictions["row"]]) for predictions in by_split if predictions]
        assert sum(map(len, seen)) == len(set().union(*seen))
    assert project.metrics()["a"]["test_balanced_error_high"] < 2 / 3
    scored = 900 - project.metrics()["a"].get("leaked_test_images", 0)
    assert f"{scored} tested images come in 30 groups" in Path("reports/README.md").read_text()


def test_a_pattern_that_misses_a_file_names_it(patients):
    shutil.copy(next(Path("scans/coat").iterdir()), "scans/coat/unknown.png")
    with pytest.raises(UserError, match=r"finds no group in coat/unknown\.png"):
        read(**patients)


def test_groups_tied_by_a_copy_share_a_fold(patients):
    shutil.copy("scans/coat/p0_870.png", "scans/coat/p29_copy.png")
    dataset = read(**patients)
    for seed in range(5):
        config = SplitConfig(seed=seed, test=0)
        for fold in splitting.folds(dataset, splitting.holdout_split(dataset, config), 5, config):
            assert set(dataset.identities[fold.train]).isdisjoint(
                dataset.identities[fold.validation]
            )


@pytest.mark.parametrize(("share", "pair_count"), [(0.09, 1), (0.11, 0)])
@pytest.mark.parametrize("change", [np.ones((16, 16)), np.indices((16, 16)).sum(0) % 2 * 2 - 1])
def test_a_near_copy_differs_by_at_most_a_tenth_of_the_contrast(change, share, pair_count):
    noise = np.random.default_rng(0).normal(size=(16, 16))
    picture = 128 + 100 * np.sign(noise)
    inputs = np.stack([picture, picture + 100 * share * change]).round().astype(np.uint8)
    two = dataclasses.replace(fashion(train=2, test=0), inputs=inputs[..., None])
    assert len(Copies.find(two).near) == pair_count


def test_ignored_siblings_leak_only_as_near_copies():
    for seed in range(20):
        save(scene(seed), f"photos/train/{seed % 2}/{seed}.png")
    save(scene(0), "photos/test/0/recompressed.jpg", quality=75)
    save(scene(1).transpose(Image.Transpose.FLIP_LEFT_RIGHT), "photos/test/1/mirrored.png")
    save(scene(20), "photos/test/0/new.png")
    dataset = read("photos")

    def leaked_names(siblings):
        partition = Partition.build(dataset, SplitConfig(siblings=siblings))
        pairs = partition.copies.by_kind(partition.splits)["near-copy", "test"]
        return {Path(dataset.names[row]).stem for row in pairs[:, 0]}

    assert leaked_names("ignore") == {"recompressed"}
    assert leaked_names("together") == {"recompressed", "mirrored"}


def test_exact_copies_are_found_among_tiny_images():
    write_folder(fashion(train=30, test=12, size=8), Path("photos"))
    shutil.copy(next(Path("photos/train/shirt").iterdir()), "photos/test/shirt/copy.png")
    partition = Partition.build(read("photos"), SplitConfig())
    leaks = partition.copies.by_kind(partition.splits)
    assert {kind: len(pairs) for kind, pairs in leaks.items()} == {("copy", "test"): 1}


def test_a_near_copy_is_found_among_tiny_images():
    write_folder(fashion(train=30, test=12, size=12), Path("photos"))
    original = Image.open(min(Path("photos/train/shirt").iterdir()))
    original.save("photos/test/shirt/again.jpg", quality=98)
    partition = Partition.build(read("photos"), SplitConfig())
    (pair,) = partition.copies.by_kind(partition.splits)["near-copy", "test"]
    assert partition.dataset.names[pair[0]] == "test/shirt/again.jpg"


def test_a_users_claim_leaves_out_even_one_leak_when_siblings_are_ignored():
    write_folder(fashion(train=60, test=150, size=28), Path("photos"))
    sections = {"data": {"source": "photos"}, "split": {"siblings": "ignore"}, "studies": {"a": {}}}
    honest = run_stages(tracked=False, **sections).metrics()["a"]
    shutil.copy(min(Path("photos/train/shirt").iterdir()), "photos/test/shirt/copy.png")
    leaky = run_stages(tracked=False, **sections).metrics()["a"]
    assert leaky["leaked_test_images"] == 1
    assert leaky["claimed_error"] == honest["test_error"] == leaky["test_error"]


def test_leaks_are_listed_and_left_out_of_every_figure():
    write_folder(fashion(train=150, test=60, size=28), Path("photos"))
    sections = {"data": {"source": "photos", "image_size": 28}, "studies": {"a": {}}}
    project = run_stages(tracked=False, **sections)
    honest = project.metrics()["a"]
    assert "leaked_test_images" not in honest

    shirts, test = sorted(Path("photos/train/shirt").iterdir()), Path("photos/test/shirt")
    for number in range(10):
        shutil.copy(shirts[number], test / f"=copy{number}.png")
    shutil.copy(shirts[10], "photos/test/pullover/relabelled.png")
    Image.open(shirts[11]).resize((56, 56), Image.Resampling.BICUBIC).save(test / "larger.png")
    Image.open(shirts[12]).save(test / "recompressed.jpg", quality=75)
    leaky = run_stages(tracked=False, **sections).metrics()["a"]

    assert leaky["leaked_test_images"] == 13
    assert leaky["test_error_without_leaks"] == honest["test_error"]
    assert honest.items() <= leaky.items()
    listed = list(csv.DictReader(io.StringIO(Path("reports/leaks.csv").read_text())))
    kinds = [row["kind"] for row in listed]
    assert [kinds.count(kind) for kind in ("copy", "near-copy", "conflict")] == [11, 2, 1]
    assert listed[-2]["other_image"] in {f"train/shirt/{path.name}" for path in shirts[11:13]}
    top = Path("reports/README.md").read_text().partition("\n## Does it overfit")[0]
    assert (
        "13 of 73 test images repeat one that the model learns from (11 exactly, 2 nearly)" in top
    )
    assert "recompressed.jpg" in Path("reports/report.html").read_text()


def move_to_validation(paths):
    for path in paths:
        folder = Path("photos/val", path.parent.name)
        folder.mkdir(parents=True, exist_ok=True)
        path.rename(folder / path.name)


def test_validation_images_with_copies_in_train_choose_nothing():
    write_folder(fashion(("pullover", "shirt"), train=200, test=60, size=28), Path("photos"))
    move_to_validation(sorted(Path("photos/train").glob("*/*"))[::4])
    study = {"calibrate": True, "sweep": {"weight_decay": [1e-5, 0.1, 1]}}
    sections = {"data": {"source": "photos", "image_size": 14}, "studies": {"a": study}}
    honest = run_stages(tracked=False, **sections).metrics()["a"]
    for path in Path("photos/train").glob("*/*"):
        Image.open(path).save(Path("photos/val", path.parent.name, f"{path.stem}.jpg"), quality=95)
    assert run_stages(tracked=False, **sections).metrics()["a"] == honest


def test_no_fold_is_scored_on_a_near_copy_of_its_training_images():
    for seed in range(30):
        save(scene(seed), f"photos/{seed % 2}/{seed}.png")
    for seed in range(10):
        save(scene(seed), f"photos/{seed % 2}/{seed}.jpg", quality=90)
    split = {"siblings": "ignore", "test": 0, "by": "random"}
    data = {"source": "photos", "image_size": 16}
    run_stages(tracked=False, data=data, split=split, studies={"a": {"folds": 2}})
    scenes = np.array([Path(name).stem for name in Dataset.load(Path("data/decoded")).names])
    study = StudyResults.load(Path("models/a"))
    for result in study.results:
        train, *held_out = (result.predictions(split).get("row", []) for split in SPLITS)
        assert not set(scenes[train]) & {scenes[row] for rows in held_out for row in rows}
    assert len(study.delivered.predictions("train")["row"]) == 40


def test_with_only_train_and_val_the_users_val_is_the_test_set():
    write_folder(fashion(train=120, test=0, size=12), Path("photos"))
    move_to_validation(sorted(Path("photos/train").glob("*/*"))[::4])
    partition = Partition.build(read("photos"), SplitConfig())
    names = np.array(partition.dataset.names)
    assert sorted(names[partition.splits.test]) == sorted(n for n in names if n.startswith("val/"))
    assert (len(partition.splits.train), len(partition.splits.validation)) == (72, 18)
    assert "30 validation images are the test set" in partition.notes[0]
    assert not len(Partition.build(read("photos"), SplitConfig(test=0)).splits.test)


@pytest.mark.parametrize("copied", ["val", "test"])
def test_a_given_split_that_only_repeats_train_is_drawn_anew(copied):
    write_folder(fashion(train=90, test=0, size=12), Path("photos"))
    shutil.copytree("photos/train", f"photos/{copied}")
    partition = Partition.build(read("photos"), SplitConfig())
    assert all(len(rows) > 20 for rows in partition.splits.by_name().values())
    assert not partition.copies.by_kind(partition.splits)


@pytest.mark.parametrize(
    ("name", "columns", "group_count"),
    [
        ("groups", {}, 10),
        ("train_patient_ids", {}, 10),
        ("groups", {"group": "none"}, 60),
        ("patient_age", {}, 60),
    ],
)
def test_an_npz_files_groups_are_kept_together(name, columns, group_count):
    dataset = fashion(train=60, test=0)
    np.savez("scans.npz", x=dataset.inputs, y=dataset.labels, **{name: np.arange(60) % 10})
    assert len(set(read("scans.npz", columns=columns).split_keys)) == group_count
