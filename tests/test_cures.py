"""Cures, verdicts and forecasts: measured on validation, and never said to help by luck."""

import csv
import dataclasses
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML

from fitgap.analysis import cures, diagnosis
from fitgap.analysis.evidence import Effect, Evidence, Point
from fitgap.analysis.forecast import forecasts, neediest
from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.standing import cost_of_the_gap
from fitgap.analysis.uncertainty import change
from fitgap.config.params import SplitConfig
from fitgap.config.parsing import parse_study
from fitgap.config.recipe import Recipe
from fitgap.reporting import cures as advice
from fitgap.reporting.verdict import judge, judge_all
from fitgap.training import cures as treatment
from fitgap.training.cache import TrialCache
from fitgap.training.workers.local import ThisProcess
from projects import run_stages
from support import fashion, generated, run_study, train, write_folder

SWEEP = {"sweep": {"weight_decay": [1e-3, 0.1]}}


def wrong(marks):
    return Mistakes.of(np.zeros(len(marks), int), np.asarray(marks, int))


def first(share, images=2000):
    return wrong(np.arange(images) < share * images)


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize(
    ("keys", "shape", "expected"),
    [
        ({}, (28, 28, 1), "encoder augmentation HOG dropout smoothing smaller network L1"),
        (
            {"model": "convnet"},
            (32, 32, 3),
            "encoder augmentation dropout smoothing stopping smaller larger L1",
        ),
        ({"features": "resnet18.a1_in1k"}, (224, 224, 3), "middle dropout smoothing network L1"),
        (
            {"model": "resnet18.a1_in1k", "fine_tune": 2},
            (224, 224, 3),
            "augmentation smoothing stopping smaller larger",
        ),
        ({"loss": "hinge", "penalty": "l1"}, (2,), "dropout stopping network L2"),
        ({"model": "mine:build", "augment": True}, (8, 8, 1), "encoder smoothing stopping L1"),
    ],
)
def test_the_cures_that_apply(keys, shape, expected):
    names = (name for name in cures.CURES if name not in (cures.DECAY, cures.DOUBTFUL))
    applying = [name for name in names if cures.cured(name, Recipe(**keys), shape)]
    assert len(applying) == len(expected.split()), applying
    assert all(word in name for word, name in zip(expected.split(), applying, strict=True))


def test_what_the_sweep_has_tried_is_no_cure():
    swept = parse_study("a", {"model": "mlp", "sweep": {"width": [1, 2]}}).settings
    assert cures.cured("larger model", swept[0], (2,), swept) is None
    assert cures.cured(cures.DECAY, swept[0], (2,), swept) == swept[0]


def test_among_equal_models_the_best_of_eight_cures_seldom_seems_to_help():
    random = np.random.default_rng(0)

    def best_of_three():
        tried = map(wrong, random.random((3, 300)) < 0.5)
        return min(tried, key=lambda one: one.error)

    def fooled():
        winner = best_of_three()
        return any(change(best_of_three(), winner, 8).verdict == "helps" for _ in range(8))

    assert np.mean([fooled() for _ in range(400)]) <= 0.05


def test_folds_share_their_luck_and_the_interval_allows_for_it():
    random, half = np.random.default_rng(0), np.arange(200) < 100

    def found(folds):
        points, signs = random.normal(size=(2, 200, 50)), random.choice([-1, 1], 200)
        # Two models that go by the nearer class mean of the other fold, each on its own inputs.
        votes = ((own @ own.T * (half[:, None] != half)) @ signs for own in points)
        return change(*(wrong(np.sign(one) != signs) for one in votes), folds=folds)

    fooled = [np.mean([found(at).p_value < 0.05 for _ in range(400)]) for at in (False, True)]
    assert fooled[0] > 0.08 > 0.05 >= fooled[1]


