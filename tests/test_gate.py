"""The gate and the registry, on a real MLflow store."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.promotion import Duel, decide
from fitgap.commands.gate import gate
from fitgap.config.parsing import load_params
from fitgap.errors import UserError
from fitgap.results import StudyResults
from fitgap.tracking.registry import Registry
from projects import run_stages
from support import fashion, write_folder

DATA = {"source": "photos", "image_size": 8}
GOOD, POOR = {"weight_decay": 0.01}, {"weight_decay": 0.01, "train_size": 8}


@pytest.fixture(autouse=True)
def photos():
    return write_folder(fashion(train=600, test=150, size=16), Path("photos"))


def trained(study, tracked=True, split=None, **data):
    return run_stages(tracked, data=DATA | data, split=split, studies={"a": study})


def gated(margin=1, new_classes=False, dry_run=False):
    return gate(load_params(), "a", margin, new_classes, dry_run)


def registry():
    return Registry("fitgap", "a")


def duel(candidate_wrong, rival_wrong):
    labels = np.zeros(len(rival_wrong), int)
    return Duel.between(*(Mistakes.of(labels, wrong) for wrong in (candidate_wrong, rival_wrong)))


def test_luck_seldom_promotes_and_the_test_set_only_vetoes():
    random = np.random.default_rng(0)
    equals = [duel(*(random.random((2, 500)) < 0.2)) for _ in range(1000)]
    assert 0.1 < np.mean([decide(one, None, 1) == "promoted" for one in equals]) < 0.2
    right, wrong, once = np.zeros(50), np.ones(50), np.eye(50)[0]
    assert decide(duel(right, once), None, 1) == "kept"
    assert decide(duel(right, right), duel(right, wrong), 1) == "kept"
    assert decide(duel(right, wrong), duel(once, right), 1) == "promoted"
    assert decide(duel(right, wrong), duel(wrong, right), 1) == "regression"


@pytest.mark.slow
def test_a_champions_life():
    project = trained({"weight_decay": 1e6})
    useless = gated()
    assert (useless.rival, useless.exit_status, useless.version) == ("majority class", 3, None)

    trained(POOR | {"train_size": 14})
    store = Path("mlflow.db").read_bytes()
    assert gated(dry_run=True).outcome == "promoted"
    assert Path("mlflow.db").read_bytes() == store
    first = gated()
    assert (first.outcome, first.version) == ("promoted", "1")
    assert (gated().outcome, list(registry().versions)) == ("kept", ["1"])

    # Each model is scored at its own size, from the original files.
    errors = trained(GOOD, image_size=12).metrics()["a"]
    assert gated(margin=100).outcome == "kept"
    second = gated()
    assert (second.outcome, second.previous_version, second.version) == ("promoted", "1", "2")
    assert second.test.rival == first.test.candidate
    assert second.test.candidate == pytest.approx(errors["test_error"])
    tags = registry().versions["2"].tags
    assert float(tags["validation_error"]) == pytest.approx(errors["validation_error"], abs=1e-5)
    assert tags["fitgap.data"] == second.data["hash"][1]
    assert json.loads(Path("gate/verdict.json").read_text())["settings"] == {
        "train_size": [14, None]
    }
    assert (
        "| input shape | \\[8, 8, 1\\] | \\[12, 12, 1\\] |" in Path("gate/verdict.md").read_text()
    )

    assert "now version 1" in registry().roll_back(None)
    assert (gated().outcome, registry().champion()) == ("kept", "1")
    upgraded = StudyResults.load(Path("models/a")).delivered
    upgraded = dataclasses.replace(upgraded, trial=upgraded.trial.model_copy(update={"id": "new"}))
    assert registry().rolled_back(upgraded) == "2"
    with pytest.raises(UserError, match="Name one of 2 with --to"):
        registry().roll_back(None)
    registry().roll_back("2")

    trained({"weight_decay": 1e6})
    for run in project.runs():
        project.client.delete_run(run.info.run_id)
    assert (gated().exit_status, registry().champion()) == (3, "2")
    assert sorted(registry().versions) == ["1", "2"]

    shutil.rmtree("mlartifacts")
    with pytest.raises(
        UserError, match=r"(?s)version 2 of fitgap-a, cannot be fetched.*It stays the champion"
    ):
        gated()


@pytest.mark.slow
def test_images_that_either_model_was_trained_on_are_left_out():
    trained(GOOD)
    first = gated()
    trained(GOOD, split={"seed": 1})
    moved = gated(dry_run=True)
    champion = registry().download("1", Path("champion")).delivered.predictions("train")
    candidate = StudyResults.load(Path("models/a")).delivered.predictions("validation")
    assert moved.left_out == np.isin(candidate["identity"], champion["identity"]).sum() > 20

    trained(GOOD | {"refit": True})
    refitted = gated(dry_run=True)
    assert (refitted.left_out, refitted.validation) == (first.validation.images, refitted.test)
    assert "both decide and veto" in refitted.markdown()


@pytest.mark.slow
def test_the_verdict_says_where_its_evidence_is_weak(photos):
    trained(GOOD)
    first = gated()
    for path in photos.glob("train/*/*.png"):
        Image.open(path).resize((20, 20)).save(path)
    trained(GOOD, tracked=False)
    resaved = gated(dry_run=True)
    assert (first.vanished, resaved.vanished) == (0, 600 - first.validation.images)
    assert "flatter the champion" in resaved.markdown()
    few = dataclasses.replace(first, test=dataclasses.replace(first.test, groups=5))
    assert "5 groups, too few ever to veto" in few.markdown()

    for path in photos.glob("train/*/*0.png"):
        (photos / "val" / path.parent.name).mkdir(parents=True, exist_ok=True)
        path.rename(photos / "val" / path.parent.name / path.name)
    trained(GOOD, tracked=False, group=r"^val|\d+")
    assert "all of one group" in gated().reason


@pytest.mark.slow
def test_changed_classes_need_a_flag_but_a_new_order_does_not(photos):
    trained(GOOD)
    first = gated()
    trained(GOOD, classes=["shirt", "t-shirt", "pullover"])
    assert gated().test.rival == first.test.candidate
    trained(GOOD, classes=["pullover", "t-shirt"])
    with pytest.raises(UserError, match=r"removed shirt.*--new-classes"):
        gated()
    assert (gated(new_classes=True).rival, registry().champion()) == ("majority class", "2")

    trained(POOR, classes=["pullover", "t-shirt"])
    Image.new("L", (16, 16)).save(photos / "test/pullover/new.png")
    with pytest.raises(UserError, match="data have changed"):
        gated()


@pytest.mark.slow
def test_a_champion_keeps_its_own_code_and_survives_a_move(monkeypatch, tmp_path_factory):
    Path("gated_code.py").write_text("def see(images):\n    return images[:, ::2, ::2]\n")
    trained(GOOD | {"features": "gated_code:see"})
    first = gated()
    moved = Path.cwd().rename(tmp_path_factory.mktemp("moved") / "new place")
    monkeypatch.chdir(moved)
    Path("gated_code.py").write_text("def see(images):\n    return images\n")
    monkeypatch.delitem(sys.modules, "gated_code")
    project = trained(GOOD | {"features": "gated_code:see"})
    second = gated()
    assert second.test.rival == first.test.candidate != second.test.candidate
    assert list(second.settings) == ["the file gated_code.py"]
    summaries = [run for run in project.runs() if run.data.tags["fitgap.kind"] == "summary"]
    assert [bool(project.client.list_artifacts(run.info.run_id)) for run in summaries] == [True] * 2


@pytest.mark.slow
def test_models_with_no_test_set_are_compared_by_their_outer_folds(photos):
    shutil.move(photos / "test", "later")
    keys = {"split": {"test": 0}, "source": "photos/train"}
    poor = trained({"weight_decay": 30, "folds": 3}, **keys).metrics()["a"]
    first = gated()
    assert (first.outcome, first.rival) == ("promoted", "majority class")
    assert first.test.candidate == pytest.approx(first.claimed_error) == poor["claimed_error"]

    shutil.copytree("later", photos / "train", dirs_exist_ok=True)
    good = trained(GOOD | {"folds": 3}, **keys).metrics()["a"]
    second = gated()
    assert (second.outcome, second.test.images, second.left_out) == ("promoted", 750, 0)
    assert second.test.candidate == pytest.approx(good["claimed_error"])
    assert second.test.rival == pytest.approx(poor["claimed_error"], abs=0.03)
    assert "by the outer fold that held it out" in second.markdown()


@pytest.mark.slow
def test_outer_folds_that_parted_todays_groups_do_not_answer_for_the_champion():
    keys = {"split": {"test": 0}, "source": "photos/train"}
    trained(GOOD | {"folds": 3}, **keys)
    assert gated().outcome == "promoted"
    trained(GOOD | {"folds": 3}, group=r"(\d)\.png", **keys)
    again = gated()
    assert (again.outcome, again.exit_status) == ("not gated", 0)


@pytest.mark.slow
def test_a_folder_that_dvc_has_not_run_is_refused_for_that():
    trained(GOOD)
    shutil.rmtree("data/fingerprints")
    with pytest.raises(UserError, match=r"^The gate needs a project that dvc repro has run"):
        gated()
