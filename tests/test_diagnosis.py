"""Each diagnosis fires on a case built for it, and none on a healthy one."""

import dataclasses

import numpy as np
import pytest
from ruamel.yaml import YAML

from fitgap.analysis import diagnosis
from fitgap.analysis.evidence import Evidence, Point
from fitgap.analysis.mistakes import Mistakes
from fitgap.config.params import SplitConfig
from fitgap.config.parsing import parse_study
from fitgap.config.recipe import Recipe
from fitgap.reporting.verdict import judge
from support import fashion, generated, train


def mistakes(error, images=2000):
    return Mistakes.of(np.zeros(images, int), (np.arange(images) < error * images).astype(int))


def point(
    train=0.04, validation=0.05, loss=0.2, curve=(0.5, 0.21, 0.2, 0.2), images=8000, **recipe
):
    recipe = Recipe(**{"model": "convnet", "weight_decay": 0.01} | recipe)
    return Point(
        recipe, images, train, train, mistakes(validation), loss, dict(enumerate(curve, 1))
    )


HEALTHY = Evidence(point(), mistakes(0.5), {"cat": 4000, "dog": 4000}, test_units=2000)
NOISY = dataclasses.replace(point(label_noise=0.2), noise_floor=0.2)
SWEPT = {"weight_decay": [0, 0.01, 0.1]}

CASES = [
    ({}, []),
    ({"chosen": point(0.0, 0.1)}, ["overfits", "more_data_would_help"]),
    ({"chosen": point(0.3, 0.31)}, ["underfits", "more_data_would_not_help"]),
    ({"chosen": point(0.3, 0.31), "bayes_error": 0.29}, []),
    ({"chosen": point(0.2, 0.25)}, ["underfits", "overfits", "more_data_would_help"]),
    ({"baseline": mistakes(0.051)}, ["no_better_than_baseline"]),
    (
        {
            "chosen": dataclasses.replace(point(0), validation=mistakes(0, 4)),
            "baseline": mistakes(0.5, 4),
        },
        ["too_few_to_validate"],
    ),
    ({"refit_images": 20_000}, ["refit_outgrew_train_size"]),
    (
        {"weakest": point(0, 0.09, weight_decay=0), "swept": SWEPT},
        ["overfits_without_decay", "decay_helps_error"],
    ),
    ({"weakest": point(loss=0.4, weight_decay=0), "swept": SWEPT}, ["decay_helps_loss"]),
    ({"weakest": point(weight_decay=0), "swept": SWEPT}, ["decay_helps_nothing"]),
    ({"swept": SWEPT}, []),
    ({"swept": {"weight_decay": [0, 0.01]}}, ["edge_of_range"]),
    ({"swept": {"learning_rate": [0.05, 0.1]}}, ["edge_of_range"]),
    ({"swept": SWEPT, "chosen": point(weight_decay=0)}, []),
    ({"chosen": point(curve=(0.5, 0.2, 0.25, 0.3))}, ["validation_loss_rose"]),
    ({"chosen": point(curve=(0.5, 0.2, 0.25, 0.3), early_stopping=2)}, []),
    ({"chosen": point(curve=(0.5, 0.4, 0.3, 0.2))}, ["not_converged"]),
    ({"chosen": dataclasses.replace(point(), converged=False)}, ["not_converged"]),
    ({"chosen": point(0, 0, curve=(0.5, 0.4, 0.3, 0.2)), "swept": {"width": [1, 2]}}, []),
    ({"diverged": ["learning_rate 9"]}, ["diverged"]),
    ({"test_units": 40}, ["test_set_too_small"]),
    ({"less_data": point(0.03, 0.08, images=4000)}, ["more_data_would_help"]),
    ({"less_data": point(images=4000)}, ["more_data_would_not_help"]),
    ({"class_counts": {"cat": 7000, "dog": 1000}}, ["uneven_classes"]),
    # A model that ignores wrong labels has a high train error; one that memorises them has none.
    ({"chosen": dataclasses.replace(NOISY, train_error=0.22)}, []),
    ({"chosen": NOISY}, ["overfits", "more_data_would_help"]),
]


@pytest.mark.parametrize(("change", "expected"), CASES)
def test_a_case_gives_its_diagnoses_and_no_others(change, expected):
    findings = diagnosis.diagnose(dataclasses.replace(HEALTHY, **change))
    assert [finding.key for finding in findings] == expected
    for finding in findings:
        assert any(letter.isdigit() for letter in finding.text)
        advised = YAML(typ="safe").load(finding.change) or {}
        SplitConfig(**advised.pop("split", {}))
        parse_study("advised", {"model": "convnet"} | advised)


def test_the_upturn_and_the_edge_are_named():
    evidence = dataclasses.replace(
        HEALTHY, chosen=point(curve=(0.5, 0.2, 0.25, 0.3)), swept={"weight_decay": [0, 0.01]}
    )
    edge, upturn = diagnosis.diagnose(evidence)
    assert edge.change == "sweep: {weight_decay: [0, 0.01, 0.1]}"
    assert upturn.headline == "Validation loss turned upward at epoch 2"


def test_overfitting_at_the_strongest_decay_is_first_told_to_widen_the_sweep():
    points = {"chosen": point(0, 0.1), "weakest": point(0, 0.2, weight_decay=0)}
    evidence = dataclasses.replace(HEALTHY, **points, swept={"weight_decay": [0, 0.01]})
    assert next(one.key for one in diagnosis.diagnose(evidence) if one.change) == "edge_of_range"


def test_a_network_that_learned_nothing_is_told_to_take_smaller_steps():
    first, *_ = diagnosis.diagnose(dataclasses.replace(HEALTHY, chosen=point(0.5, 0.5)))
    assert (first.key, first.change) == ("no_better_than_baseline", "learning_rate: 0.005")


@pytest.mark.parametrize(("test", "fires"), [(0.15, True), (0.005, True), (0.06, False)])
def test_test_images_unlike_the_others(test, fires):
    assert any(diagnosis.shift(mistakes(0.05), mistakes(test), "error")) is fires


def test_a_few_images_do_not_prove_a_shift():
    assert not any(diagnosis.shift(mistakes(0, 20), mistakes(0.15, 20), "error"))


def test_real_studies_get_the_verdict_that_they_deserve():
    healthy = judge(train(generated("gaussians", 6000), dimensions=4))
    assert (healthy.headline, healthy.findings) == ("No clear overfitting", [])
    assert judge(train(fashion(size=28))).headline.startswith("Overfits; cannot tell")
    assert judge(train(generated("circle", 2000))).headline == "No better than the baseline"
    restrained = judge(train(fashion(train=1400), weight_decay=30))
    advice = "Try weaker decay (untried). In params.yaml, under studies.study"
    assert (restrained.headline, restrained.next_step.advice) == ("Underfits", advice)


def test_the_verdict_owns_up_to_a_refit_that_outgrew_train_size():
    verdict = judge(train(fashion(), train_size=20, refit=True))
    assert "smaller training set than the claim" in verdict.cautions
    assert "are for 20 training images. The delivered model was refitted on all 400" in " ".join(
        verdict.paragraphs()
    )


def test_more_data_is_judged_against_a_clearly_smaller_set():
    verdict = judge(train(fashion(), sweep={"train_size": [12, 310, None]}))
    assert "From 12 to 317 training images" in " ".join(verdict.paragraphs())
