"""A project as each format stored it, which every later version must open. Never remake one."""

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
from fitgap.config.parsing import load_params
from fitgap.errors import UserError
from fitgap.results import StudyResults
from fitgap.serving.predict import predict
from fitgap.stages import report, track
from projects import Project
from support import REPOSITORY


@pytest.fixture
def project(request):
    version = getattr(request, "param", 1)
    shutil.unpack_archive(REPOSITORY / f"tests/stored/format-{version}.tar.xz", filter="data")
    return Project(Path.cwd())


def predictions(text):
    rows = list(csv.DictReader(io.StringIO(text)))
    return [row["label"] for row in rows], [float(row["probability"]) for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("project", [1, 2], indirect=True)
def test_its_results_runs_and_champion_open_whole(project):
    trials, metrics, curves = project.trials(), project.metrics(), project.curves()
    report.run(load_params())
    track.run(load_params())
    for old, new in zip(trials, project.trials(), strict=True):
        assert old.items() <= new.items()
    for study, old in metrics.items():
        assert {key: project.metrics()[study][key] for key in old} == pytest.approx(old)
    assert curves.items() <= project.curves().items()

    labels, probabilities = predictions(Path("predicted.csv").read_text())
    predict(Path("models/convnet"), [Path("photos/test")], out := io.StringIO())
    assert predictions(out.getvalue()) == (labels, pytest.approx(probabilities, abs=1e-4))
    champion = project.client.get_model_version_by_alias("fitgap-convnet", "champion")
    files = sorted(Path("photos/test").glob("*/*"), key=Path.as_posix)
    said = mlflow.pyfunc.load_model(champion.source).predict([one.read_bytes() for one in files])
    assert list(said.label) == labels


def test_its_models_keep_their_crop_and_their_digests_and_say_that_they_lack_scores(project):
    before = project.files("models")
    study = StudyResults.load(Path("models/convnet"))
    logged = {run.data.tags["fitgap.result"] for run in project.runs()}
    assert {result.digest for result in study.results} <= logged
    assert study.delivered.scores("test") is None
    square = np.asarray(
        Image.open(next(Path("photos/test").glob("*/*"))).resize(study.input_shape[:2])
    )
    said = fitgap.load("models/convnet").predict(
        [square, np.pad(square, ((0, 0), (20, 20)), mode="wrap")]
    )
    assert said.probability[0] == pytest.approx(said.probability[1])
    assert project.files("models") == before


def test_a_newer_format_is_refused_by_name(project):
    path = Path("models/linear/study.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match=r"study\.json has format version 99, from a newer fitgap"):
        StudyResults.load(path.parent)
