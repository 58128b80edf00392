"""python -m benchmarks.gpu: checks CUDA against the CPU, and times a stack and CIFAR-10.

It needs neither MLflow nor DVC.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fitgap.commands import init
from fitgap.config.params import DataConfig, SplitConfig
from fitgap.config.parsing import load_params
from fitgap.config.recipe import DEFAULT_ENCODER, Recipe
from fitgap.data import sources
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import holdout_split
from fitgap.models.features import build_extractor
from fitgap.training.batches import SplitRows
from fitgap.training.fit import StackJob, TrialOutput, fit
from fitgap.training.hardware import gpu_fault

RELATIVE_TOLERANCE = 0.01
STACK_SIZE = 16
# Dropout is left out: its masks differ between devices.
CHECKED_RECIPES: list[dict[str, Any]] = [
    {"model": "convnet", "batch_norm": True, "augment": True, "epochs": 1},
    {"model": "mlp", "optimizer": "adamw", "class_weight": "balanced", "epochs": 1},
    {"loss": "hinge", "penalty": "l1", "epochs": 1},
    {"optimizer": "sgd", "epochs": 1},
    {"optimizer": "exact"},
    {"optimizer": "exact", "penalty": "elastic_net", "loss": "logistic"},
]
FINE_TUNING: dict[str, Any] = {
    "encoder_size": 56,
    "epochs": 1,
    "augment": ["crop"],
    "precision": "float32",
}
NUM_ENCODED = 512


def train(
    recipes: Sequence[Recipe],
    dataset: Dataset,
    device: str,
    split_config: SplitConfig | None = None,
) -> list[TrialOutput]:
    """Trains one stack. Its outputs are on the host, so the device has finished on return."""
    rows_by_split = holdout_split(dataset, split_config or SplitConfig()).by_name()
    splits = {name: SplitRows(rows, dataset.labels[rows]) for name, rows in rows_by_split.items()}
    job = StackJob(
        list(recipes), table=dataset.inputs, splits=splits, classes=len(dataset.classes), seed=0
    )
    return fit(job, device)


def check_training(sample: Dataset, device: str) -> bool:
    """Returns whether the device reaches the CPU's objectives, and repeats its own weights."""
    passed = True
    for keys in CHECKED_RECIPES:
        recipe = Recipe(weight_decay=0.1, **keys).model_copy(update={"precision": "float32"})
        on_cpu = train([recipe], sample, "cpu")[0]
        first = train([recipe], sample, device)[0]
        second = train([recipe], sample, device)[0]
        difference = abs(first.measures["objective"] / on_cpu.measures["objective"] - 1)
        repeats = all(
            np.array_equal(first.weights[key], second.weights[key]) for key in first.weights
        )
        print(f"{keys}: objective {difference:.3%} from the CPU's; repeats its bytes: {repeats}")
        passed = passed and difference <= RELATIVE_TOLERANCE and repeats
    return passed


def check_encoder(sample: Dataset, device: str, name: str) -> bool:
    """Returns whether an encoder's features and an epoch of fine-tuning match the CPU's."""
    pixels = sample.inputs[:NUM_ENCODED]
    splits = {"train": SplitRows(np.arange(NUM_ENCODED), sample.labels[:NUM_ENCODED])}
    recipes = [Recipe(model=name, **FINE_TUNING)]
    job = StackJob(recipes, table=pixels, splits=splits, classes=len(sample.classes), seed=0)
    features, objectives = {}, {}
    for each_device in ("cpu", device):
        start = time.perf_counter()
        extract = build_extractor(Recipe(features=name, encoder_size=56), each_device)
        features[each_device] = extract(pixels)
        objectives[each_device] = fit(job, each_device)[0].measures["objective"]
        print(f"{name} on {each_device}: {time.perf_counter() - start:.1f} s")
    feature_difference = abs(features[device] - features["cpu"]).max() / abs(features["cpu"]).max()
    objective_difference = abs(objectives[device] / objectives["cpu"] - 1)
    print(
        f"Features {feature_difference:.3%} and fine-tuning's objective "
        f"{objective_difference:.3%} from the CPU's"
    )
    return max(feature_difference, objective_difference) <= RELATIVE_TOLERANCE


def time_stack(sample: Dataset, device: str, epochs: int | None) -> None:
    """Compares convnets that train one after another with the same ones as a stack."""
    default = load_params(init.TEMPLATES / "params.yaml").studies["convnet"].settings[0]
    recipes = [
        default.model_copy(update={"weight_decay": decay, "epochs": epochs or default.epochs})
        for decay in np.geomspace(1e-4, 0.1, STACK_SIZE).tolist()
    ]
    # The first run also loads the kernels, so it is not timed.
    train(recipes[:1], sample, device)

    start = time.perf_counter()
    for recipe in recipes:
        train([recipe], sample, device)
    in_turn = time.perf_counter() - start

    start = time.perf_counter()
    train(recipes, sample, device)
    stacked = time.perf_counter() - start
    print(
        f"{STACK_SIZE} convnets: {in_turn:.1f} s one after another, {stacked:.1f} s as a stack: "
        f"{in_turn / stacked:.1f}x"
    )


def time_cifar(source: str, device: str, epochs: int) -> None:
    params = load_params(init.EXAMPLES / "cifar10-convnet.yaml")
    changes = {"epochs": epochs, "evaluate_every": epochs, "batch_size": 500, "learning_rate": 0.2}
    recipe = params.studies["convnet"].settings[0].model_copy(update=changes)
    dataset = sources.read(DataConfig(source=source))
    start = time.perf_counter()
    output = train([recipe], dataset, device, params.split)[0]
    seconds = time.perf_counter() - start
    accuracy = f"{1 - output.measures['test_error']:.1%}" if output.measures else output.status
    print(f"{dataset.title}: {accuracy} in {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", default="cifar10", help="a folder, in place of the download")
    parser.add_argument("--cifar-epochs", type=int, default=100)
    parser.add_argument("--stack-epochs", type=int, help="the default study's by default")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses")
    parser.add_argument("--encoder", default=DEFAULT_ENCODER, help="none leaves it out")
    args = parser.parse_args()
    device_name = "CPU"
    if args.device == "cuda":
        fault = gpu_fault()
        if fault:
            parser.error(fault)
        device_name = torch.cuda.get_device_name()
    print(f"{device_name}, torch {torch.__version__}")

    sample = sources.read(DataConfig(source="fashion-mnist-sample"))
    checks = [check_training(sample, args.device)]
    if args.encoder != "none":
        checks.append(check_encoder(sample, args.device, args.encoder))
    time_stack(sample, args.device, args.stack_epochs)
    time_cifar(args.cifar, args.device, args.cifar_epochs)
    if not all(checks):
        sys.exit("The device and the CPU disagree.")


if __name__ == "__main__":
    main()
