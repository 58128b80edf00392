"""Each rule of the diagnosis fires on a case built for it, and none fires on a healthy study."""

import json
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import TypeAdapter
from ruamel.yaml import YAML

from fitgap.analysis.diagnosis import check_shift, diagnose
from fitgap.analysis.evidence import Evidence, SettingStats
from fitgap.analysis.findings import Finding
from fitgap.analysis.summary import summarize_study
from fitgap.analysis.uncertainty import Mistakes, estimate_error
from fitgap.config.params import SplitConfig
from fitgap.config.parsing import parse_study
from fitgap.config.recipe import Recipe
from fitgap.reporting.findings import describe_finding
from fitgap.reporting.verdict import describe_verdict
from support import fashion, generated, train

# All that the words for a finding read of its study.
STUDY = SimpleNamespace(name="study", metric_name="error", cross_validated=False)
FINDING_FROM_JSON = TypeAdapter(Finding)


def make_mistakes(error, images=2000):
    return Mistakes.of(np.zeros(images, int), (np.arange(images) < error * images).astype(int))


def setting(
    train=0.04, validation=0.05, loss=0.2, curve=(0.5, 0.21, 0.2, 0.2), images=8000, **keys
):
    return SettingStats(
        recipe=Recipe(**{"model": "convnet", "weight_decay": 0.01} | keys),
        train_images=images,
        train_error=train,
        train_error_clean=train,
        validation=make_mistakes(validation),
        validation_loss=loss,
        loss_curve=dict(enumerate(curve, 1)),
    )


HEALTHY = Evidence(setting(), make_mistakes(0.5), {"cat": 4000, "dog": 4000}, test_size=2000)
NOISY = replace(setting(label_noise=0.2), noise_floor=0.2)
SWEPT = {"weight_decay": [0, 0.01, 0.1]}
RISING_LOSS = (0.5, 0.2, 0.25, 0.3)
FALLING_LOSS = (0.5, 0.4, 0.3, 0.2)

# What differs from HEALTHY, and the keys of the findings that follow.
CASES = [
    ({}, []),
    ({"chosen": setting(0.0, 0.1)}, ["overfits", "more_data_would_help"]),
    ({"chosen": setting(0.3, 0.31)}, ["underfits", "more_data_would_not_help"]),
    ({"chosen": setting(0.3, 0.31), "bayes_error": 0.29}, []),
    ({"chosen": setting(0.2, 0.25)}, ["underfits", "overfits", "more_data_would_help"]),
    ({"baseline": make_mistakes(0.051)}, ["no_better_than_baseline"]),
    (
        {
            "chosen": replace(setting(0), validation=make_mistakes(0, 4)),
            "baseline": make_mistakes(0.5, 4),
        },
        ["too_few_to_validate"],
    ),
    ({"refit_images": 20_000}, ["refit_outgrew_train_size"]),
    (
        {"weakest": setting(0, 0.09, weight_decay=0), "swept": SWEPT},
        ["overfits_without_decay", "decay_helps_error"],
    ),
    ({"weakest": setting(loss=0.4, weight_decay=0), "swept": SWEPT}, ["decay_helps_loss"]),
    ({"weakest": setting(weight_decay=0), "swept": SWEPT}, ["decay_helps_nothing"]),
    ({"swept": SWEPT}, []),
    ({"swept": {"weight_decay": [0, 0.01]}}, ["edge_of_range"]),
    ({"swept": {"learning_rate": [0.05, 0.1]}}, ["edge_of_range"]),
    ({"swept": SWEPT, "chosen": setting(weight_decay=0)}, []),
    ({"chosen": setting(curve=RISING_LOSS)}, ["validation_loss_rose"]),
    ({"chosen": setting(curve=RISING_LOSS, early_stopping=2)}, []),
    ({"chosen": setting(curve=FALLING_LOSS)}, ["not_converged"]),
    ({"chosen": replace(setting(), converged=False)}, ["not_converged"]),
    ({"chosen": setting(0, 0, curve=FALLING_LOSS), "swept": {"width": [1, 2]}}, []),
    ({"diverged": ("learning_rate 9",)}, ["diverged"]),
    ({"test_size": 40}, ["test_set_too_small"]),
    ({"with_less_data": (setting(0.03, 0.08, images=4000),)}, ["more_data_would_help"]),
    ({"with_less_data": (setting(images=4000),)}, ["more_data_would_not_help"]),
    ({"class_counts": {"cat": 7000, "dog": 1000}}, ["uneven_classes"]),
    # A model that ignores wrong labels has a high train error. One that memorises them does not.
    ({"chosen": replace(NOISY, train_error=0.22)}, []),
    ({"chosen": NOISY}, ["overfits", "more_data_would_help"]),
]


