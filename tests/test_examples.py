"""Every example, shrunken: the bundled sample stands in for the large data sets."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from fitgap.commands import init
from fitgap.config.parsing import load_params
from fitgap.data import sources
from fitgap.data.sources.denoised import real_or_denoised
from fitgap.reporting import figures, verdict
from fitgap.reporting.figures import style
from support import REPOSITORY, fashion, run_study

pytestmark = pytest.mark.slow


def shrunken(recipe):
    changes = {"epochs": min(recipe.epochs, 3), "max_iterations": 150, "batch_size": 25}
    if recipe.train_size:
        changes["train_size"] = recipe.train_size // 5
    return recipe.model_copy(update=changes)


def run_example(name):
    init.create_project(Path("project"), example=name)
    params = load_params(Path("project/params.yaml"))
    studies = list(params.studies.values())
    if params.data.source in init.EXAMPLE_FOR_SOURCE:
        dataset = sources.read(params.data)
    else:
        classes = ("pullover", "coat") if params.data.classes else None
        dataset = fashion(classes, 700, 200, size=14)
        if params.data.task == "denoised":
            dataset = real_or_denoised(dataset, params.data.noise)
        # The encoder has a test of its own, which may need the network.
        studies = [
            dataclasses.replace(study, settings=tuple(map(shrunken, study.settings)))
            for study in studies
            if not study.settings[0].uses_encoder
        ]
    split = params.split.model_copy(update={"validation": 0.2})
    return {study.name: run_study(dataset, study, split) for study in studies}


def error(view):
    return view.metrics["test_error"]


def beats_the_baseline(views):
    assert all(error(view) < 0.6 * view.baselines["majority class"] for view in views.values())


def only_the_mlp_bends(views):
    assert 0.4 < error(views["linear"]) < 0.6
    assert error(views["mlp"]) < 0.05


def decay_widens_the_margin(views):
    view = views["linear"]
    for loss in ("logistic", "hinge"):
        norms = [one.mean("weight_norm") for one in view.decay_line(view.best_with(loss=loss))]
        assert (np.diff(norms) < 0).all()


def l1_is_sparse(views):
    zeros = {
        one.recipe.penalty: one.mean("sparsity")
        for one in views["priors"].settings
        if one.recipe.weight_decay == 0.03
    }
    assert zeros["l2"] < 0.05 < 0.5 < zeros["elastic_net"] < zeros["l1"]


def data_nears_bayes_and_dimensions_leave_it(views):
    bayes = views["more-data"].baselines["Bayes error"]
    by_size, by_dimensions = (
        [setting.mean("test_error") - bayes for setting in view.settings] for view in views.values()
    )
    assert (np.diff(by_size) < 0).all()
    assert abs(by_size[-1]) < 0.02
    assert (np.diff(by_dimensions[2:]) > 0).all()
    assert abs(by_dimensions[2]) < 0.03 < 0.1 < by_dimensions[-1]


def the_convnet_sees_the_denoising(views):
    assert error(views["convnet"]) < 0.25


def more_data_helps(views):
    small, large = (views["linear"].best_with(train_size=size) for size in (20, None))
    assert large.mean("test_error") < small.mean("test_error") - 0.1


def width_fits_better(views):
    narrow, *_, wide = views["mlp"].settings
    assert wide.mean("train_error") < narrow.mean("train_error") - 0.2


SHOWS = {
    "airplane-automobile": (
        decay_widens_the_margin,
        {"margins", "weight-norm", "error-by-decay-2"},
    ),
    "bands": (only_the_mlp_bends, {"boundary-1"}),
    "capacity": (width_fits_better, {"error-by-width", "filters"}),
    "cifar10-convnet": (beats_the_baseline, {"filters", "confusion"}),
    "cifar10-linear": (beats_the_baseline, {"weights"}),
    "circle": (only_the_mlp_bends, {"boundary-1"}),
    "classroom": (beats_the_baseline, {"error-by-decay", "loss-by-epoch-chosen"}),
    "denoised": (the_convnet_sees_the_denoising, {"calibration"}),
    "dimensions": (
        data_nears_bayes_and_dimensions_leave_it,
        {"error-by-dimensions", "error-by-train-size"},
    ),
    "fashion-convnet": (beats_the_baseline, {"filters"}),
    "features": (beats_the_baseline, {"error-by-decay"}),
    "mnist-convnet": (beats_the_baseline, {"filters"}),
    "mnist-linear": (beats_the_baseline, {"weights"}),
    "more-data": (more_data_helps, {"error-by-train-size", "heat-map"}),
    "priors": (l1_is_sparse, {"sparsity", "error-by-penalty"}),
    "structure": (beats_the_baseline, {"filters"}),
    "xor": (only_the_mlp_bends, {"boundary-1"}),
}


@pytest.mark.parametrize("name", init.example_names())
def test_an_example_shows_what_it_is_for(name):
    views, (check, wanted) = run_example(name), SHOWS[name]
    check(views)
    assert all(verdict.judge(view).claim for view in views.values())
    with style.house_style():
        drawn = {plate.name for view in views.values() for _, plate in figures.study_figures(view)}
    assert wanted <= drawn


def test_the_docs_list_every_example():
    page = (REPOSITORY / "docs/examples.md").read_text()
    assert [name for name in init.example_names() if f"`{name}`" not in page] == []
