"""Intervals and paired tests, by simulation and against SciPy and scikit-learn."""

import numpy as np
import pytest
from scipy import stats
from sklearn import calibration, metrics

from fitgap.analysis import classes, diagnosis, uncertainty
from fitgap.analysis.choice import Judge
from fitgap.analysis.evidence import Evidence, Point
from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.uncertainty import compare, interval
from fitgap.config.recipe import Recipe
from support import generated

SETS = 3000


def mistakes(wrong, groups=None):
    return Mistakes.of(np.zeros(len(wrong), int), np.asarray(wrong, int), groups=groups)


def coverage(draw, truth, sets=SETS):
    random = np.random.default_rng(0)
    return np.mean(
        [low <= truth <= high for low, high in (interval(draw(random)) for _ in range(sets))]
    )


def test_the_interval_is_wilsons():
    for wrong in (0, 7, 50):
        expected = stats.binomtest(wrong, 50).proportion_ci(method="wilson")
        assert interval(mistakes(np.arange(50) < wrong)) == pytest.approx(expected)


@pytest.mark.parametrize(("images", "error"), [(2000, 0.01), (200, 0.1), (100, 0.4), (1000, 0.2)])
def test_the_interval_covers_the_true_error(images, error):
    assert 0.93 <= coverage(lambda random: mistakes(random.random(images) < error), error) <= 0.97


def test_the_interval_covers_the_balanced_error_of_uneven_classes():
    labels, rates = np.repeat([0, 1, 2], [500, 150, 40]), np.array([0.03, 0.1, 0.4])

    def draw(random):
        wrong = random.random(len(labels)) < rates[labels]
        return Mistakes.of(labels, (labels + wrong) % 3, balanced=True)

    assert 0.93 <= coverage(draw, rates.mean()) <= 0.97


GROUPS = np.repeat(np.arange(50), np.random.default_rng(1).integers(3, 30, 50))


def correlated(random):
    """Each group has its own error rate, with a mean of 15%."""
    return random.random(len(GROUPS)) < random.beta(0.3, 1.7, 50)[GROUPS]


@pytest.mark.slow
def test_the_interval_covers_with_correlated_groups_where_wilsons_does_not():
    assert 0.90 <= coverage(lambda random: mistakes(correlated(random), GROUPS), 0.15) <= 0.98
    assert coverage(lambda random: mistakes(correlated(random)), 0.15, 300) < 0.7


def test_groups_with_no_mistake_count_as_one_image_each():
    assert interval(mistakes(np.zeros(len(GROUPS)), GROUPS))[1] == pytest.approx(0.075, abs=0.005)


def test_the_paired_test_is_mcnemars():
    first, second = np.arange(100) < 24, (np.arange(100) >= 14) & (np.arange(100) < 28)
    test = compare(mistakes(first), mistakes(second))
    assert test.p_value == pytest.approx(stats.binomtest(4, 18).pvalue)
    assert (test.difference, test.first_is_better) == (pytest.approx(0.1), False)
    assert compare(mistakes(first), mistakes(first)).p_value == 1


def alarms(draw, sets=SETS):
    random = np.random.default_rng(0)
    return np.mean([compare(*draw(random)).measurable for _ in range(sets)])


def test_the_paired_test_seldom_raises_a_false_alarm_and_finds_a_real_difference():
    def models(handicap):
        def draw(random):
            hardness = random.beta(0.5, 2, 500)
            return (mistakes(random.random(500) < hardness + extra) for extra in (0, handicap))

        return draw

    assert alarms(models(0)) <= 0.055
    assert alarms(models(0.08), 200) > 0.8


@pytest.mark.slow
def test_the_paired_test_seldom_raises_a_false_alarm_with_correlated_groups():
    def models(groups):
        return lambda random: (mistakes(correlated(random), groups) for _ in range(2))

    assert alarms(models(GROUPS)) <= 0.06
    assert alarms(models(None), 300) > 0.25


def test_resampling_in_several_passes_changes_nothing(monkeypatch):
    grouped = mistakes(correlated(np.random.default_rng(0)), GROUPS)
    at_once = interval(grouped)
    monkeypatch.setattr(uncertainty, "CELLS_A_PASS", 50 * 300)
    assert interval(grouped) == pytest.approx(at_once)


def test_class_measures_match_scikit_learns():
    random = np.random.default_rng(0)
    labels = random.choice(3, 500, p=[0.7, 0.2, 0.1])
    predicted = np.where(random.random(500) < 0.6, labels, random.integers(3, size=500))
    counts = classes.confusion(labels, predicted, 3)
    assert np.array_equal(counts, metrics.confusion_matrix(labels, predicted))
    recall = metrics.recall_score(labels, predicted, average=None)
    assert classes.class_errors(counts) == pytest.approx(1 - recall)
    balanced = Mistakes.of(labels, predicted, balanced=True).error
    assert balanced == pytest.approx(1 - metrics.balanced_accuracy_score(labels, predicted))
    tied = np.round(labels + random.normal(size=500))
    assert classes.auc(labels > 0, tied) == pytest.approx(metrics.roc_auc_score(labels > 0, tied))
    confidence = random.random(500)
    bins = classes.calibration(confidence, labels == predicted)
    expected = calibration.calibration_curve(labels == predicted, confidence, n_bins=10)
    assert np.array([bins.accuracy, bins.confidence]) == pytest.approx(np.array(expected))


def test_many_groups_get_the_interval_that_resampling_would_give(monkeypatch):
    groups = np.arange(1500) // 3
    grouped = mistakes((np.random.default_rng(0).random(500) < 0.2)[groups], groups)
    resampled = interval(grouped)
    monkeypatch.setattr(uncertainty, "MOST_RESAMPLED", 100)
    assert interval(grouped) == pytest.approx(resampled, abs=0.002)


@pytest.mark.parametrize(("models", "gain", "said"), [(8, 0, (0, 0.03)), (8, 0.1, (0.8, 1))])
def test_a_gain_is_seldom_claimed_for_the_luckiest_of_equal_models(models, gain, said):
    random, claims = np.random.default_rng(0), []
    for _ in range(1500):
        hardness = random.beta(0.5, 2, 500)
        judged = [
            mistakes(random.random(500) < hardness + gain * (at == 0)) for at in range(models)
        ]
        points = [
            Point(Recipe(weight_decay=at), 100, 0, 0, one, 1) for at, one in enumerate(judged)
        ]
        best = min(points, key=lambda point: point.validation.error)
        evidence = Evidence(best, judged[0], {}, 500, weakest=points[0], contenders=models)
        claims.append(next(diagnosis.decay(evidence)).key == "decay_helps_error")
    assert said[0] <= np.mean(claims) <= said[1]


def test_balanced_error_is_pooled_over_folds_that_lack_a_class():
    """Two of five folds hold the rare class, and the model always answers the common one."""
    folds = [
        {"row": 10 * fold + np.arange(10), "label": (np.arange(10) < 5 * (fold < 2)).astype(int)}
        for fold in range(5)
    ]
    judge = Judge(generated("xor"), "balanced_error")
    pooled = judge.pooled([one | {"predicted": np.zeros(10, int)} for one in folds])
    assert Mistakes.mean(pooled).error == pytest.approx(0.5)