def describe_findings(**changes):
    return [describe_finding(finding, STUDY) for finding in diagnose(replace(HEALTHY, **changes))]


def verdict_of(analysis):
    return describe_verdict(summarize_study(analysis))


@pytest.mark.parametrize(("changes", "expected"), CASES)
def test_a_case_gives_its_findings_with_numbers_and_valid_advice(changes, expected):
    findings = describe_findings(**changes)
    assert [finding.key for finding in findings] == expected
    for finding in findings:
        assert any(character.isdigit() for character in finding.text)
        advised = YAML(typ="safe").load(finding.change) or {}
        SplitConfig(**advised.pop("split", {}))
        parse_study("advised", {"model": "convnet"} | advised)


def test_every_finding_survives_the_summarys_cache():
    for changes, _ in CASES:
        for finding in diagnose(replace(HEALTHY, **changes)):
            stored = json.loads(json.dumps(asdict(finding)))
            assert FINDING_FROM_JSON.validate_python(stored) == finding


def test_the_edge_and_the_epoch_of_the_lowest_loss_are_named():
    edge, rise = describe_findings(
        chosen=setting(curve=RISING_LOSS), swept={"weight_decay": [0, 0.01]}
    )
    assert edge.change == "sweep: {weight_decay: [0, 0.01, 0.1]}"
    assert rise.headline == "Validation loss turned upward at epoch 2"


def test_overfitting_at_the_strongest_decay_is_first_advised_to_widen_the_sweep():
    findings = describe_findings(
        chosen=setting(0, 0.1),
        weakest=setting(0, 0.2, weight_decay=0),
        swept={"weight_decay": [0, 0.01]},
    )
    assert next(finding.key for finding in findings if finding.change) == "edge_of_range"


def test_a_network_that_learned_nothing_is_advised_to_lower_its_learning_rate():
    first = describe_findings(chosen=setting(0.5, 0.5))[0]
    assert (first.key, first.change) == ("no_better_than_baseline", "learning_rate: 0.005")


@pytest.mark.parametrize(
    ("validation_error", "test_error", "images", "is_shift"),
    [
        (0.05, 0.15, 2000, True),
        (0.05, 0.005, 2000, True),
        (0.05, 0.06, 2000, False),
        (0, 0.15, 20, False),
    ],
)
def test_a_shift_needs_a_large_difference_on_enough_images(
    validation_error, test_error, images, is_shift
):
    validation = estimate_error(make_mistakes(validation_error, images))
    test = estimate_error(make_mistakes(test_error, images))
    assert any(check_shift(validation, test)) is is_shift


def test_real_studies_get_the_right_verdict():
    healthy = verdict_of(train(generated("gaussians", 6000), dimensions=4))
    assert (healthy.headline, healthy.findings) == ("No clear overfitting", [])
    assert verdict_of(train(fashion(size=28))).headline.startswith("Overfits; cannot tell")
    assert verdict_of(train(generated("circle", 2000))).headline == "No better than the baseline"
    underfit = verdict_of(train(fashion(train=1400), weight_decay=30))
    advice = "Try weaker decay (untried). In params.yaml, under studies.study"
    assert (underfit.headline, underfit.next_step.advice) == ("Underfits", advice)


def test_the_verdict_says_when_a_refit_used_more_than_train_size():
    verdict = verdict_of(train(fashion(), train_size=20, refit=True))
    assert "smaller training set than the claim" in verdict.cautions
    expected = "are for 20 training images. The delivered model was refitted on all 400"
    assert expected in " ".join(verdict.paragraphs)


def test_more_data_is_judged_against_a_clearly_smaller_set():
    verdict = verdict_of(train(fashion(), sweep={"train_size": [12, 310, None]}))
    assert "From 12 to 317 training images" in " ".join(verdict.paragraphs)
