"""A tuned path for linear models under SGD, which holds all members as one weight matrix.

It takes the same steps as `module.GradientDescent`, and is tested against it. A linear model's
products are so small that calling PyTorch once for each member costs more than the arithmetic.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional as F

from fitgap.config.recipe import Recipe
from fitgap.models.objective import LOSSES
from fitgap.training.batches import Batch, TrainingBatches
from fitgap.training.module import GradientDescent, seed_dropout
from fitgap.training.optimizers import lr_factor

# Lightning's overhead for a step is as large as a batch's work here, so a step takes several.
BATCHES_PER_STEP = 20


def can_fuse(recipes: Sequence[Recipe]) -> bool:
    """Says whether these are linear models under SGD that differ only in their step's numbers."""
    losses = {(r.loss, r.label_smoothing, r.class_weight, r.dropout) for r in recipes}
    return len(losses) == 1 and all(
        recipe.is_linear
        and recipe.optimizer == "sgd"
        and not recipe.l1
        and recipe.precision != "bfloat16"
        and recipe.class_weight != "adjusted"
        for recipe in recipes
    )


class BatchGroups:
    """An epoch's batches, in lists of `BATCHES_PER_STEP`."""

    def __init__(self, batches: TrainingBatches) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return math.ceil(len(self.batches) / BATCHES_PER_STEP)

    def __iter__(self) -> Iterator[list[Batch]]:
        batches = iter(self.batches)
        while group := list(itertools.islice(batches, BATCHES_PER_STEP)):
            yield group


class FusedLinear(GradientDescent):
    def train_dataloader(self) -> BatchGroups:
        return BatchGroups(super().train_dataloader())

    def configure_optimizers(self) -> None:
        weight, _ = self.members[0].network.parameters()
        outputs, features = weight.shape
        # A row for each member and output: its weights, and then its bias.
        self.weights = weight.new_zeros(len(self.members) * outputs, features + 1)
        self.velocity = torch.zeros_like(self.weights)

        def column(key: str) -> torch.Tensor:
            values = torch.tensor([getattr(member.recipe, key) for member in self.members])
            return values.repeat_interleave(outputs)[:, None].to(weight.device)

        self.learning_rates = column("learning_rate")
        self.momenta = column("momentum")
        self.decays = column("l2")

    def training_step(self, batches: list[Batch]) -> None:  # type: ignore[override]
        for batch in batches:
            self.update_all(batch)
        self.steps_done = batches[-1].step + 1

    def update_all(self, batch: Batch) -> None:
        """Takes one step of SGD for every member at once."""
        weights, loss = self.weights, self.members[0].loss
        inputs = self.standardiser(batch.inputs).flatten(1)
        if self.recipe.dropout:
            # The seed and the step decide the mask, so one serves every member.
            seed_dropout(self.seed, batch.step, inputs.device)
            inputs = F.dropout(inputs, self.recipe.dropout)

        logits = torch.addmm(weights[:, -1:], weights[:, :-1], inputs.T).requires_grad_()
        logits_by_member = logits.view(len(self.members), -1, len(inputs))
        losses = LOSSES[loss.name](logits_by_member, loss.targets[batch.indices].T)
        example_weights = loss.example_weights[batch.indices] / len(inputs)
        (logit_gradient,) = torch.autograd.grad((losses * example_weights).sum(), logits)

        gradient = weights * self.decays
        gradient[:, :-1].addmm_(logit_gradient, inputs)
        # The biases are not decayed.
        gradient[:, -1] = logit_gradient.sum(1)

        # Nesterov momentum, as in torch.optim.SGD.
        torch.addcmul(gradient, self.velocity, self.momenta, out=self.velocity)
        gradient.addcmul_(self.velocity, self.momenta)
        factor = lr_factor(batch.step, self.total_steps, self.recipe.schedule)
        weights.addcmul_(gradient, self.learning_rates, value=-factor)

    @torch.no_grad()
    def flush_updates(self) -> None:
        for member, rows in zip(self.members, self.weights.chunk(len(self.members)), strict=True):
            if member.status == "training":
                weight, bias = member.network.parameters()
                weight.copy_(rows[:, :-1])
                bias.copy_(rows[:, -1])

    def optimizer_state(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done, "weights": self.weights, "velocity": self.velocity}

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        self.weights.copy_(state["weights"])
        self.velocity.copy_(state["velocity"])
