"""Training by SGD or AdamW."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fitgap.learning.examples import Epoch, derived_seed
from fitgap.learning.member import Member
from fitgap.learning.stack import Stack, linear_scores

WARM_UP_SHARE = 0.2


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


class DescentStack(Stack):
    """Each member has its own parameter groups, so it learns what it would have learned alone."""

    # A refit has no validation images to stop on, so it is told its last epoch.
    last_epoch: int | None = None

    @property
    def steps_an_epoch(self) -> int:
        return math.ceil(len(self.sides["train"]) / self.shared.batch_size)

    def train_dataloader(self) -> range:
        return range(self.steps_an_epoch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = [group for member in self.members for group in self._parameter_groups(member)]
        self.l1_pulls = {
            member: CumulativeL1(member) for member in self.members if member.recipe.l1
        }
        kind = torch.optim.AdamW if self.shared.optimizer == "adamw" else torch.optim.SGD
        self.optimizer = kind(groups)
        return self.optimizer

    def _parameter_groups(self, member: Member) -> Iterator[dict[str, Any]]:
        recipe, weights = member.recipe, member.weights
        penalised = set(weights)
        others = [value for value in member.network.parameters() if value not in penalised]
        group: dict[str, Any] = {"peak_lr": recipe.learning_rate}
        if recipe.optimizer == "adamw":
            group["betas"], decay = (recipe.momentum, 0.999), recipe.weight_decay
        else:
            # SGD's weight_decay adds l2 * w to the gradient: exactly the penalty's own gradient.
            group |= {"momentum": recipe.momentum, "nesterov": recipe.momentum > 0}
            decay = recipe.l2
        yield group | {"params": weights, "weight_decay": decay}
        yield group | {"params": others, "weight_decay": 0.0}

    def on_train_epoch_start(self) -> None:
        train, augment = self.sides["train"], self.shared.augment
        self.epoch = Epoch(train, self.steps_an_epoch, augment, self.seed, self.current_epoch)

    def training_step(self, step_in_epoch: int) -> None:
        step = self.current_epoch * self.steps_an_epoch + step_in_epoch
        rows, inputs = self.epoch.batch(step_in_epoch)
        self.optimizer.zero_grad()
        for loss in self._losses(rows, self.standardiser(inputs), step):
            loss.backward()

        steps = self.shared.epochs * self.steps_an_epoch
        share = linear_schedule(step, steps) if self.shared.schedule == "linear" else 1.0
        for group in self.optimizer.param_groups:
            group["lr"] = share * group["peak_lr"]
        self.optimizer.step()
        for member, pull in self.l1_pulls.items():
            if member.status == "training":
                pull.shrink(share * member.recipe.learning_rate)
        self.advance((step + 1) / self.steps_an_epoch)

    def _losses(self, rows: Tensor, batch: Tensor, step: int) -> Iterator[Tensor]:
        """One loss at a time, so that only one network's activations are held."""
        members = self.active
        if all(member.recipe.model == "linear" and not member.recipe.dropout for member in members):
            with self._precision():
                scores = linear_scores(members, batch)
            pairs = zip(members, scores, strict=True)
            yield torch.stack([one.fitted_loss(own.float(), rows) for one, own in pairs]).sum()
            return
        dropout_seed = derived_seed(self.seed, step)
        for member in members:
            self._generator().manual_seed(dropout_seed)
            with self._precision():
                own = member.network(batch)
            yield member.fitted_loss(own.float(), rows)

    def _precision(self) -> torch.autocast:
        kind = "cuda" if self.device.type == "cuda" else "cpu"
        return torch.autocast(kind, torch.bfloat16, enabled=self.shared.precision == "bfloat16")

    def _generator(self) -> torch.Generator:
        if self.device.type == "cuda":
            return torch.cuda.default_generators[self.device.index]
        return torch.default_generator

    def on_train_epoch_end(self) -> None:
        epoch = self.current_epoch + 1
        last = epoch == (self.last_epoch or self.shared.epochs)
        if last or epoch % self.shared.evaluate_every == 0:
            self.record(epoch)
        if last:
            for member in self.active:
                member.finish("finished")
        self.trainer.should_stop = not self.active
