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
from fitgap.data.dataset import Dataset
from fitgap.data.leaks import Copies
from fitgap.errors import UserError
from fitgap.results import StudyResults
from projects import run_stages
from support import fashion, read, take, write_folder


@pytest.fixture
def patients():
    """900 images of 30 patients, with one rare class."""
    whole = fashion(("trouser", "pullover", "coat"), train=1500, test=0, size=12)
    common, rare = np.flatnonzero(whole.labels < 2), np.flatnonzero(whole.labels == 2)
    dataset = take(whole, np.r_[common[:870], rare[:30]])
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
    assert {one.trial.role for one in results} == {"holdout", "fold", "refit", "inner", "outer"}
    for result in results:
        splits = (result.predictions(side) for side in ("train", "validation", "test"))
        held = [set(patient[side["row"]]) for side in splits if side]
        assert sum(map(len, held)) == len(set().union(*held))
    assert project.metrics()["a"]["test_balanced_error_high"] < 2 / 3
    assert "900 test images come in 30 groups" in Path("reports/README.md").read_text()


def test_a_pattern_that_misses_a_file_names_it(patients):
    shutil.copy(next(Path("scans/coat").iterdir()), "scans/coat/unknown.png")
    with pytest.raises(UserError, match=r"finds no group in coat/unknown\.png"):
        read(**patients)


def test_groups_tied_by_a_copy_share_a_fold(patients):
    shutil.copy("scans/coat/p0_870.png", "scans/coat/p29_copy.png")
    dataset = read(**patients)
    for seed in range(5):
        split = SplitConfig(seed=seed, test=0)
        for fold in splitting.folds(dataset, splitting.holdout_split(dataset, split), 5, split):
            assert not np.isin(
                *(dataset.identities[at] for at in (fold.train, fold.validation))
            ).any()


@pytest.mark.parametrize(("share", "found"), [(0.09, 1), (0.11, 0)])
@pytest.mark.parametrize("change", [np.ones((16, 16)), np.indices((16, 16)).sum(0) % 2 * 2 - 1])
def test_a_near_copy_differs_by_at_most_a_tenth_of_the_contrast(change, share, found):
    """Even brightening shows fully in the means of patches, and a chequer not at all."""
    noise = np.random.default_rng(0).normal(size=(16, 16))
    picture = 128 + 100 * np.sign(noise)
    inputs = np.stack([picture, picture + 100 * share * change]).round().astype(np.uint8)
    two = dataclasses.replace(fashion(train=2, test=0), inputs=inputs[..., None])
    assert len(Copies.found_in(two).near) == found


def test_leaks_are_listed_and_the_error_is_restated_without_them():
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
    assert leaky["test_error_without_leaks"] == honest["test_error"] != leaky["test_error"]
    listed = list(csv.DictReader(io.StringIO(Path("reports/leaks.csv").read_text())))
    kinds = [row["kind"] for row in listed]
    assert [kinds.count(kind) for kind in ("copy", "near-copy", "conflict")] == [11, 2, 1]
    assert listed[-2]["other_image"] in {f"train/shirt/{path.name}" for path in shirts[11:13]}
    top = Path("reports/README.md").read_text().partition("\n## Does it overfit")[0]
    assert "13 of 73 (11 exactly, 2 nearly)" in top
    assert "Without the 13 leaked images" in top
    assert "recompressed.jpg" in Path("reports/report.html").read_text()
