"""Labels and groups are cleaned alike, whichever way they come."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fitgap.api import inputs
from fitgap.config.params import DataConfig
from fitgap.errors import UserError
from support import read

ROADS = ["folders", "manifest", "parquet", "npz", "python"]


def pixels(count):
    """Return images whose brightness is their row."""
    return np.arange(count, dtype=np.uint8)[:, None, None] + np.eye(4, dtype=np.uint8)


def read_by(road, labels, groups=None, **keys):
    images = pixels(len(labels))
    if road == "python":
        collection = inputs.collect(images, labels, None, groups)
        return inputs.read_dataset(collection, DataConfig(source="python", **keys))
    if road == "npz":
        np.savez("in.npz", x_train=images, y_train=labels)
        return read("in.npz", **keys)
    table = pd.DataFrame({"label": labels} | ({"group": groups} if groups else {}))
    if road == "parquet":
        files = [io.BytesIO() for _ in images]
        for image, file in zip(images, files, strict=True):
            Image.fromarray(image).save(file, "PNG")
        table.assign(image=[file.getvalue() for file in files]).to_parquet("in.parquet")
        return read("in.parquet", **keys)
    names = [
        f"{label if road == 'folders' else 'all'}/{row}.png" for row, label in enumerate(labels)
    ]
    for name, image in zip(names, images, strict=True):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path("in", name))
    if road == "manifest":
        table.assign(path=names).to_csv("in/list.csv", index=False)
    return read("in", **keys)


def in_given_order(dataset, values):
    return values[np.argsort(dataset.inputs[:, 0, 1, 0])].tolist()


def labels_of(dataset):
    return in_given_order(dataset, np.array(dataset.classes)[dataset.labels])


@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["cat", "cat", "Cat", "dog ", "do\u200bg"], ["cat", "cat", "cat", "dog", "dog"]),
        (["1", "1.0", "01", "10", "0.50", "0.5"], ["1", "1", "1", "10", "0.5", "0.5"]),
        (["1.1", "1.10", "1.2", "10", "100"], ["1.1", "1.10", "1.2", "10", "100"]),
        (["Aves;Corvus", "Aves;Pica"], ["Aves;Corvus", "Aves;Pica"]),
        (["cat", "cat.", "**cat**", "\x1b[32mdog\x1b[0m"], ["cat", "cat", "cat", "dog"]),
        (["A", "a", "007", "NA", "None"], ["A", "a", "007", "NA", "None"]),
        (["cat", "Unlabeled", "dog", "to_label"], ["cat", "dog"]),
        (["hot dog", "dog", "cat"], ["hot dog", "dog", "cat"]),
    ],
)
def test_each_class_has_one_spelling(road, given, expected):
    assert labels_of(read_by(road, given)) == expected


@pytest.mark.parametrize("road", ROADS)
def test_listed_classes_are_taken_as_written(road):
    classes = ["Co", "CO", "unsorted", "null"]
    assert labels_of(read_by(road, classes, classes=classes)) == classes


@pytest.mark.parametrize("road", ROADS[1:])
@pytest.mark.parametrize("gap", ["", "#N/A", "nan"])
def test_a_gap_is_never_a_class(road, gap):
    with pytest.raises(UserError, match=r"no label|labels are missing"):
        read_by(road, ["cat", "dog", gap])


@pytest.mark.parametrize("road", ["manifest", "parquet", "python"])
def test_each_group_has_one_spelling_and_unknown_is_none(road):
    groups = ["p0", "P0 ", "7", "7.0", "#N/A", "#N/A"]
    dataset = read_by(road, ["cat", "dog"] * 3, groups)
    assert pd.factorize(np.array(in_given_order(dataset, dataset.groups)))[0].tolist() == [
        0,
        0,
        1,
        1,
        2,
        3,
    ]


def test_one_hot_columns_name_their_classes():
    labels = ["dog", "cat", "dog"]
    assert labels_of(read_by("python", pd.get_dummies(labels))) == labels


@pytest.mark.parametrize(
    ("road", "labels"),
    [
        ("python", [["cat"], ["cat", "dog"]]),
        ("python", pd.DataFrame({"cat": [1, 1], "dog": [0, 1]})),
        ("npz", [[1, 0], [1, 1]]),
        ("parquet", [["cat"], ["cat", "dog"]]),
    ],
)
def test_several_labels_for_an_image_are_refused(road, labels):
    with pytest.raises(UserError, match=r"1 .*has several labels.*one label at a time"):
        read_by(road, labels)


def test_a_correction_may_spell_its_class_otherwise():
    Path("fixed.csv").write_text("path,label\ncat/0.png,Dog\ncat/1.png,1.0\n")
    dataset = read_by("folders", ["cat", "cat", "cat", "dog", "1"], corrections="fixed.csv")
    assert labels_of(dataset) == ["dog", "1", "cat", "dog", "1"]
