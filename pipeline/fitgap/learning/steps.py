"""One step of SGD or AdamW for every member of a stack."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import torch
from torch import Tensor

from fitgap.learning.checkpoint import State
from fitgap.learning.examples import derived_seed
from fitgap.learning.member import Member
from fitgap.learning.stack import joined_layers

# The trial's seed and the step's number.
Seed = tuple[int, int]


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
    yield group | {"params": weights, "weight_decay": decay}
    yield group | {"params": others, "weight_decay": 0.0}


def _precision(member: Member, device: torch.device) -> torch.autocast:
    recipe, on_gpu = member.recipe, device.type == "cuda"
    suits = on_gpu and recipe.model == "convnet" and torch.cuda.is_bf16_supported(False)
    reduced = recipe.precision == "bfloat16" or (recipe.precision == "auto" and suits)
    return torch.autocast("cuda" if on_gpu else "cpu", torch.bfloat16, enabled=reduced)


def _generator(device: torch.device) -> torch.Generator:
    on_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator


def _optimizer(member: Member) -> torch.optim.Optimizer:
    kind = torch.optim.AdamW if member.recipe.optimizer == "adamw" else torch.optim.SGD
    return kind(list(_parameter_groups(member)))


class Steps:
    """Each member has its own optimizer, so it learns what it would have learned alone."""

    def __init__(self, members: Sequence[Member], lanes: Executor) -> None:
        self.members, self.lanes = members, lanes
        self.optimizers = {member: _optimizer(member) for member in members}
        self.l1_pulls = {member: CumulativeL1(member) for member in members if member.recipe.l1}
        self._under_way: dict[Member, Future[None]] = {}

    def take(self, rows: Tensor, batch: Tensor, share: float, seed: Seed) -> None:
        """`share` is the schedule's share of each learning rate; `seed` decides dropout."""
        members = [member for member in self.members if member.status == "training"]
        if all(member.recipe.model == "linear" and not member.recipe.dropout for member in members):
            self._step_together(members, rows, batch, share)
            return
        for member in members:
            # A member waits only for its own last step, so no lane idles at the end of a batch.
            if member in self._under_way:
                self._under_way[member].result()
            self._under_way[member] = self.lanes.submit(
                self._step, member, rows, batch, share, seed
            )

    def _step_together(
        self, members: list[Member], rows: Tensor, batch: Tensor, share: float
    ) -> None:
        weights, biases, outputs = joined_layers(members)
        with _precision(members[0], batch.device):
            scores = torch.addmm(biases, batch.flatten(1), weights.T)
        pairs = zip(members, scores.split(outputs, dim=1), strict=True)
        torch.stack([one.fitted_loss(own.float(), rows) for one, own in pairs]).sum().backward()
        for member in members:
            self._update(member, share)

    def _step(self, member: Member, rows: Tensor, batch: Tensor, share: float, seed: Seed) -> None:
        _generator(batch.device).manual_seed(derived_seed(*seed))
        with _precision(member, batch.device):
            scores = member.network(batch)
        member.fitted_loss(scores.float(), rows).backward()
        self._update(member, share)

    def _update(self, member: Member, share: float) -> None:
        optimizer, rate = self.optimizers[member], share * member.recipe.learning_rate
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        if member in self.l1_pulls:
            self.l1_pulls[member].shrink(rate)

    def publish(self) -> None:
        """Waits until every member's network has taken its steps."""
        for step in self._under_way.values():
            step.result()

    def state(self) -> State:
        return {
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers.values()],
            "pulls": [(pull.owed, pull.received) for pull in self.l1_pulls.values()],
        }

    def restore(self, state: State) -> None:
        for optimizer, saved in zip(self.optimizers.values(), state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        for pull, saved in zip(self.l1_pulls.values(), state["pulls"], strict=True):
            pull.owed, pull.received = saved
