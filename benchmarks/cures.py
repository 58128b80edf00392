"""Does following "Next" lower the test error, and is a cure said to help where none can?"""

import dataclasses
import time
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from benchmarks.studies import trained
from fitgap.analysis.cures import DOUBTFUL
from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.uncertainty import compare
from fitgap.commands import init
from fitgap.config import paths
from fitgap.config.params import DataConfig, SplitConfig
from fitgap.config.recipe import USUAL_ENCODER
from fitgap.data import images, sources
from fitgap.data.dataset import DROPPED, TRAIN, Dataset
from fitgap.data.partition import Partition
from fitgap.reporting import cures
from fitgap.reporting.verdict import judge
from fitgap.utils.formatting import signed

Keys = dict[str, Any]
SEEDS, TOSSES = 3, 40
LINEAR = YAML(typ="safe").load(init.params_text(None, None))["studies"]["linear"]
PIXELS = {"input_size": 24, "sweep": {"weight_decay": [0.01, 0.1, 1, 10]}, "cures": True}
PROBE = {"features": USUAL_ENCODER, "encoder_size": 112, "weight_decay": "auto", "cures": True}
UNEVEN = {"metric": "balanced_error", "class_weight": "adjusted"}


def _following(
    root: Path, view: StudyAnalysis, keys: Keys, cure: str, split: SplitConfig
) -> StudyAnalysis:
    """As a user would: with the pasted lines, or without the images that the report lists."""
    dataset = view.dataset
    if cure == DOUBTFUL:
        given = np.array(dataset.given)
        given[cures.left_out(view)] = DROPPED
        dataset = dataclasses.replace(dataset, given=given)
    else:
        decays = [one.recipe.weight_decay for one in view.cure_settings(cure)]
        keys = YAML(typ="safe").load(cures.study_lines(view, view.cured[cure].recipe, decays))
    return trained(root, dataset, keys | {"cures": False}, split)


def follow(root: Path, title: str, dataset: Dataset, keys: Keys, split: SplitConfig) -> list[bool]:
    """For each cure that is said to help, whether it lowers the test error."""
    start = time.perf_counter()
    trained(root, dataset, keys | {"cures": False}, split)
    middle = time.perf_counter()
    view = trained(root, dataset, keys, split)
    costs = f"study {middle - start:.0f} s, cures {time.perf_counter() - middle:.0f} s"
    verdict, lowered, told = judge(view), [], []
    effects = sorted(verdict.evidence.effects, key=lambda one: one.change.size)
    for one in (one for one in effects if one.change.verdict == "helps"):
        before, after = view.weakest, view.chosen
        if one.cure in view.cured:
            before, after = after, _following(root, view, keys, one.cure, split).chosen
        test = compare(after.mistakes("test"), before.mistakes("test"))
        lowered.append(test.difference < 0)
        worse = ", MEASURABLY WORSE" * (test.measurable and test.difference > 0)
        told.append(f"{one.cure} {signed(one.change.size)}, then {signed(test.difference)}{worse}")
    print(
        f"- {title}, seed {split.seed} ({costs}): {verdict.headline}. "
        f"{verdict.next_step.headline}. "
        f"In points on validation, then on test: {'; '.join(told) or 'none is said to help'}.",
        flush=True,
    )
    return lowered


def _over_seeds(root: Path, dataset: Dataset, studies: dict[str, Keys]) -> None:
    lowered = [
        one
        for seed in range(SEEDS)
        for title, keys in studies.items()
        for one in follow(root, title, dataset, keys, SplitConfig(seed=seed))
    ]
    print(f"- Said to help, and lowered the test error: **{sum(lowered)} of {len(lowered)}**.")


def default(root: Path, _: int) -> None:
    _over_seeds(root, sources.read(DataConfig(source="fashion-mnist-sample")), {"Default": LINEAR})


def _photos(root: Path, data: DataConfig) -> Dataset:
    """Without the source's own split, so that each seed draws another."""
    with paths.use_project(root):
        dataset = sources.read(data)
        dataset = dataclasses.replace(dataset, given=np.full_like(dataset.given, TRAIN))
        return Partition.of(dataset, SplitConfig()).dataset


def clothing(root: Path, folder: Path) -> None:
    dataset = _photos(root, DataConfig(source=str(folder), image_size=112))
    _over_seeds(root, dataset, {"Clothing, encoder": PROBE, "Clothing, pixels": PIXELS})


def tiles(root: Path, folder: Path) -> None:
    dataset = _photos(root, DataConfig(source=str(folder), image_size=112, exclude=("*.png",)))
    studies = {"Tiles, encoder": PROBE | UNEVEN | {"folds": 3}, "Tiles, pixels": PIXELS | UNEVEN}
    _over_seeds(root, dataset, studies)


def coin_tosses(root: Path, _: int) -> None:
    sample, fooled = sources.read(DataConfig(source="fashion-mnist-sample")), 0
    models = [
        {},
        {"model": "mlp", "hidden": 32, "epochs": 10},
        {"folds": 2},
        {"model": "mlp", "hidden": 32, "epochs": 10, "folds": 2},
    ]
    for seed in range(TOSSES):
        random = np.random.default_rng(seed)
        rows = random.permutation(len(sample))[:500]
        dataset = Dataset(
            title="coin tosses",
            classes=["heads", "tails"],
            inputs=images.resize_all(sample.inputs[rows], 12),
            labels=random.integers(2, size=len(rows)),
            identities=sample.identities[rows],
            given=np.full(len(rows), TRAIN),
            names=list(map(str, rows)),
        )
        # Half have one decay, so that only the cures get to pick theirs.
        decays = [1e-3, 0.01, 0.1] if seed < TOSSES / 2 else [0.01]
        keys = models[seed % len(models)] | {"sweep": {"weight_decay": decays}}
        effects = judge(
            trained(root, dataset, keys | {"cures": True}, SplitConfig())
        ).evidence.effects
        if helping := [one.cure for one in effects if one.change.verdict == "helps"]:
            print(f"  Seed {seed}, {keys}: {helping}", flush=True)
            fooled += 1
    print(f"- A cure is said to help in **{fooled} of {TOSSES}** runs, target 1 in 20 at most.")
