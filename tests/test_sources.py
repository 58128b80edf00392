"""Named sources, plain folders, and saving a data set."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fitgap.config.params import DataConfig, SplitConfig
from fitgap.data import sources, splitting
from fitgap.data.dataset import TEST, Dataset
from fitgap.errors import UserError
from support import fashion, generated, named_labels, read, write_folder


@pytest.fixture
def folder():
    return write_folder(fashion(train=30, test=12, size=28), Path("photos"))


def test_the_sample_is_the_start_of_fashion_mnist():
    dataset = read("fashion-mnist-sample")
    assert dataset.inputs.shape == (10_000, 28, 28, 1)
    assert (dataset.source_splits == TEST).sum() == 5000
    assert dataset.labels[:5].tolist() == [9, 0, 0, 3, 0]
    assert dataset.labels[5000:5005].tolist() == [9, 2, 1, 1, 6]


def test_classes_are_kept_in_the_order_asked_for_and_resizing_keeps_identity():
    whole = read("fashion-mnist-sample")
    two = read("fashion-mnist-sample", classes=["shirt", "coat"], image_size=7)
    assert (two.classes, two.inputs.shape[1:]) == (["shirt", "coat"], (7, 7, 1))
    assert named_labels(two) == [row for row in named_labels(whole) if row[1] in two.classes]
    with pytest.raises(UserError, match=r"no class shirts\. Did you mean shirt"):
        read("fashion-mnist-sample", classes=["shirts", "coat"])


def test_a_folder_gives_the_images_that_were_written_to_it(folder):
    (folder / "train/shirt/.DS_Store").write_text("")
    (folder / "train/shirt/._0001.png").write_text("")
    (folder / "train/notes.txt").write_text("")
    assert named_labels(read(folder)) == named_labels(fashion(train=30, test=12, size=28))


def test_a_class_missing_from_the_test_folder_shifts_no_label(folder):
    before = named_labels(read(folder))
    shutil.rmtree(folder / "test/pullover")
    assert named_labels(read(folder)) == [row for row in before if row[1:] != ("pullover", TEST)]


def test_class_folders_alone_are_a_source_even_if_one_is_called_train(folder):
    for old, new in (("shirt", "10"), ("pullover", "train"), ("t-shirt", "2")):
        (folder / "train" / old).rename(folder / "train" / new)
    dataset = read(folder / "train")
    assert (dataset.classes, TEST in dataset.source_splits) == (["2", "10", "train"], False)


def test_splits_under_other_names_never_become_the_classes(folder):
    before = named_labels(read(folder))
    (folder / "train").rename(folder / "Training")
    assert named_labels(read(folder)) == before
    (folder / "Training").rename(folder / "seg_train")
    assert named_labels(read(folder)) == before


def test_the_fingerprint_follows_content_not_times(folder):
    data, image = DataConfig(source=str(folder)), next(folder.glob("train/*/*.png"))
    before = sources.fingerprint(data)
    os.utime(image, (0, 0))
    assert sources.fingerprint(data) == before
    Image.new("L", (28, 28)).save(image)
    assert sources.fingerprint(data) != before


def test_mixed_images_become_one_size_in_colour(folder):
    Image.new("RGB", (200, 90), "red").save(folder / "train/shirt/red.PNG")
    dataset = read(folder)
    assert dataset.inputs.shape == (43, 64, 64, 3)
    assert (dataset.inputs[dataset.names.index("train/shirt/red.PNG")] == [255, 0, 0]).all()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("photos/train/shirt", "two classes or more"),
        ("photos", "no images of hats"),
        ("models", "DVC empties"),
    ],
)
def test_a_folder_that_cannot_work_is_refused(folder, source, message):
    (folder / "train/hats").mkdir()
    Path("models").mkdir()
    with pytest.raises(UserError, match=message):
        read(source)


def test_a_data_set_reads_back_whole():
    written = generated("gaussians", 50)
    written.save(Path("decoded"))
    loaded = Dataset.load(Path("decoded"))
    assert (loaded.names, loaded.bayes_errors) == (written.names, written.bayes_errors)
    for name, array in written.arrays().items():
        assert np.array_equal(array, loaded.arrays()[name])


def test_stored_names_differ_from_field_names_and_the_digest_survives(folder):
    written = read(folder)
    written.save(Path("decoded"))
    assert {"given.npy", "originals.npy"} <= {path.name for path in Path("decoded").iterdir()}
    assert {"decided", "preparation"} <= json.loads(Path("decoded/dataset.json").read_text()).keys()
    assert Dataset.load(Path("decoded")).digest == written.digest


@pytest.mark.parametrize("dimensions", [1, 4, 256])
def test_the_bayes_error_of_gaussians_is_what_the_best_rule_scores(dimensions):
    dataset = generated("gaussians", 20_000)
    best = dataset.inputs[:, : min(dimensions, 4)].sum(1) > 0
    assert (best != dataset.labels).mean() == pytest.approx(
        dataset.bayes_error(dimensions), abs=0.007
    )


def test_the_bayes_error_of_one_coordinate_of_the_circle():
    dataset = generated("circle", 40_000)
    bins = ((dataset.inputs[:, 0] + 1) * 25).astype(int)
    inside = np.bincount(bins, dataset.labels)
    least = np.minimum(inside, np.bincount(bins) - inside).sum() / len(dataset)
    assert least == pytest.approx(dataset.bayes_error(1), abs=0.007)


def test_an_image_and_its_denoised_copy_share_a_split(folder):
    dataset = read(folder / "train", task="denoised")
    real, copies = np.split(dataset.inputs.astype(float), 2)
    assert 0 < abs(real - copies).mean() < 20
    for rows in splitting.holdout_split(dataset, SplitConfig()).by_name().values():
        assert len(rows)
        assert set(rows[rows < 30]) == set(rows[rows >= 30] - 30)
