"""A tuned plain loop: standardised tensors in memory, channels-last, one trial after another."""

import json
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

NUM_CLASSES = 10
IMAGE_SIZE = 28
# The fastest of 100, 200, 500, 1,000 and all, for each model.
EVALUATION_BATCH_SIZE = {"linear": 10_000, "convnet": 500}


def build_network(study: dict[str, Any]) -> nn.Module:
    torch.manual_seed(0)
    if study["model"] == "linear":
        layer = nn.Linear(IMAGE_SIZE**2, NUM_CLASSES)
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
        return nn.Sequential(nn.Flatten(), layer)
    channels, hidden = study["channels"], study["hidden"][0]
    return nn.Sequential(
        nn.Conv2d(1, channels[0], 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(channels[0], channels[1], 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(channels[1] * (IMAGE_SIZE // 4) ** 2, hidden),
        nn.ReLU(),
        nn.Linear(hidden, NUM_CLASSES),
    )


def build_optimizer(
    model: nn.Module, study: dict[str, Any], decay: float, steps: int, fused: bool | None = None
) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    """Returns Nesterov SGD, and a schedule that rises for a fifth of the steps and then falls."""
    weights = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    biases = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    groups: list[dict[str, Any]] = [{"params": weights, "weight_decay": decay}, {"params": biases}]
    optimizer = torch.optim.SGD(
        groups,
        lr=study["learning_rate"],
        momentum=0.9,
        nesterov=True,
        fused=fused,
    )
    warm_up = math.ceil(steps / 5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, (steps - step) / (steps - warm_up))
    )
    return optimizer, scheduler


def train(
    study: dict[str, Any], decay: float, splits: dict[str, tuple[Tensor, Tensor]]
) -> dict[str, float]:
    """Trains one model, evaluates it after every epoch, and returns the last measures."""
    model = build_network(study).to(memory_format=torch.channels_last)
    images, labels = splits["train"]
    steps_per_epoch = math.ceil(len(labels) / study["batch_size"])
    total_steps = steps_per_epoch * study["epochs"]
    optimizer, scheduler = build_optimizer(model, study, decay, total_steps, fused=True)
    measures = {}
    for epoch in range(study["epochs"]):
        order = torch.tensor(np.random.default_rng([0, epoch]).permutation(len(labels)))
        for rows in order.tensor_split(steps_per_epoch):
            F.cross_entropy(model(images.index_select(0, rows)), labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        with torch.inference_mode():
            for split, (inputs, targets) in splits.items():
                batches = inputs.split(EVALUATION_BATCH_SIZE[study["model"]])
                logits = torch.cat([model(batch) for batch in batches])
                measures[f"{split}_loss"] = F.cross_entropy(logits, targets).item()
                measures[f"{split}_error"] = (logits.argmax(1) != targets).float().mean().item()
    return measures


def main() -> None:
    torch.set_flush_denormal(True)
    study = json.loads(Path("study.json").read_text())
    data = dict(np.load("data.npz"))
    # The first optimizer imports PyTorch's compiler, which is no part of training.
    build_optimizer(build_network(study), study, decay=0, steps=10)

    start = time.perf_counter()
    pixels = torch.tensor(data["images"]).float()
    std, mean = torch.std_mean(pixels[data["train"]], correction=0)
    pixels = (pixels - mean) / std
    labels = torch.tensor(data["labels"])
    splits = {
        split: (pixels[data[split]].permute(0, 3, 1, 2), labels[data[split]])
        for split in ("train", "validation", "test")
    }
    trials = [train(study, decay, splits) for decay in study["sweep"]["weight_decay"]]
    print(json.dumps({"seconds": time.perf_counter() - start, "trials": trials}))


if __name__ == "__main__":
    main()
