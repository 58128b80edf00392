"""Projects that earlier versions stored, which every later version must open and run again.

Never remake an archive in tests/stored/: its worth is that older code wrote it.
"""

import csv
import io
import json
import shutil
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pytest
from PIL import Image

import fitgap
from fitgap.commands.in_use import model_in_use
from fitgap.config.parsing import load_params
from fitgap.errors import UserError
from fitgap.results import StudyResults
from fitgap.serving.predict import predict
from fitgap.stages import download, report, source, split, track
from fitgap.tracking import views
from mlflow_views import drawn_lines, saved_views, view_state
from projects import Project, run_stages
from support import REPOSITORY

FIRST_RELEASE = "format-1"
SECOND_RELEASE = "85f1cf0"
# format-2 was stored between the two releases.
ARCHIVES = (FIRST_RELEASE, "format-2", SECOND_RELEASE)


def unpack(archive):
    shutil.unpack_archive(REPOSITORY / f"tests/stored/{archive}.tar.xz", filter="data")
    return Project(Path.cwd())


def parse_predictions(text):
    """Returns the labels and the probabilities in the output of `fitgap predict`."""
    rows = list(csv.DictReader(io.StringIO(text)))
    return [row["label"] for row in rows], [float(row["probability"]) for row in rows]


def stored_predictions():
    return parse_predictions(Path("predicted.csv").read_text())


def current_predictions():
    output = io.StringIO()
    predict(Path("models/convnet"), [Path("photos/test")], output)
    return parse_predictions(output.getvalue())


def champion(project):
    return project.client.get_model_version_by_alias("fitgap-convnet", "champion")


def champion_labels(project):
    files = sorted(Path("photos/test").glob("*/*"), key=Path.as_posix)
    model = mlflow.pyfunc.load_model(champion(project).source)
    return list(model.predict([file.read_bytes() for file in files]).label)


def assert_views_are_in_step(project, archive):
    lines = drawn_lines(project, view_state(project, views.study_view_key("linear")))
    _, errors = lines.get("test") or lines["mean test"]
    points = report.load_summary(load_params()).studies["linear"].by_decay
    assert errors == [point.test_error for point in points if point.weight_decay]
    names = saved_views(project)
    assert (names[0], len(names)) == ("linear: train against test", len(set(names)))

    run = project.client.get_run(champion(project).run_id)
    assert run.data.tags["fitgap.registered"] == f"champion, version {champion(project).version}"
    # The champion of format-2 has no logged model.
    if archive != "format-2":
        model = project.client.get_logged_model(run.data.tags["fitgap.logged_model"])
        assert json.loads(model.tags["mlflow.modelVersions"])[0]["name"] == "fitgap-convnet"


def images_by_split():
    identities = np.load("data/decoded/identities.npy")
    return {
        name: sorted(identities[np.load(f"data/split/{name}.npy")].tolist())
        for name in ("train", "validation", "test")
    }


@pytest.mark.slow
@pytest.mark.parametrize("archive", ARCHIVES)
def test_its_results_runs_and_champion_open_whole(archive):
    project = unpack(archive)
    trials, metrics, curves = project.trials(), project.metrics(), project.curves()
    report.run(load_params())
    track.run(load_params())
    for old, new in zip(trials, project.trials(), strict=True):
        assert old.items() <= new.items()
    for study, old in metrics.items():
        # One test image of each project has leaked, and these figures used to count it.
        for end in ("", "_low", "_high"):
            old[f"test_error{end}"] = old[f"test_error_without_leaks{end}"]
            del old[f"test_balanced_error{end}"]
        old["gap"] = old["test_error"] - old["train_error"]
        assert {key: project.metrics()[study][key] for key in old} == pytest.approx(old)
    new_curves = project.curves()
    for (result, name), points in curves.items():
        # A figure that has changed gains a point, and keeps its old one.
        added = int(name.startswith(("test_error", "test_balanced_error", "gap")))
        assert new_curves[result, name][: len(points)] == points
        assert len(new_curves[result, name]) <= len(points) + added
    assert_views_are_in_step(project, archive)

    labels, probabilities = stored_predictions()
    assert current_predictions() == (labels, pytest.approx(probabilities, abs=1e-4))
    assert champion_labels(project) == labels
    # The project has no champions.json.
    assert model_in_use("convnet").version == str(champion(project).version)
    table = fitgap.load(".", "convnet").predict(sorted(Path("photos/test").glob("*/*"), key=str))
    assert (list(table.label), table.unknown.isna().all()) == (labels, True)


@pytest.mark.slow
@pytest.mark.parametrize("archive", [FIRST_RELEASE, SECOND_RELEASE])
def test_it_runs_again_and_keeps_its_splits_runs_and_champion(archive):
    project = unpack(archive)
    splits, curves, version = images_by_split(), project.curves(), champion(project).version
    run_ids = {run.info.run_id for run in project.runs()}

    if archive == SECOND_RELEASE:
        project.run("git", "init")
        assert project.repro() == {"download", "split", "train@linear", "train@convnet", "report"}
    else:
        # Its archive holds no dvc.yaml.
        run_stages()

    assert images_by_split() == splits
    assert run_ids <= {run.info.run_id for run in project.runs()}
    # A retrained model may round differently, and so add a point. No old point may be lost.
    new_curves = project.curves()
    for key, points in curves.items():
        assert set(points) <= set(new_curves[key])
    assert champion(project).version == version
    old_labels, _ = stored_predictions()
    assert champion_labels(project) == old_labels
    # The convnet was trained again, perhaps with other rounding.
    new_labels, _ = current_predictions()
    assert np.mean(np.array(new_labels) == old_labels) >= 0.9


@pytest.mark.parametrize(
    ("deleted", "keeps_splits"),
    [((), True), ((".fitgap",), True), ((".fitgap", "data"), False)],
    ids=["whole", "pulled into a clone", "without any record"],
)
def test_siblings_that_were_added_later_stay_in_their_splits(deleted, keeps_splits):
    """This project was split, given 20 siblings, and split again, so its splits need its record."""
    unpack(f"{SECOND_RELEASE}-siblings")
    splits = images_by_split()
    for folder in deleted:
        shutil.rmtree(folder)

    params = load_params()
    source.run(params)
    shutil.rmtree("data/split", ignore_errors=True)
    download.run(params)
    split.run(params)
    assert (images_by_split() == splits) == keeps_splits


def test_format_1_models_keep_their_crop_and_their_digests_and_have_no_scores():
    project = unpack(FIRST_RELEASE)
    files_before = project.files("models")
    study = StudyResults.load(Path("models/convnet"))
    logged = {run.data.tags["fitgap.result"] for run in project.runs()}
    assert {result.digest for result in study.results} <= logged
    assert study.delivered.scores("test") is None

    photo = Image.open(next(Path("photos/test").glob("*/*")))
    square = np.asarray(photo.resize(study.input_shape[:2]))
    wide = np.pad(square, ((0, 0), (20, 20)), mode="wrap")
    probability = fitgap.load("models/convnet").predict([square, wide]).probability
    assert probability[0] == pytest.approx(probability[1])
    assert project.files("models") == files_before


def test_a_newer_format_is_refused_by_name():
    unpack(FIRST_RELEASE)
    path = Path("models/linear/study.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match=r"study\.json has format version 99, from a newer fitgap"):
        StudyResults.load(path.parent)
