"""Whether claims hold: on a later batch, under shuffled names, and for labels that mean nothing."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML

import fitgap
from benchmarks.published import read_solar_cells
from benchmarks.timing import time_command
from fitgap.commands.planner import choose_plan
from fitgap.commands.survey import Machine, Survey
from fitgap.config import paths
from fitgap.config.params import DataConfig
from fitgap.config.parsing import parse_params
from fitgap.data import order, sources
from fitgap.data.dataset import Dataset
from fitgap.stages import download, report, split, train
from fitgap.utils.escaping import write_csv
from fitgap.utils.files import read_json
from fitgap.utils.formatting import percent

NUM_BATCHES = 5
NUM_SHUFFLES = 100
NUM_COIN_TOSS_SEEDS, NUM_COIN_TOSS_IMAGES, COIN_TOSS_SIZE = 100, 300, 12


def _format_interval(metrics: dict[str, float], key: str) -> str:
    low, high = percent(metrics[f"{key}_low"]), percent(metrics[f"{key}_high"])
    return f"{percent(metrics[key])} ({low} to {high})"


def later_batches(root: Path, solar: Path) -> None:
    """Runs `fitgap fit` without each fifth of the solar cells, and then predicts that fifth."""
    cells = read_solar_cells(solar)
    errors: dict[str, list[float]] = {"error": [], "balanced_error": []}
    claims, features = [], None
    for number, batch in enumerate(np.array_split(np.arange(len(cells)), NUM_BATCHES), 1):
        manifest, project = root / f"cells-{number}.csv", root / f"project-{number}"
        write_csv(manifest, ["path", "label"], cells[: batch[0]] + cells[batch[-1] + 1 :])
        # The images are mostly the same, so their features need not be computed again.
        if features:
            shutil.copytree(features, project / ".fitgap/features")
        features = project / ".fitgap/features"
        time_command("fitgap", "fit", manifest, "--into", project, cwd=root)

        summary = read_json(project / "reports/summary.json")
        metrics = read_json(project / "reports/metrics.json")[summary["study"]]
        answers = fitgap.load(project).predict([cells[row]["path"] for row in batch])
        labels = np.array([cells[row]["label"] for row in batch])
        wrong, is_defective = answers.label.to_numpy() != labels, labels == "defective"
        errors["error"].append(wrong.mean())
        errors["balanced_error"].append(
            (wrong[is_defective].mean() + wrong[~is_defective].mean()) / 2
        )
        recall = (answers.probability_defective[is_defective] >= metrics["threshold"]).mean()
        claims.append(summary)
        print(
            f"- Without fifth {number}: claimed {summary['metric']} "
            f"{_format_interval(summary, 'error')}, and "
            f"{percent(errors[summary['metric']][-1])} on the fifth. Stated recall "
            f"{_format_interval(metrics, 'threshold_recall')}, and {percent(recall)} on the fifth.",
            flush=True,
        )
    # The classes are about three to one, so the metric depends on which fifth is left out.
    for metric, values in errors.items():
        mean = float(np.mean(values))
        intervals = [(c["error_low"], c["error_high"]) for c in claims if c["metric"] == metric]
        holding = sum(low <= mean <= high for low, high in intervals)
        print(
            f"- The mean {metric} is {percent(mean)}: {holding} of {len(intervals)} claims hold it."
        )


def false_orders(root: Path, solar: Path) -> None:
    """Counts how often an order is found in class folders whose files have shuffled names."""
    write_csv(root / "cells.csv", ["path", "label"], read_solar_cells(solar))
    with paths.use_project(root):
        cells = sources.read(DataConfig(source="cells.csv"))
        fashion = sources.read(DataConfig(source="fashion-mnist-sample"))
    fashion = dataclasses.replace(fashion, file_info=np.full((len(fashion), 4), 28))
    print(f"- Solar cells as published: {'an' if _has_order(cells) else 'no'} order is found.")
    random = np.random.default_rng(0)
    for title, dataset in (("Solar cells", cells), ("Fashion-MNIST", fashion)):
        found = 0
        for _ in range(NUM_SHUFFLES):
            numbers = random.permutation(len(dataset))
            names = [f"{label}/{n}.png" for label, n in zip(dataset.labels, numbers, strict=True)]
            found += _has_order(dataclasses.replace(dataset, names=names))
        print(f"- {title}: an order is found in {found} of {NUM_SHUFFLES} shuffles.", flush=True)


def _has_order(dataset: Dataset) -> bool:
    items = order.Items.in_order(dataset, np.arange(len(dataset)), dataset.labels)
    return order.neighbours_are_alike(items)


def coin_toss_claims(root: Path) -> None:
    """Counts how often the claim of `fit`'s plan holds 50%, when labels are coin tosses.

    The images are noise. Each study keeps its folds, its choice of decay and its calibration, but
    is a linear model on thumbnails of a size of its own, which stand in for its features.
    """
    half = NUM_COIN_TOSS_IMAGES // 2
    survey = Survey(NUM_COIN_TOSS_IMAGES, [half, half], False, False, COIN_TOSS_SIZE)
    plan = choose_plan(survey, Machine(), None)
    tree = YAML(typ="safe").load(plan.params_text("noise.npz"))
    for name, size in (
        ("pixels", 5),
        ("convnet", 8),
        ("encoder", COIN_TOSS_SIZE),
        ("attention", 10),
    ):
        keys = tree["studies"][name]
        tree["studies"][name] = {key: keys[key] for key in ("folds", "refit", "calibrate")} | {
            "input_size": size,
            "sweep": {"weight_decay": [0.01, 0.1, 1, 10]},
        }
    params = parse_params(tree)

    claims = []
    for seed in range(NUM_COIN_TOSS_SEEDS):
        random, project = np.random.default_rng(seed), root / str(seed)
        project.mkdir()
        shape = (NUM_COIN_TOSS_IMAGES, COIN_TOSS_SIZE, COIN_TOSS_SIZE)
        images = random.integers(256, size=shape, dtype=np.uint8)
        np.savez(project / "noise.npz", x=images, y=random.integers(2, size=len(images)))
        with paths.use_project(project):
            download.run(params)
            split.run(params)
            for name in params.studies:
                train.run(params, name, tracked=False)
            claim = report.load_summary(params).delivered.claim
        assert claim
        claims.append(claim.error)
        shutil.rmtree(project)
    holding = sum(error.low <= 0.5 <= error.high for error in claims)
    print(
        f"- The interval holds 50% for {holding} of {len(claims)} seeds. The mean claim is "
        f"{percent(float(np.mean([error.value for error in claims])))}."
    )
