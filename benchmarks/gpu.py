"""python -m benchmarks.gpu: checks CUDA against the CPU, then times the two GPU targets.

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
from fitgap.config.recipe import USUAL_ENCODER, Recipe
from fitgap.data import sources
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import holdout_split
from fitgap.models.features import extractor
from fitgap.training.batches import Examples
from fitgap.training.fit import Learned, fit
from fitgap.training.machine import gpu_fault

SAME_OBJECTIVE = 0.01
STACKED = 16
# Dropout is left out: its masks differ between devices.
CHECKED: list[dict[str, Any]] = [
    {"model": "convnet", "batch_norm": True, "augment": True, "epochs": 1},
    {"model": "mlp", "optimizer": "adamw", "class_weight": "balanced", "epochs": 1},
    {"loss": "hinge", "penalty": "l1", "epochs": 1},
    {"optimizer": "sgd", "epochs": 1},
    {"optimizer": "exact"},
    {"optimizer": "exact", "penalty": "elastic_net", "loss": "logistic"},
]
PRETRAINED = {"encoder_size": 56, "epochs": 1, "augment": ["crop"], "precision": "float32"}
IMAGES_PRETRAINED = 512


def train(
    recipes: Sequence[Recipe], dataset: Dataset, split: SplitConfig, device: str
) -> tuple[float, list[Learned]]:
    """The outcomes are on the host, so the time includes all of the device's work."""
    start = time.perf_counter()
    splits = {
        side: Examples(torch.tensor(dataset.inputs[rows]), torch.tensor(dataset.labels[rows]))
        for side, rows in holdout_split(dataset, split).by_name().items()
    }
    outcomes = fit(recipes, splits, len(dataset.classes), device=device)
    return time.perf_counter() - start, outcomes


def agrees_with_the_cpu(sample: Dataset, device: str) -> bool:
    sound = True
    for keys in CHECKED:
        recipes = [Recipe(weight_decay=0.1, **keys).model_copy(update={"precision": "float32"})]
        on_cpu, first, second = (
            train(recipes, sample, SplitConfig(), where)[1][0] for where in ("cpu", device, device)
        )
        apart = abs(first.measures["objective"] / on_cpu.measures["objective"] - 1)
        repeats = all(
            np.array_equal(own, second.weights[key]) for key, own in first.weights.items()
        )
        print(f"{keys}: objective {apart:.3%} from the CPU's; repeats its bytes: {repeats}")
        sound &= apart <= SAME_OBJECTIVE and repeats
    return sound


def pretrained_agrees(sample: Dataset, device: str, name: str) -> bool:
    """An encoder's features, and one epoch of fine-tuning."""
    pixels, labels = sample.inputs[:IMAGES_PRETRAINED], sample.labels[:IMAGES_PRETRAINED]
    features, objectives = [], []
    for where in ("cpu", device):
        start = time.perf_counter()
        features.append(extractor(Recipe(features=name, encoder_size=56), where)(pixels))
        splits = {"train": Examples(torch.tensor(pixels), torch.tensor(labels))}
        (tuned,) = fit(
            [Recipe(model=name, **PRETRAINED)], splits, len(sample.classes), device=where
        )
        objectives.append(tuned.measures["objective"])
        print(f"{name} on {where}: {time.perf_counter() - start:.1f} s")
    apart = abs(features[0] - features[1]).max() / abs(features[0]).max()
    tuning = abs(objectives[1] / objectives[0] - 1)
    print(f"Features {apart:.3%} and fine-tuning's objective {tuning:.3%} from the CPU's")
    return max(apart, tuning) <= SAME_OBJECTIVE


def time_a_stack(sample: Dataset, device: str, epochs: int | None) -> None:
    default = load_params(init.TEMPLATES / "params.yaml").studies["convnet"].settings[0]
    recipes = [
        default.model_copy(update={"weight_decay": decay, "epochs": epochs or default.epochs})
        for decay in np.geomspace(1e-4, 0.1, STACKED).tolist()
    ]
    # The first run also loads the kernels.
    train(recipes[:1], sample, SplitConfig(), device)
    apart = sum(train([recipe], sample, SplitConfig(), device)[0] for recipe in recipes)
    together = train(recipes, sample, SplitConfig(), device)[0]
    print(
        f"{STACKED} convnets: {apart:.1f} s one after another, {together:.1f} s as a stack: "
        f"{apart / together:.1f}x, target 5x"
    )


def time_cifar(source: str, device: str, epochs: int) -> None:
    params = load_params(init.EXAMPLES / "cifar10-convnet.yaml")
    longer = {"epochs": epochs, "evaluate_every": epochs, "batch_size": 500, "learning_rate": 0.2}
    recipe = params.studies["convnet"].settings[0].model_copy(update=longer)
    dataset = sources.read(DataConfig(source=source))
    seconds, (outcome,) = train([recipe], dataset, params.split, device)
    reached = f"{1 - outcome.measures['test_error']:.1%}" if outcome.measures else outcome.status
    print(f"{dataset.title}: {reached} in {seconds:.0f} s, target 92% within 60 s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", default="cifar10", help="a folder, in place of the download")
    parser.add_argument("--cifar-epochs", type=int, default=100)
    parser.add_argument("--stack-epochs", type=int, help="the default study's by default")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses")
    parser.add_argument("--encoder", default=USUAL_ENCODER, help="none leaves it out")
    given = parser.parse_args()
    if given.device == "cuda" and (fault := gpu_fault()):
        parser.error(fault)
    card = torch.cuda.get_device_name() if given.device == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}")
    sample = sources.read(DataConfig(source="fashion-mnist-sample"))
    sound = agrees_with_the_cpu(sample, given.device)
    if given.encoder != "none":
        sound &= pretrained_agrees(sample, given.device, given.encoder)
    time_a_stack(sample, given.device, given.stack_epochs)
    time_cifar(given.cifar, given.device, given.cifar_epochs)
    sys.exit(0 if sound else "The device and the CPU disagree.")


if __name__ == "__main__":
    main()
