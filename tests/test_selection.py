"""Selection, resampling and refitting."""

import dataclasses

import numpy as np
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, recall_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.selection import Candidate, select
from fitgap.data.dataset import TEST
from fitgap.reporting.verdict import judge
from support import fashion, generated, take, train


def candidate(wrong, loss, decay, kind="cross_entropy"):
    mistakes = Mistakes.of(np.zeros(1000, int), np.isin(np.arange(1000), wrong).astype(int))
    return Candidate(mistakes, loss, kind, decay, parameters=10)


CANDIDATES = [
    candidate(range(100), loss=0.9, decay=0.001),
    # Two and four more mistakes, on other images: within a paired standard error.
    candidate(range(20, 122), loss=0.4, decay=0.01),
    candidate(range(20, 124), loss=0.5, decay=0.1),
    # The same mistakes and six more: within the unpaired standard error, not the paired one.
    candidate(range(106), loss=0.1, decay=1),
]


@pytest.mark.parametrize(("rule", "winner"), [("error", 0), ("loss", 1), ("one_standard_error", 2)])
def test_each_rule_picks_its_own_winner(rule, winner):
    assert select(CANDIDATES, rule) == winner
    assert select(CANDIDATES[::-1], rule) == 3 - winner


def test_losses_of_different_kinds_leave_it_to_the_stronger_decay():
    mixed = [dataclasses.replace(CANDIDATES[0], loss_kind="hinge"), *CANDIDATES[1:]]
    assert select(mixed, "loss") == 2


@pytest.mark.parametrize(
    "keys",
    [
        {"folds": 3, "refit": True},
        {"model": "mlp", "hidden": [16], "epochs": 8, "early_stopping": 2, "seeds": 2},
    ],
)
def test_shuffling_the_test_labels_changes_no_selection_weight_or_advice(keys):
    dataset = fashion()
    labels, test = dataset.labels.copy(), dataset.given == TEST
    labels[test] = np.random.default_rng(0).permutation(labels[test])
    true, shuffled = (
        train(data, sweep={"weight_decay": [1e-4, 0.01, 1]}, **keys)
        for data in (dataset, dataclasses.replace(dataset, labels=labels))
    )
    assert shuffled.metrics["test_error"] > true.metrics["test_error"] + 0.2
    assert shuffled.selected == true.selected
    for one, other in zip(true.stored.results, shuffled.stored.results, strict=True):
        weights = [(result.folder / "weights.safetensors").read_bytes() for result in (one, other)]
        assert weights[0] == weights[1]
    *advice, shift = judge(shuffled).findings
    assert advice == [one for one in judge(true).findings if one.key != shift.key]
    assert (shift.key, shift.change) == ("test_unlike_training", "")


class Decayed(ClassifierMixin, BaseEstimator):
    """Takes a weight decay in place of C, which depends on the number of images."""

    def __init__(self, decay=1.0):
        self.decay = decay

    def fit(self, x, y):
        self.model_ = LogisticRegression(C=1 / (len(y) * self.decay), tol=1e-9, max_iter=9999)
        self.classes_ = self.model_.fit(x, y).classes_
        return self

    def predict(self, x):
        return self.model_.predict(x)


def splits_of(results):
    return [
        tuple(one.predictions(side)["row"] for side in ("train", "validation")) for one in results
    ]


def skewed_points():
    """With outliers, so that standardising outside the folds would show."""
    dataset = generated("gaussians", 240)
    return dataclasses.replace(dataset, inputs=dataset.inputs[:, :12] ** 3)


@pytest.mark.parametrize("resampling", [{"folds": 4}, {"random_splits": 3}])
def test_cross_validated_errors_match_scikit_learns_on_the_same_folds(resampling):
    dataset = skewed_points()
    sweep = {"weight_decay": [1e-3, 0.1, 3]}
    view = train(dataset, loss="logistic", tolerance=1e-7, sweep=sweep, **resampling)
    for setting in view.settings:
        model = make_pipeline(StandardScaler(), Decayed(setting.recipe.weight_decay))
        scores = cross_val_score(
            model, dataset.inputs, dataset.labels, cv=splits_of(setting.results)
        )
        assert len(scores) == next(iter(resampling.values()))
        assert setting.values("validation_error") == pytest.approx(1 - scores)
        assert setting.validation.mistakes.error == pytest.approx(1 - scores.mean())
        for result, (rows, _) in zip(setting.results, splits_of(setting.results), strict=True):
            assert result.weights()["standardiser.mean"] == pytest.approx(
                dataset.inputs[rows].mean(0), abs=1e-4
            )
            assert not set(rows) & set(view.splits.test)


