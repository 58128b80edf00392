"""The networks and the optimizer that both training peers use."""

import math
from typing import Any

import torch
from torch import nn

CLASSES, SIDE = 10, 28


def network(study: dict[str, Any]) -> nn.Module:
    torch.manual_seed(0)
    if study["model"] == "linear":
        layer = nn.Linear(SIDE**2, CLASSES)
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
        return nn.Sequential(nn.Flatten(), layer)
    (first, second), (hidden,) = study["channels"], study["hidden"]
    return nn.Sequential(
        *(nn.Conv2d(1, first, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(first, second, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(second * (SIDE // 4) ** 2, hidden), nn.ReLU()),
        nn.Linear(hidden, CLASSES),
    )


def optimizer_and_schedule(
    model: nn.Module, study: dict[str, Any], decay: float, steps: int, fused: bool | None = None
) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    groups = [
        {"params": [one for one in model.parameters() if one.ndim > 1], "weight_decay": decay},
        {"params": [one for one in model.parameters() if one.ndim == 1]},
    ]
    optimizer = torch.optim.SGD(groups, study["learning_rate"], 0.9, nesterov=True, fused=fused)
    warm_up = math.ceil(steps / 5)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, (steps - step) / (steps - warm_up))
    )
