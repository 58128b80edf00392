"""The delivered model: its calibration, its thresholds, and `deliver: best`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import special
from typer.testing import CliRunner

import fitgap
from fitgap.analysis.calibration import fit_temperature, log_probabilities
from fitgap.analysis.threshold import threshold_for_recall
from fitgap.cli import app
from fitgap.errors import UserError
from fitgap.models.outputs import class_logits, probabilities
from projects import run_stages
from support import fashion, write_folder


def run_cli(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_the_temperature_undoes_overconfidence_and_never_makes_a_model_certain():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(5000, 4))
    labels = (special.softmax(logits, 1).cumsum(1) < rng.random((5000, 1))).sum(1)
    assert fit_temperature("cross_entropy", 3 * logits, labels) == pytest.approx(3, rel=0.05)

    perfect_logits = np.eye(2)[np.arange(20) % 2]
    temperature = fit_temperature("cross_entropy", perfect_logits, np.arange(20) % 2)
    assert special.expit(1 / temperature) == pytest.approx(21 / 22, abs=0.001)


@pytest.mark.parametrize(
    ("loss", "outputs"), [("cross_entropy", 3), ("logistic", 3), ("logistic", 1)]
)
def test_the_report_and_the_model_compute_the_same_probabilities(loss, outputs):
    logits = torch.randn(5, outputs, generator=torch.Generator().manual_seed(0))
    reported = np.exp(log_probabilities(loss, class_logits(logits).numpy(), 2))
    assert reported == pytest.approx(probabilities(loss, logits / 2).numpy(), abs=1e-6)


@pytest.mark.parametrize("positives", [19, 30, 200])
def test_a_threshold_reaches_its_recall_on_new_images(positives):
    rng = np.random.default_rng(0)
    recalls = [1 - threshold_for_recall(rng.random(positives), 0.95) for _ in range(2000)]
    assert 0.945 <= np.mean(recalls) <= 0.975


def test_a_calibrated_model_and_its_operating_points_are_what_predict_gives():
    write_folder(fashion(("shirt", "coat"), train=500, test=300, size=12), Path("photos"))
    data = {"source": "photos", "positive": "coat", "recall": 0.9}
    studies = {"a": {"weight_decay": 1e-4, "folds": 3, "calibrate": True}}
    metrics = run_stages(tracked=False, data=data, studies=studies).metrics()["a"]
    assert metrics["temperature"] > 2
    assert metrics["calibration_error"] < 0.75 * metrics["calibration_error_before"]
    files = sorted(Path("photos/test").glob("*/*"))
    table = fitgap.load(".").predict(files)
    true = np.array([file.parent.name for file in files])
    flagged = table.probability_coat >= metrics["threshold"]
    assert flagged[true == "coat"].mean() == pytest.approx(metrics["threshold_recall"], abs=0.01)
    assert list(table.label == "coat") == list(flagged)
    assert metrics["threshold_recall_low"] < 0.9 < metrics["threshold_recall_high"]
    by_class = table.filter(like="probability_")
    confident = by_class.max(axis=1) >= metrics["pass_on_below"]
    assert (by_class.idxmax(axis=1) != "probability_" + true)[confident].mean() == pytest.approx(
        metrics["remaining_error"], abs=0.01
    )
    assert metrics["remaining_error"] < metrics["claimed_error"]
    report = " ".join(Path("reports/README.md").read_text().split())
    assert "to miss at most 10%" in report
    assert f"With it, the model finds {metrics['threshold_recall']:.1%} of coat" in report

    # Scrambled test labels must not move anything that is chosen.
    for number, path in enumerate(files):
        path.rename(Path("photos/test", ("shirt", "coat")[number % 2], path.name))
    shuffled = run_stages(tracked=False).metrics()["a"]
    for name in ("temperature", "threshold", "pass_on_below"):
        assert shuffled[name] == metrics[name]


@pytest.mark.slow
def test_deliver_best_follows_the_best_study_under_one_registered_model():
    write_folder(fashion(size=12), Path("photos"))
    studies = {"worst": {"weight_decay": 1e4}, "poor": {"weight_decay": 1, "train_size": 12}}
    sections = {"data": {"source": "photos"}, "deliver": "best"}
    project = run_stages(**sections, studies=studies)
    assert run_cli("gate").startswith("## poor: promoted")
    studies["good"] = {"weight_decay": 0.03}
    Path("params.yaml").write_text(json.dumps(sections | {"studies": studies}))
    with pytest.raises(UserError, match="deliver: best needs the results of every study"):
        fitgap.load(".", latest=True)
    run_stages()
    assert json.loads(Path("reports/summary.json").read_text())["study"] == "good"
    assert run_cli("gate").startswith("## good: promoted")
    assert run_cli("predict", "photos/test") == run_cli("predict", "photos/test", "--study", "good")
    versions = project.client.search_model_versions()
    assert {(version.name, version.tags["fitgap.study"]) for version in versions} == {
        ("fitgap-best", "poor"),
        ("fitgap-best", "good"),
    }
    assert "fitgap-best is now version 1" in run_cli("rollback")