def test_nested_cross_validation_matches_scikit_learns_and_refits_on_everything():
    dataset, decays = skewed_points(), [30, 1, 1e-3]
    keys = {"loss": "logistic", "tolerance": 1e-7, "select": "error", "folds": 3}
    view = train(dataset, split={"test": 0}, sweep={"weight_decay": decays}, **keys)
    predicted, areas = np.full(len(dataset), -1), []
    for outer in view.in_role("outer"):
        fitted, held = (outer.predictions(side)["row"] for side in ("train", "test"))
        inner = [
            one for one in view.in_role("inner") if one.trial.outer_fold == outer.trial.outer_fold
        ]
        splits = splits_of(inner[:: len(decays)])
        assert all(set(np.concatenate(split)) == set(fitted) for split in splits)
        splits = [tuple(np.searchsorted(fitted, rows) for rows in split) for split in splits]
        model = make_pipeline(StandardScaler(), Decayed())
        search = GridSearchCV(model, {"decayed__decay": decays}, cv=splits)
        search.fit(dataset.inputs[fitted], dataset.labels[fitted])
        assert outer.recipe.weight_decay == search.best_params_["decayed__decay"]
        predicted[held] = search.predict(dataset.inputs[held])
        scaler, fitted_model = search.best_estimator_
        scores = fitted_model.model_.decision_function(scaler.transform(dataset.inputs[held]))
        areas.append(roc_auc_score(dataset.labels[held], scores))
    assert view.metrics["auc"] == pytest.approx(np.mean(areas), abs=1e-3)
    assert np.array_equal(view.test_predictions["predicted"], predicted)
    assert view.metrics["test_error"] == pytest.approx((predicted != dataset.labels).mean())
    assert len(view.delivered.predictions("train")["row"]) == len(dataset)
    assert "cross-validated error" in judge(view).claim


def test_a_refit_trains_the_winner_on_all_non_test_images_and_is_delivered():
    view = train(fashion(), refit=True, sweep={"weight_decay": [0.01, 100]})
    refit = view.delivered
    assert (refit.trial.role, refit.recipe.weight_decay) == ("refit", 0.01)
    assert np.array_equal(refit.predictions("train")["identity"], view.dataset.identities[:400])
    assert view.metrics["test_error"] == pytest.approx(refit.measure("test_error"))
    assert view.metrics["validation_error"] == pytest.approx(view.chosen.mean("validation_error"))


def test_the_first_seed_is_delivered_not_the_luckiest():
    view = train(fashion(), model="mlp", hidden=[2], epochs=1, seed=2, seeds=6)
    errors = view.chosen.values("validation_error")
    assert errors.argmin() != 0
    assert view.delivered.trial.seed == 2
    assert view.chosen.validation.mistakes.error == pytest.approx(errors.mean())


def test_keys_that_change_the_problem_each_have_a_winner():
    sweep = {"train_size": [None, 30], "label_noise": [0.4, 0], "weight_decay": [0.01, 1]}
    view = train(fashion(size=4), sweep=sweep)
    assert len(view.selected) == 4
    assert view.delivered.trial.problem == (None, 0, None)


def test_balanced_error_chooses_the_model_that_finds_the_rare_class():
    dataset = generated("gaussians", 3000)
    dataset = take(dataset, np.flatnonzero((dataset.labels == 0) | (np.arange(3000) % 10 == 0)))
    keys = {"dimensions": 2, "sweep": {"class_weight": [None, "balanced"]}}
    plain, balanced = (train(dataset, metric=name, **keys) for name in ("error", "balanced_error"))
    assert plain.delivered.recipe.class_weight is None
    assert balanced.delivered.recipe.class_weight == "balanced"
    advised = [{one.key for one in judge(view).findings} for view in (plain, balanced)]
    assert ["uneven_classes" in keys for keys in advised] == [True, False]

    test, metrics = balanced.test_predictions, balanced.metrics
    true, said = test["label"], test["predicted"]
    second = np.where(said == 1, test["confidence"], 1 - test["confidence"])
    assert metrics["auc"] == pytest.approx(roc_auc_score(true, second))
    assert [metrics["specificity"], metrics["sensitivity"]] == pytest.approx(
        recall_score(true, said, average=None)
    )
    error = 1 - balanced_accuracy_score(true, said)
    assert metrics["test_balanced_error"] == pytest.approx(error)
    assert balanced.delivered.measure("test_balanced_error") == pytest.approx(error)
    assert balanced.chosen.mean("validation_balanced_loss") == pytest.approx(
        balanced.chosen.validation.loss
    )
