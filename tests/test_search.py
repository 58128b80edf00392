"""`weight_decay: auto` and `learning_rate: auto`."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest

from fitgap.config.params import SplitConfig, grid_value
from fitgap.config.parsing import parse_study
from fitgap.data.dataset import TEST
from fitgap.errors import UserError
from fitgap.training.cache import TrialCache
from fitgap.training.search import MAX_ROUNDS, next_points
from support import fashion, generated, run_study, train

AUTO = {"sweep": {"weight_decay": "auto"}}


def searched(loss, first, keys):
    losses = {point: loss(*point) for point in first}
    for _ in range(MAX_ROUNDS):
        losses |= {point: loss(*point) for point in list(next_points(losses, keys))}
    return losses


@pytest.mark.parametrize("lowest", [-22, -13, -9, -6, -4, 1, 7])
def test_the_search_passes_an_edge_and_ends_at_the_lowest_loss(lowest):
    def loss(step):
        return 1 + math.log(math.cosh((step - lowest) / 6)) * (1 + (step > lowest))

    losses = searched(loss, [(-12,), (-8,), (-4,), (0,)], ["weight_decay"])
    assert min(losses.values()) <= 1.01
    assert len(losses) <= 11


def test_two_keys_are_searched_along_their_product_and_away_from_divergence():
    def loss(decay, rate):
        return (
            math.inf if rate > -9 else 1 + ((decay + rate + 17) / 8) ** 2 + ((rate + 12) / 16) ** 2
        )

    first = [(decay, rate) for decay in (-16, -12, -8, -4) for rate in (-8, -6, -4, -2)]
    losses = searched(loss, first, ["weight_decay", "learning_rate"])
    assert min(losses.values()) <= 1.01
    assert len(losses) <= 50


def test_auto_reaches_a_dense_grids_loss_with_a_third_of_its_trials():
    dense = train(fashion(), sweep={"weight_decay": list(map(grid_value, range(-20, 5)))})
    searched_study = train(fashion(), weight_decay="auto")
    best = [
        min(setting.validation.loss for setting in analysis.settings)
        for analysis in (searched_study, dense)
    ]
    assert best[0] <= 1.01 * best[1]
    assert 3 * len(searched_study.settings) <= len(dense.settings)
    assert searched_study.values("weight_decay") == sorted(searched_study.values("weight_decay"))


def test_a_search_is_blind_to_test_labels_and_resumes_without_training(capsys):
    dataset, cache = fashion(), TrialCache(Path("kept"))
    study = parse_study(
        "a", {"epochs": 2, "sweep": {"weight_decay": "auto", "learning_rate": "auto"}}
    )
    first = run_study(dataset, study, SplitConfig(), cache=cache)
    assert len(first.settings) > 16
    capsys.readouterr()
    again = run_study(dataset, study, SplitConfig(), cache=cache)
    assert capsys.readouterr().err == f"a: {len(first.stored.results)} trials already trained\n"
    assert [result.digest for result in again.stored.results] == [
        result.digest for result in first.stored.results
    ]
    labels = np.where(dataset.source_splits == TEST, np.roll(dataset.labels, 1), dataset.labels)
    shuffled = run_study(dataclasses.replace(dataset, labels=labels), study, SplitConfig())
    assert [setting.recipe for setting in shuffled.settings] == [
        setting.recipe for setting in first.settings
    ]


def test_each_outer_fold_searches_for_itself():
    analysis = train(generated("gaussians", 90), split={"test": 0}, folds=3, dimensions=40, **AUTO)
    tried = [
        {
            result.recipe.weight_decay
            for result in analysis.in_role("inner")
            if result.trial.outer_fold == fold
        }
        for fold in range(3)
    ]
    assert all(len(decays) > 4 for decays in tried)
    assert all(
        result.recipe.weight_decay in decays
        for result, decays in zip(analysis.stored.outer_folds, tried, strict=True)
    )
    assert len(set(map(frozenset, tried))) > 1


def test_auto_is_refused_where_it_means_nothing():
    with pytest.raises(UserError, match="learning_rate: has no effect"):
        parse_study("a", {"optimizer": "exact", "learning_rate": "auto"})
    with pytest.raises(UserError, match="epochs: should list one value or more"):
        parse_study("a", {"sweep": {"epochs": "auto"}})


def test_each_kind_of_loss_is_searched():
    analysis = train(
        fashion(), sweep={"loss": ["cross_entropy", "squared"], "weight_decay": "auto"}
    )
    kinds = [setting.recipe.loss for setting in analysis.settings]
    assert min(map(kinds.count, set(kinds))) > 4


def test_classes_that_a_line_separates_are_not_chased_to_ever_weaker_decay():
    analysis = train(fashion(("trouser", "sneaker")), **AUTO)
    assert min(analysis.values("weight_decay")) == 1e-3
    assert analysis.test_error.value < 0.01