def test_an_interval_covers_the_true_change_and_a_few_images_prove_nothing():
    random = np.random.default_rng(0)
    found = [change(wrong(one < 0.16), wrong(one < 0.2)) for one in random.random((500, 600))]
    assert np.mean([one.low <= -0.04 <= one.high for one in found]) >= 0.94
    assert np.mean([one.verdict == "helps" for one in found]) > 0.9
    assert all((one.p_value < 0.05) == (one.verdict == "helps") for one in found)
    alike = change(first(0, 10), first(0, 10))
    assert (alike.verdict, alike.low < -0.2) == ("cannot tell", True)
    one_group = dataclasses.replace(first(0.5), groups=np.arange(2000) // 1000)
    assert change(dataclasses.replace(one_group, wrong=np.zeros(2000)), one_group).high > 0


@pytest.mark.slow
def test_a_line_on_a_circle_is_cured_by_a_network_and_the_pasted_lines_give_that_model():
    dataset, study = generated("circle"), parse_study("a", {"cures": True, "folds": 2} | SWEEP)
    view = run_study(dataset, study, SplitConfig(), kept=(kept := TrialCache(Path("kept"))))
    step = judge(view).next_step
    assert (step.headline, step.untried) == ("What helps most: small network", False)
    assert "studies.a" in step.advice

    held_out = [one.predictions("validation")["row"].tolist() for one in view.chosen.results]
    for trial in view.stored.cures:
        assert trial.predictions("test") == {}
        assert trial.predictions("validation")["row"].tolist() == held_out[trial.trial.fold]
    assert len({one.recipe.weight_decay for one in view.cure_settings("dropout")}) >= 3

    followed = train(dataset, **YAML(typ="safe").load(step.change) | {"cures": False})
    measured = view.cured["small network"].validation.mistakes.error
    assert followed.chosen.validation.mistakes.error == pytest.approx(measured)
    assert followed.metrics["test_error"] < view.metrics["test_error"] - 0.2
    for name, setting in view.cured.items():
        lines = advice.study_lines(view, setting.recipe, [setting.recipe.weight_decay])
        (pasted,) = parse_study("a", YAML(typ="safe").load(lines)).settings
        assert pasted.effective_settings() | {
            "evaluate_every": 1
        } == setting.recipe.effective_settings() | {"evaluate_every": 1}, name

    class Idle(ThisProcess):
        def run(self, tasks, work):
            assert tasks == []
            return ()

    again = run_study(dataset, study, SplitConfig(), Idle("cpu"), kept)
    assert [one.digest for one in again.stored.cures] == [one.digest for one in view.stored.cures]


def test_what_the_budget_does_not_reach_is_called_untried(monkeypatch):
    monkeypatch.setattr(treatment, "BUDGET", 0.01)
    view = train(fashion(), cures=True, **SWEEP)
    assert (view.stored.cures, judge(view).next_step.key) == ((), "no_cure")
    told = " ".join(advice.untried(view, has_an_encoder=False))
    assert "needs a download" in told
    assert "cost of the study: augmentation, dropout" in told


def test_a_study_with_one_decay_has_others_tried_as_its_first_cure(monkeypatch):
    monkeypatch.setattr(treatment, "CURES", {cures.DECAY: cures.CURES[cures.DECAY]})
    step = judge(train(fashion(train=1200), weight_decay=300, cures=True)).next_step
    assert step.headline == "What helps most: weight decay"
    assert "weight_decay: [" in step.change


@pytest.mark.slow
def test_leaving_out_wrong_labels_is_measured_without_a_look_at_validation(monkeypatch):
    monkeypatch.setattr(treatment, "CURES", {cures.DOUBTFUL: cures.CURES[cures.DOUBTFUL]})
    dataset = fashion(("trouser", "bag"), train=400, test=0, size=12)
    flipped = np.arange(400) % 7 == 0
    write_folder(dataclasses.replace(dataset, labels=dataset.labels ^ flipped), Path("photos"))
    studies = {"a": {"weight_decay": 0.3, "cures": True}, "plain": SWEEP}
    project = run_stages(data={"source": "photos/train"}, studies=studies)

    (row,) = rows("reports/cures.csv")
    assert list(row)[:6] == ["study", "cure", "change", "change_low", "change_high", "verdict"]
    assert float(row["change_low"]) < float(row["change"]) < float(row["change_high"])
    dropped = [int(Path(one["path"]).stem) for one in rows("reports/doubtful-a.csv")]
    assert len(dropped) > 20
    assert flipped[dropped].mean() > 0.75
    splits = {one["path"]: one["side"] for one in rows("reports/labels.csv")}
    assert {splits[one["path"]] for one in rows("reports/doubtful-a.csv")} == {"train"}

    logged = {run.data.tags.get("fitgap.trial"): run.data for run in project.runs()}
    trials = rows("reports/cure-trials.csv")
    assert {one["role"] for one in trials} == {"cure", "screen", "curve"}
    for one in trials:
        error = logged[one["trial"]].metrics["validation_error"]
        assert error == pytest.approx(float(one["validation_error"]))
    assert {one["role"] for one in project.trials()} == {"holdout"}


def point(train, validation, images=2000, trained=8000):
    return Point(Recipe(), trained, train, train, first(validation, images), 0.3)


@pytest.mark.parametrize(
    ("after", "kind"),
    [
        (point(0.05, 0.08), "curable"),
        (point(0.09, 0.12), "harmless"),
        # Nothing closed the gap, or the images are too few.
        (point(0.0, 0.12), "cannot_tell"),
        (point(0.09, 0.12, images=50), "cannot_tell"),
    ],
)
def test_a_gap_is_costly_harmless_or_unknown(after, kind):
    before = point(0, 0.12, len(after.validation.rows))
    effect = Effect(cures.DECAY, before, after, change(after.validation, before.validation))
    evidence = Evidence(after, first(0.5), {"a": 1, "b": 1}, 2000, weakest=before)
    assert cost_of_the_gap(dataclasses.replace(evidence, effects=(effect,))).key == kind
    assert cost_of_the_gap(evidence).key == "cannot_tell"


def test_a_large_but_unproven_gain_from_more_data_is_not_called_small():
    curve = (point(0, 0.49, 50, trained=120),)
    evidence = Evidence(point(0, 0.45, 50, 245), first(0.8, 50), {"a": 1, "b": 1}, 2000)
    findings = diagnosis.diagnose(dataclasses.replace(evidence, learning_curve=curve))
    assert [one.key for one in findings if "data" in one.key] == ["more_data_unknown"]


def test_a_forecast_finds_a_power_law_and_its_range_holds_it():
    random, sizes, held, misses = np.random.default_rng(0), np.array([1, 2, 4, 8]) * 500, [], []
    for floor, power in random.uniform((0.02, 0.2), (0.3, 0.7), (60, 2)):
        true = floor + 0.25 * (np.r_[sizes, 8000, 16000] / 500) ** -power
        hardness = random.random(3000)
        own = (np.where(random.random(3000) < 0.2, random.random(3000), hardness) for _ in sizes)
        ahead = forecasts(sizes, [wrong(one < at) for one, at in zip(own, true, strict=False)])
        held += [one.low <= at <= one.high for one, at in zip(ahead, true[4:], strict=True)]
        misses.append(abs(ahead[0].error - true[4]))
        assert all(one.high - one.low < 0.13 for one in ahead)
    assert np.mean(held) >= 0.8
    assert np.median(misses) < 0.015
    assert neediest(np.array([0.1, 0.05, 0.1]), np.array([100, 10, 400])) == [1, 0]


def test_two_studies_of_one_model_make_one_statement_about_more_data():
    dataset = fashion(size=28)
    views = [train(dataset), train(dataset, sweep={"train_size": [20, None]})]
    assert all(judge(view).more_data for view in views)
    silent, speaking = judge_all(views)
    assert silent.more_data is None
    assert "with twice as many" in speaking.more_data.text
    assert views[1].label(views[1].chosen.recipe) == "train_size all"
