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

from fitgap.data import sources
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import plain_split
from fitgap.learning.batches import Examples
from fitgap.learning.fit import Learned, fit
from fitgap.project import scaffold
from fitgap.settings.params import Data, Split
from fitgap.settings.reading import load_params
from fitgap.settings.recipe import Recipe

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


def train(
    recipes: Sequence[Recipe], dataset: Dataset, split: Split, device: str
) -> tuple[float, list[Learned]]:
    """The outcomes are on the host, so the time includes all of the device's work."""
    start = time.perf_counter()
    sides = {
        side: Examples(torch.tensor(dataset.inputs[rows]), torch.tensor(dataset.labels[rows]))
        for side, rows in plain_split(dataset, split).by_name().items()
    }
    outcomes = fit(recipes, sides, len(dataset.classes), device=device)
    return time.perf_counter() - start, outcomes


def agrees_with_the_cpu(sample: Dataset, device: str) -> bool:
    sound = True
    for keys in CHECKED:
        recipes = [Recipe(weight_decay=0.1, **keys).model_copy(update={"precision": "float32"})]
        on_cpu, first, second = (
            train(recipes, sample, Split(), where)[1][0] for where in ("cpu", device, device)
        )
        apart = abs(first.measures["objective"] / on_cpu.measures["objective"] - 1)
        repeats = all(
            np.array_equal(own, second.weights[key]) for key, own in first.weights.items()
        )
        print(f"{keys}: objective {apart:.3%} from the CPU's; repeats its bytes: {repeats}")
        sound &= apart <= SAME_OBJECTIVE and repeats
    return sound


def time_a_stack(sample: Dataset, device: str, epochs: int | None) -> None:
    default = load_params(scaffold.TEMPLATES / "params.yaml").studies["convnet"].settings[0]
    recipes = [
        default.model_copy(update={"weight_decay": decay, "epochs": epochs or default.epochs})
        for decay in np.geomspace(1e-4, 0.1, STACKED).tolist()
    ]
    # The first run also loads the kernels.
    train(recipes[:1], sample, Split(), device)
    apart = sum(train([recipe], sample, Split(), device)[0] for recipe in recipes)
    together = train(recipes, sample, Split(), device)[0]
    print(
        f"{STACKED} convnets: {apart:.1f} s one after another, {together:.1f} s as a stack: "
        f"{apart / together:.1f}x, target 5x"
    )


def time_cifar(source: str, device: str, epochs: int) -> None:
    params = load_params(scaffold.EXAMPLES / "cifar10-convnet.yaml")
    longer = {"epochs": epochs, "evaluate_every": epochs, "batch_size": 500, "learning_rate": 0.2}
    recipe = params.studies["convnet"].settings[0].model_copy(update=longer)
    dataset = sources.read(Data(source=source))
    seconds, (outcome,) = train([recipe], dataset, params.split, device)
    reached = f"{1 - outcome.measures['test_error']:.1%}" if outcome.measures else outcome.status
    print(f"{dataset.title}: {reached} in {seconds:.0f} s, target 92% within 60 s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", default="cifar10", help="a folder, in place of the download")
    parser.add_argument("--cifar-epochs", type=int, default=100)
    parser.add_argument("--stack-epochs", type=int, help="the default study's by default")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses")
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    card = torch.cuda.get_device_name() if given.device == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}")
    sample = sources.read(Data(source="fashion-mnist-sample"))
    sound = agrees_with_the_cpu(sample, given.device)
    time_a_stack(sample, given.device, given.stack_epochs)
    time_cifar(given.cifar, given.device, given.cifar_epochs)
    sys.exit(0 if sound else "The device and the CPU disagree.")


if __name__ == "__main__":
    main()
