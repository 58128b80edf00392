"""Slices: the search, the columns that a source brings, the report and the gate."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import fisher_exact

from fitgap.analysis.slices import (
    dataset_columns,
    find_slices,
    find_worsened_slices,
    image_columns,
)
from fitgap.analysis.uncertainty import Mistakes
from fitgap.commands.gate import gate
from fitgap.config.params import DataConfig
from fitgap.config.parsing import load_params
from fitgap.data import sources
from fitgap.data.dataset import Dataset
from projects import read_csv, run_stages
from support import fashion, read, save, scene

ROWS = np.arange(400)


def as_mistakes(wrong, groups=None):
    labels = np.zeros(len(wrong), int)
    return Mistakes.of(labels, np.asarray(wrong, int), groups=groups)


def search(wrong, labels=None, groups=None, **columns):
    labels = np.zeros(len(wrong), int) if labels is None else labels
    slices = find_slices(as_mistakes(wrong, groups), labels, columns)
    return {(found.column, found.value): found for found in slices}


def name_worse(slices):
    return [key for key, found in slices.items() if found.worse]


def test_with_one_class_the_test_is_fishers_with_bonferronis_correction():
    wrong = np.r_[ROWS[:40] < 14, ROWS[:360] < 36]
    slices = search(wrong, site=np.where(ROWS < 40, "north", "south"))
    north = slices["site", "north"]
    expected = fisher_exact([[14, 26], [36, 324]], alternative="greater").pvalue
    assert north.p_value == pytest.approx(2 * 2 * expected)
    assert (north.images, north.error.value, north.error_of_others) == (40, 0.35, 0.1)
    assert name_worse(slices) == [("site", "north")]


def test_a_slice_is_not_worse_for_holding_more_of_a_hard_class():
    labels = (ROWS < 200).astype(int)
    wrong = np.where(labels, ROWS % 2 == 0, ROWS % 20 == 0)
    site = np.where((ROWS < 180) | (ROWS >= 380), "north", "south")
    assert name_worse(search(wrong, site=site)) == [("site", "north")]
    slices = search(wrong, labels, site=site, same_as_label=labels.astype(str))
    assert list(slices) == [("site", "north"), ("site", "south")]
    assert not name_worse(slices)
    assert slices["site", "north"].error_of_others == pytest.approx(0.455)


def test_one_bad_group_makes_no_worse_slice_but_many_do():
    site, groups = np.where(ROWS < 100, "north", "south"), ROWS // 5
    wrong = (ROWS < 10) | (ROWS % 100 == 50)
    assert name_worse(search(wrong, site=site))
    assert not name_worse(search(wrong, groups=groups, site=site))
    assert name_worse(search(wrong | ((ROWS < 100) & (ROWS % 2 == 0)), groups=groups, site=site))


def test_a_few_groups_suffice_if_each_holds_the_slice_and_does_worse_on_it():
    camera, groups = np.where(ROWS % 4 == 0, "old", "new"), ROWS // 80
    wrong = (ROWS % 8 == 0) | (ROWS % 13 == 0)
    assert name_worse(search(wrong, groups=groups, camera=camera)) == [("camera", "old")]
    in_one_group = (ROWS % 4 == 0) & (groups == 0)
    assert not name_worse(search(in_one_group, groups=groups, camera=camera))


def test_small_slices_missing_values_and_columns_of_many_values_are_not_tested():
    camera = np.select([ROWS < 9, ROWS < 100], ["rare", ""], "usual")
    slices = search(ROWS < 9, camera=camera, batch=(ROWS // 10).astype(str), maker=["a"] * 400)
    assert list(slices) == [("camera", "usual")]


def test_sizes_and_brightness_are_parted_without_separating_equal_values():
    sizes = np.array([[30, 40]] * 5 + [[300, 200]] * 95)
    columns = image_columns(sizes, np.arange(1, 101) / 100)
    assert list(columns["image size"]) == ["40 pixels"] * 5 + ["300 pixels"] * 95
    names = ["1 to 25%"] * 25 + ["26 to 74%"] * 49 + ["75 to 100%"] * 26
    assert list(columns["image brightness"]) == names


def test_padding_does_not_darken_an_image():
    for number, shape in enumerate([(32, 32), (8, 32), (32, 16), (16, 16)]):
        save(np.full(shape, 153, np.uint8), Path(f"photos/{number % 2}/{number}.png"))
    dataset = read("photos", image_size=16, resize="pad")
    assert set(dataset_columns(dataset, np.arange(4))["image brightness"]) == {"60%"}


def test_a_candidate_is_worse_only_on_the_slice_that_it_spoils():
    champion = (ROWS >= 100) & (ROWS % 5 == 0)
    columns = {"site": np.where(ROWS < 40, "north", "south"), "day": (ROWS % 2).astype(str)}
    (found,) = find_worsened_slices(as_mistakes(ROWS < 20), as_mistakes(champion), columns)
    assert (found.value, found.images, found.champion) == ("north", 40, 0)
    assert found.candidate == pytest.approx(0.5)
    in_one_group = (as_mistakes(wrong, ROWS // 40) for wrong in (ROWS < 20, champion))
    assert not find_worsened_slices(*in_one_group, columns)


@pytest.fixture
def table():
    """A table of 24 images in class folders, with one other column that has few values."""
    labels = ["cat", "dog"] * 12
    paths = [f"{label}/{number}.png" for number, label in enumerate(labels)]
    for number, path in enumerate(paths):
        save(scene(number, 16), Path("photos", path))
    cameras = ["Canon", "Canon", "canon ", "Nikon", "Nikon", "N/A"] * 4
    return pd.DataFrame({"path": paths, "label": labels, "camera": cameras, "note": paths[::-1]})


def assert_has_cameras(dataset):
    cameras = ["Canon", "Canon", "Canon", "Nikon", "Nikon", ""]
    expected = [cameras[int(Path(name).stem) % 6] for name in dataset.names]
    columns = dataset.columns(np.arange(24))
    assert {name: list(cells) for name, cells in columns.items()} == {"camera": expected}


def test_a_manifests_columns_are_stored_and_change_nothing_that_a_trial_reads(table):
    source, config = "photos/list.csv", DataConfig(source="photos/list.csv")
    table[["path", "label"]].to_csv(source, index=False)
    plain = read(source)
    table.to_csv(source, index=False)
    dataset = read(source)
    assert (dataset.digest, dataset.names) == (plain.digest, plain.names)
    assert plain.fingerprint != dataset.fingerprint == sources.fingerprint(config)
    dataset.save(Path("stored"))
    assert_has_cameras(Dataset.load(Path("stored")))


@pytest.mark.parametrize("columns", [["path", "camera"], ["path", "label", "camera"]])
def test_a_table_beside_class_folders_brings_its_columns(table, columns):
    table[columns].to_csv("photos/metadata.csv", index=False)
    assert_has_cameras(read("photos"))


def test_a_parquet_file_brings_its_columns(table):
    table["image"] = [Path("photos", path).read_bytes() for path in table.path]
    table.to_parquet("photos.parquet")
    assert_has_cameras(read("photos.parquet"))


def test_the_report_names_the_camera_whose_images_are_upside_down():
    dataset = fashion(("t-shirt", "ankle-boot"), train=150, test=150)
    rows = []
    for row, (pixels, label) in enumerate(zip(dataset.inputs[..., 0], dataset.labels, strict=True)):
        is_spoilt = row >= 260
        save(255 - pixels[::-1] if is_spoilt else pixels, Path(f"photos/{row}.png"))
        camera = "=<b>old" if is_spoilt else "new"
        rows.append(
            (f"{row}.png", dataset.classes[label], "test" if row >= 150 else "train", camera)
        )
    pd.DataFrame(rows, columns=["path", "label", "split", "camera"]).to_csv("photos/list.csv")
    run_stages(
        tracked=False, data={"source": "photos/list.csv"}, studies={"a": {"weight_decay": 1}}
    )

    slices = read_csv("reports/slices.csv")
    assert ",".join(slices[0]) == "column,value,images,error,error_low,error_high,worse"
    cameras = [(row["value"], row["images"], row["worse"]) for row in slices[:2]]
    assert cameras == [("'=<b>old", "40", "True"), ("new", "110", "False")]
    assert "camera: =&lt;b&gt;old" in Path("reports/report.html").read_text()
    assert "old | 40 |" in Path("reports/README.md").read_text()


@pytest.mark.parametrize("recall", [{}, {"recall": 0.8}])
def test_the_gate_names_the_camera_that_a_candidate_never_learned(recall):
    dataset = fashion(("t-shirt", "ankle-boot"), train=200, test=120)
    rows = []
    for row, (pixels, label) in enumerate(zip(dataset.inputs[..., 0], dataset.labels, strict=True)):
        camera = "turned" if row % 3 == 0 else "upright"
        save(pixels.T if camera == "turned" else pixels, Path(f"photos/{row}.png"))
        split = "train" if row < 200 else ("validation", "test")[row % 2]
        rows.append((f"{row}.png", dataset.classes[label], split, camera))
    table = pd.DataFrame(rows, columns=["path", "label", "split", "camera"])

    for kept in (table, table[(table.camera == "upright") | (table.split != "train")]):
        kept.to_csv("photos/list.csv")
        data = {"source": "photos/list.csv", "positive": "ankle-boot", **recall}
        run_stages(data=data, studies={"a": {"weight_decay": 0.01}})
        verdict = gate(load_params(), "a")
    cameras = [found for found in verdict.worse_slices if found.column == "camera"]
    assert [(found.value, found.images) for found in cameras] == [("turned", 40)]
    assert "camera: turned | 40 |" in Path("gate/verdict.md").read_text()
