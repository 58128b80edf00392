"""Using a model: calibration, operating points, the best study, and ONNX."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import special
from typer.testing import CliRunner

import fitgap
from fitgap.analysis.calibration import fitted_temperature, log_probabilities
from fitgap.analysis.operating import threshold_for_recall
from fitgap.cli import app
from fitgap.data import images
from fitgap.errors import UserError
from fitgap.models.outputs import class_scores, probabilities
from fitgap.serving.export import export
from fitgap.serving.scaling import scaled
from projects import run_stages
from support import TINY_NETWORKS, fashion, save, scene, train, write_folder


def test_the_temperature_undoes_overconfidence_and_never_makes_a_model_certain():
    random = np.random.default_rng(0)
    scores = 2 * random.normal(size=(5000, 4))
    labels = (special.softmax(scores, 1).cumsum(1) < random.random((5000, 1))).sum(1)
    assert fitted_temperature("cross_entropy", 3 * scores, labels) == pytest.approx(3, rel=0.05)
    faultless = np.eye(2)[np.arange(20) % 2]
    temperature = fitted_temperature("cross_entropy", faultless, np.arange(20) % 2)
    assert special.expit(1 / temperature) == pytest.approx(21 / 22, abs=0.001)


@pytest.mark.parametrize(
    ("loss", "outputs"), [("cross_entropy", 3), ("logistic", 3), ("logistic", 1)]
)
def test_the_report_and_the_model_compute_the_same_probabilities(loss, outputs):
    scores = torch.randn(5, outputs, generator=torch.Generator().manual_seed(0))
    reported = np.exp(log_probabilities(loss, class_scores(scores).numpy(), 2))
    assert reported == pytest.approx(probabilities(loss, scores / 2).numpy(), abs=1e-6)


@pytest.mark.parametrize("positives", [19, 30, 200])
def test_a_threshold_reaches_its_recall_on_new_images(positives):
    random = np.random.default_rng(0)
    recalls = [1 - threshold_for_recall(random.random(positives), 0.95) for _ in range(2000)]
    assert 0.945 <= np.mean(recalls) <= 0.975


def test_a_calibrated_model_and_its_operating_points_are_what_predict_gives():
    write_folder(fashion(("shirt", "coat"), train=500, test=300, size=12), Path("photos"))
    data = {"source": "photos", "positive": "coat", "recall": 0.9}
    studies = {"a": {"weight_decay": 1e-4, "folds": 3, "calibrate": True}}
    metrics = run_stages(tracked=False, data=data, studies=studies).metrics()["a"]
    assert metrics["temperature"] > 2
    assert metrics["calibration_error"] < 0.75 * metrics["calibration_error_before"]
    files = sorted(Path("photos/test").glob("*/*"))
    said, true = fitgap.load(".").predict(files), np.array([one.parent.name for one in files])
    raised = said.probability_coat >= metrics["threshold"]
    assert raised[true == "coat"].mean() == pytest.approx(metrics["threshold_recall"], abs=0.01)
    assert metrics["threshold_recall_low"] < 0.9 < metrics["threshold_recall_high"]
    kept = said.probability >= metrics["pass_on_below"]
    assert (said.label != true)[kept].mean() == pytest.approx(metrics["remaining_error"], abs=0.01)
    assert metrics["remaining_error"] < metrics["claimed_error"]
    assert "To find 90% of coat" in Path("reports/README.md").read_text()

    for number, path in enumerate(files):
        path.rename(Path("photos/test", ("shirt", "coat")[number % 2], path.name))
    shuffled = run_stages(tracked=False).metrics()["a"]
    for name in ("temperature", "threshold", "pass_on_below"):
        assert shuffled[name] == metrics[name]


def command(*words):
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    return done.stdout


@pytest.mark.slow
def test_commands_mean_the_best_study_and_its_champions_are_one_line():
    write_folder(fashion(size=12), Path("photos"))
    studies = {"worst": {"weight_decay": 1e4}, "poor": {"weight_decay": 1, "train_size": 12}}
    sections = {"data": {"source": "photos"}, "deliver": "best"}
    project = run_stages(**sections, studies=studies)
    assert command("gate").startswith("## poor: promoted")
    studies["good"] = {"weight_decay": 0.03}
    Path("params.yaml").write_text(json.dumps(sections | {"studies": studies}))
    with pytest.raises(UserError, match="deliver: best needs the results of every study"):
        fitgap.load(".")
    run_stages()
    assert json.loads(Path("reports/summary.json").read_text())["study"] == "good"
    assert command("gate").startswith("## good: promoted")
    assert command("predict", "photos/test") == command("predict", "photos/test", "--study", "good")
    versions = project.client.search_model_versions()
    assert {(one.name, one.tags["fitgap.study"]) for one in versions} == {
        ("fitgap-best", "poor"),
        ("fitgap-best", "good"),
    }
    assert "fitgap-best is now version 1" in command("rollback")


@pytest.mark.parametrize("way", ["stretch", "pad", "crop"])
def test_scaling_in_tensors_is_pillows(way):
    for size in ((20, 24), (7, 9), (300, 41), (33, 500), (25, 26), (1, 80)):
        pixels = np.dstack([scene(seed).resize(size[::-1]) for seed in range(3)])
        ours = scaled(torch.tensor(pixels).permute(2, 0, 1).float(), (20, 24), way)
        assert abs(ours.permute(1, 2, 0).numpy() - images.resize(pixels, 20, 24, way)).max() <= 1


WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = sys.modules["fitgap"] = None
import numpy, onnxruntime, PIL.Image
onnxruntime.disable_telemetry_events()
session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
images = (numpy.asarray(PIL.Image.open(name).convert("RGB"))[None] for name in sys.argv[1:])
answers = (session.run(["probabilities"], {"image": image})[0][0] for image in images)
print(json.dumps([(classes[own.argmax()], float(own.max())) for own in answers]))
"""


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_networks")
@pytest.mark.parametrize(
    ("data", "study"),
    [
        (
            {"resize": "crop"},
            {"model": "convnet", "batch_norm": True, "input_size": 12, "epochs": 3},
        ),
        ({"resize": "pad"}, {"features": TINY_NETWORKS[1], "encoder_size": 48, "layers": "middle"}),
        ({}, {"model": TINY_NETWORKS[0], "encoder_size": 32, "epochs": 1, "loss": "logistic"}),
    ],
)
def test_onnx_runtime_gives_the_answers_of_predict_on_raw_images(data, study):
    write_folder(fashion(train=150, test=30, size=28), Path("photos"))
    if "features" in study:
        save(np.dstack([scene(seed) for seed in range(3)]), "photos/train/shirt/colour.png")
    data = {"source": "photos", "image_size": 24} | data
    run_stages(
        tracked=False, data=data, studies={"a": study | {"calibrate": True, "weight_decay": 0.1}}
    )
    for number, path in enumerate(sorted(Path("photos/test").glob("*/*"))):
        size = [(28, 28), (640, 480), (37, 90), (15, 11), (24, 24)][number % 5]
        tinted = np.asarray(Image.open(path).resize(size))[..., None] * [1, 0.9, 0.8]
        save(tinted.astype(np.uint8), f"new/{number:02}.png")
    assert "Wrote model.onnx" in command("export", "model.onnx")
    assert [path.name for path in Path().glob("model.*")] == ["model.onnx"]
    assert b"site-packages" not in Path("model.onnx").read_bytes()
    said = list(csv.DictReader(command("predict", "new").splitlines()))
    program = [sys.executable, "-c", WITHOUT_TORCH, *(row["path"] for row in said)]
    answers = json.loads(subprocess.run(program, capture_output=True, check=True).stdout)
    assert answers == [
        [row["label"], pytest.approx(float(row["probability"]), abs=0.02)] for row in said
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"features": "hog"}, "hog runs in Python"), ({"loss": "squared"}, "gives no probabilities")],
)
def test_what_cannot_be_exported_is_refused_with_its_cause(keys, message):
    stored = train(fashion(), weight_decay=1, **keys).stored
    with pytest.raises(UserError, match=message):
        export(stored.delivered.folder.parent, Path("model.onnx"))
    assert not Path("model.onnx").exists()
