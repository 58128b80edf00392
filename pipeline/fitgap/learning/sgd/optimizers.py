"""What a step is made with: the optimizer, its schedule, the L1 pull and the precision."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from fitgap.learning.batches import derived_seed
from fitgap.learning.member import Member
from fitgap.settings.recipe import Recipe

WARM_UP_SHARE = 0.2
# The trial's seed and the step's number.
Seed = tuple[int, int]


def linear_schedule(step: int, steps: int) -> float:
    """The share of the learning rate at a step, counted from 0: up in a line, then down to 0."""
    warm_up = math.ceil(WARM_UP_SHARE * steps)
    return min((step + 1) / warm_up, (steps - step) / max(1, steps - warm_up))


class CumulativeL1:
    """L1 for noisy gradients (Tsuruoka, Tsujii and Ananiadou, 2009).

    Plain shrinking leaves few zeros, since each batch's noise knocks weights off zero. Here a
    weight is also pulled by all that it was spared while it lay at zero.
    """

    def __init__(self, member: Member) -> None:
        self.weights = member.weights
        self.received = [torch.zeros_like(weight) for weight in self.weights]
        self.owed = 0.0
        # Momentum multiplies a steady gradient's step by this much, so the pull must match it.
        self.strength = member.recipe.l1 / (1 - member.recipe.momentum)

    @torch.no_grad()
    def shrink(self, learning_rate: float) -> None:
        self.owed += learning_rate * self.strength
        for weight, received in zip(self.weights, self.received, strict=True):
            sign = weight.sign()
            shrunk = sign * (weight.abs() - (self.owed + sign * received)).clamp_min(0)
            received += shrunk - weight
            weight.copy_(shrunk)


@torch.no_grad()
def pull_to_pretrained(member: Member, learning_rate: float) -> None:
    """Fine-tuning's decay. It divides, so none overshoots and the strongest leaves the probe."""
    recipe = member.recipe
    strength = (
        recipe.weight_decay if recipe.optimizer == "adamw" else recipe.l2 / (1 - recipe.momentum)
    )
    for offset in member.weights:
        offset.div_(1 + learning_rate * strength)


def _parameter_groups(member: Member) -> Iterator[dict[str, Any]]:
    recipe, weights = member.recipe, member.weights
    penalised = set(weights)
    others = [value for value in member.network.parameters() if value not in penalised]
    group: dict[str, Any] = {}
    if recipe.optimizer == "adamw":
        group["betas"], decay = (recipe.momentum, 0.999), recipe.weight_decay
    else:
        # SGD's weight_decay adds l2 * w to the gradient: exactly the penalty's own gradient.
        group |= {"momentum": recipe.momentum, "nesterov": recipe.momentum > 0}
        decay = recipe.l2
    yield group | {"params": weights, "weight_decay": 0.0 if recipe.fine_tunes else decay}
    yield group | {"params": others, "weight_decay": 0.0}


def precision(recipe: Recipe, device: torch.device) -> torch.autocast:
    reduced = recipe.chosen_precision(has_bfloat16(device.type)) == "bfloat16"
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16, reduced)


def keep_float32(device: str) -> None:
    """Or a GPU's convolutions would round to 10 bits. `precision: bfloat16` is the fast path."""
    if device == "cuda":
        torch.backends.cudnn.allow_tf32 = False


def has_bfloat16(device: str) -> bool:
    """Whether it is the faster choice there."""
    return device == "cuda" and torch.cuda.is_bf16_supported(False)


def seed_dropout(seed: Seed, device: torch.device) -> None:
    """Anew for each member and step, so that neither company nor an interruption changes it."""
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    generator.manual_seed(derived_seed(*seed))


def make_optimizer(member: Member) -> torch.optim.Optimizer:
    kind = torch.optim.AdamW if member.recipe.optimizer == "adamw" else torch.optim.SGD
    return kind(list(_parameter_groups(member)))
