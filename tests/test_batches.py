"""Sources of new images: a batch with or without labels, and a list of sources."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from fitgap.config.params import DataConfig
from fitgap.data import sources
from fitgap.data.sources.batches import clean_batch, open_batch
from fitgap.errors import UserError
from support import save, scene

CLASSES = ["cat", "dog"]
SHEET_HEADER = "path,label,suggested,stratum,stratum_size"


def write_images(*names, first_seed=0):
    for seed, name in enumerate(names, first_seed):
        save(scene(seed, 16), name)


def write_table(name, *lines):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(lines))


def read_batch(source, **keys):
    data = DataConfig(source="unused", **keys)
    with open_batch(Path(source), data, CLASSES) as collection:
        collection = clean_batch(collection, data, CLASSES)
        assert all(collection.read(entry.name).size for entry in collection.entries)
    return collection


def labels_of(source, **keys):
    return [entry.label for entry in sorted(read_batch(source, **keys).entries)]


@pytest.mark.parametrize(
    "labels",
    [
        {"1.png": "", "2.png": ""},
        {"monday/1.png": "", "tuesday/2.png": ""},
        {"Cat/1.png": "cat", "Cat/2.png": "cat"},
        {"cat/1.png": "cat", "fox/2.png": "fox", "unsorted/3.png": ""},
        {
            "north/cat/1.png": "cat",
            "north/dog/2.png": "dog",
            "south/cat/3.png": "cat",
            "south/dog/4.png": "dog",
        },
        {"test/cat/1.png": "cat", "train/cat/2.png": "cat", "train/dog/3.png": "dog"},
    ],
)
def test_a_batch_of_folders_needs_no_labels_and_no_second_class(labels):
    write_images(*(f"new/{name}" for name in labels))
    # The project's own keys are for another layout.
    for keys in ({}, {"columns": {"label": "diagnosis"}}, {"label": r"(cat|dog)_\d"}):
        assert labels_of("new", **keys) == list(labels.values())
    assert labels_of(shutil.make_archive("new", "zip", "new")) == list(labels.values())


def test_a_batch_can_be_a_table_arrays_or_one_image():
    write_images("a.png", "b.png")
    tables = {
        ("path", "a.png", "b.png"): ["", ""],
        ("path,camera", "a.png,left", "b.png,right"): ["", ""],
        ("path,label", "a.png,", "b.png,Dog"): ["", "dog"],
        ("path,cat,dog", "a.png,0.9,0.1", "b.png,0.2,0.8"): ["cat", "dog"],
    }
    for lines, expected in tables.items():
        write_table("new.csv", *lines)
        assert labels_of("new.csv") == expected
    write_table("new.csv", "path,who", "a.png,p1", "b.png,p2")
    grouped = read_batch("new.csv", columns={"label": "diagnosis", "group": "who"})
    assert [entry.group for entry in grouped.entries] == ["p1", "p2"]

    np.savez("new.npz", x_test=np.zeros((3, 8, 8), np.uint8))
    assert labels_of("new.npz") == ["", "", ""]
    assert labels_of("a.png") == [""]


def test_a_row_of_a_sample_stands_for_its_share_of_its_stratum():
    write_images("a.png", "b.png", "c.png")
    rows = ["a.png,cat,dog,1,5", "b.png,,dog,1,5", "c.png,dog,dog,2,40"]
    write_table("to-label.csv", SHEET_HEADER, *rows)
    entries = read_batch("to-label.csv", label="(a|b)").entries
    assert [(entry.label, entry.weight) for entry in entries] == [
        ("cat", 2.5),
        ("", 2.5),
        ("dog", 40),
    ]
    write_table("to-label.csv", SHEET_HEADER, *rows, "d.png,cat,,,")
    with pytest.raises(UserError, match="row 5 has '' under stratum_size"):
        read_batch("to-label.csv")


def test_a_list_joins_folders_arrays_and_a_partly_filled_sheet():
    write_images("old/cat/p1-1.png", "old/dog/p2-1.png", "march/dog/p2-2.png")
    write_images("inbox/p3-1.png", "inbox/p4-1.png", first_seed=3)
    rows = ["../inbox/p3-1.png,Cat,dog,1,9,p3", "../inbox/p4-1.png,,dog,1,9,p4"]
    write_table("checked/to-label.csv", f"{SHEET_HEADER},group", *rows)
    write_table("corrections.csv", "path,label", "cat/p1-1.png,dog")
    keys = {"group": r"^\w+/(p\d)", "corrections": "corrections.csv"}
    data = DataConfig(source=["old", "march", "checked/to-label.csv"], **keys)
    dataset = sources.read(data)
    assert dict(zip(dataset.names, dataset.labels.tolist(), strict=True)) == {
        "cat/p1-1.png": 1,
        "dog/p2-1.png": 1,
        "march/dog/p2-2.png": 1,
        "inbox/p3-1.png": 0,
    }
    assert dataset.classes == CLASSES
    assert len(set(dataset.groups)) == 3
    with sources.open_originals(data) as read_pixels:
        assert np.array_equal(read_pixels("inbox/p3-1.png")[..., 0], scene(3, 16))

    fingerprints = [sources.fingerprint(data)]
    assert dataset.fingerprint == fingerprints[0]
    write_table("checked/to-label.csv", f"{SHEET_HEADER},group", rows[0].replace("Cat", "dog"))
    fingerprints.append(sources.fingerprint(data))
    write_images("march/dog/p2-2.png", first_seed=9)
    assert len({*fingerprints, sources.fingerprint(data)}) == 3

    np.savez("more.npz", x=np.asarray([scene(7, 16)]), y=["cat"])
    data = DataConfig(source=["old", "more.npz"])
    dataset = sources.read(data)
    assert (len(dataset), dataset.fingerprint) == (3, sources.fingerprint(data))
    assert sources.fingerprint(DataConfig(source=["old"])) == sources.fingerprint(
        DataConfig(source="old")
    )


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ("inbox", "in inbox, no image has a label"),
        ("gaps.csv", "Some labels are missing: those of inbox/2.png"),
        ("mnist", "mnist is a built-in data set"),
        ("absent", "absent is neither a path"),
    ],
)
def test_a_list_refuses_a_source_that_it_cannot_use(later, message):
    write_images("old/cat/1.png", "old/dog/1.png", "inbox/1.png", "inbox/2.png")
    write_table("gaps.csv", "path,label", "inbox/1.png,cat", "inbox/2.png,")
    with pytest.raises(UserError, match=message):
        sources.read(DataConfig(source=["old", later]))
