"""What a step is made with: the optimizer, its schedule, the L1 pull and the precision."""

import math
from typing import Any

import torch
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from fitgap.config.recipe import Recipe
from fitgap.models.devices import has_bfloat16
from fitgap.training.batches import derived_seed
from fitgap.training.member import Member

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


class Optimizer:
    """A member's SGD or AdamW, by PyTorch's functions. Its classes take seconds to import more."""

    def __init__(self, member: Member) -> None:
        self.recipe, weights = member.recipe, set(member.weights)
        self.parameters = list(member.network.parameters())
        self.penalised = [one in weights for one in self.parameters]
        # For each parameter: SGD's velocity, or AdamW's two means and its count of steps.
        self.state: dict[int, list[Any]] = {}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        recipe = self.recipe
        # SGD's weight_decay adds l2 * w to the gradient: exactly the penalty's own gradient.
        decay = recipe.weight_decay if recipe.optimizer == "adamw" else recipe.l2
        update = self._adamw if recipe.optimizer == "adamw" else self._sgd
        moved = [at for at, one in enumerate(self.parameters) if one.grad is not None]
        for penalised in (True, False):
            if group := [at for at in moved if self.penalised[at] == penalised]:
                values: list[Any] = [self.parameters[at] for at in group]
                own = decay if penalised and not recipe.fine_tunes else 0.0
                update(group, values, [one.grad for one in values], lr=rate, weight_decay=own)
        for parameter in self.parameters:
            parameter.grad = None

    def _sgd(self, group: list[int], values: list[Any], slopes: list[Any], **rates: Any) -> None:
        velocities = [self.state.get(at, [None])[0] for at in group]
        momentum = self.recipe.momentum
        rates |= {"momentum": momentum, "nesterov": momentum > 0, "dampening": 0.0}
        # One pass over the weights in place of four. It takes no mixture of first and later steps.
        fused = values[0].is_cpu and len({one is None for one in velocities}) == 1
        sgd(values, slopes, velocities, maximize=False, fused=fused or None, **rates)
        self.state |= {at: [own] for at, own in zip(group, velocities, strict=True)}

    def _adamw(self, group: list[int], values: list[Any], slopes: list[Any], **rates: Any) -> None:
        for at, value in zip(group, values, strict=True):
            if at not in self.state:
                self.state[at] = [torch.zeros_like(value), torch.zeros_like(value), 0]
        means, squares, counts = map(list, zip(*(self.state[at] for at in group), strict=True))
        # Counted on the host, also after a checkpoint, or each parameter would wait for a GPU.
        steps = [torch.tensor(float(count), device="cpu") for count in counts]
        rates |= {"beta1": self.recipe.momentum, "beta2": 0.999, "eps": 1e-8}
        adamw(values, slopes, means, squares, [], steps, amsgrad=False, maximize=False, **rates)
        for at in group:
            self.state[at][2] += 1


def precision(recipe: Recipe, device: torch.device) -> torch.autocast:
    reduced = recipe.chosen_precision(has_bfloat16(device.type)) == "bfloat16"
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16, reduced)


def seed_dropout(seed: Seed, device: torch.device) -> None:
    """Anew for each member and step, so that neither company nor an interruption changes it."""
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    generator.manual_seed(derived_seed(*seed))
