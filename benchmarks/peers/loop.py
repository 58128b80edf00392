"""A tuned plain loop: standardised tensors in memory, channels-last, one trial after another."""

import json
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.peers.recipe import network, optimizer_and_schedule

Splits = dict[str, tuple[Tensor, Tensor]]

# The quickest of 100, 200, 500, 1,000 and all, for each model.
EVALUATION_BATCH = {"linear": 10_000, "convnet": 500}


def train(study: dict[str, Any], decay: float, splits: Splits) -> dict[str, float]:
    model = network(study).to(memory_format=torch.channels_last)
    images, labels = splits["train"]
    steps = math.ceil(len(labels) / study["batch_size"])
    optimizer, schedule = optimizer_and_schedule(
        model, study, decay, steps * study["epochs"], fused=True
    )
    measured = {}
    for epoch in range(study["epochs"]):
        order = torch.tensor(np.random.default_rng([0, epoch]).permutation(len(labels)))
        for rows in order.tensor_split(steps):
            F.cross_entropy(model(images.index_select(0, rows)), labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        with torch.inference_mode():
            for side, (inputs, truth) in splits.items():
                scores = torch.cat(list(map(model, inputs.split(EVALUATION_BATCH[study["model"]]))))
                measured[f"{side}_loss"] = F.cross_entropy(scores, truth).item()
                measured[f"{side}_error"] = (scores.argmax(1) != truth).float().mean().item()
    return measured


def main() -> None:
    torch.set_flush_denormal(True)
    study, data = json.loads(Path("study.json").read_text()), dict(np.load("data.npz"))
    # The first optimizer imports PyTorch's compiler, which is no part of training.
    optimizer_and_schedule(network(study), study, 0, 10)
    start = time.perf_counter()
    pixels = torch.tensor(data["images"]).float()
    deviation, mean = torch.std_mean(pixels[data["train"]], correction=0)
    pixels, labels = ((pixels - mean) / deviation), torch.tensor(data["labels"])
    splits = {
        side: (pixels[data[side]].permute(0, 3, 1, 2), labels[data[side]])
        for side in ("train", "validation", "test")
    }
    trials = [train(study, decay, splits) for decay in study["sweep"]["weight_decay"]]
    print(json.dumps({"seconds": time.perf_counter() - start, "trials": trials}))


if __name__ == "__main__":
    main()
