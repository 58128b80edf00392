"""The same steps as `step.Steps` takes, for linear members held as one matrix.

Their products are so small that a call to PyTorch for each member would cost more than its sums.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fitgap.models.objective import LOSSES
from fitgap.training.checkpoint import State
from fitgap.training.member import Member
from fitgap.training.optimizers import Seed, seed_dropout


def can_fuse(members: Sequence[Member]) -> bool:
    recipes = [member.recipe for member in members]
    shared = {(one.loss, one.label_smoothing, one.class_weight, one.dropout) for one in recipes}
    return len(shared) == 1 and all(
        (one.model, one.optimizer) == ("linear", "sgd")
        and not (one.l1 or one.precision == "bfloat16" or one.class_weight == "adjusted")
        for one in recipes
    )


class FusedSteps:
    def __init__(self, members: Sequence[Member]) -> None:
        self.members, self.loss = members, members[0].fitted_loss
        (weight,) = members[0].weights
        outputs, width = weight.shape
        # A row for each member and output: its weights, then its bias.
        self.point = weight.new_zeros(len(members) * outputs, width + 1)
        self.velocity = torch.zeros_like(self.point)
        rates = [[one.recipe.learning_rate, one.recipe.momentum, one.recipe.l2] for one in members]
        by_row = torch.tensor(rates).repeat_interleave(outputs, 0).to(weight.device)
        self.learning_rate, self.momentum, self.decay = by_row.T.contiguous()[..., None]

    def take(self, rows: Tensor, batch: Tensor, share: float, seed: Seed) -> None:
        inputs, point = batch.flatten(1), self.point
        # The seed alone decides what is dropped, so one draw serves every member.
        if dropout := self.members[0].recipe.dropout:
            seed_dropout(seed, inputs.device)
            inputs = F.dropout(inputs, dropout)
        scores = torch.addmm(point[:, -1:], point[:, :-1], inputs.T).requires_grad_()
        by_member = scores.view(len(self.members), -1, len(rows))
        losses = LOSSES[self.loss.name](by_member, self.loss.targets[rows].T)
        shares = self.loss.weights[rows] / len(rows)
        (slopes,) = torch.autograd.grad((losses * shares).sum(), scores)

        gradient = point * self.decay
        gradient[:, :-1].addmm_(slopes, inputs)
        gradient[:, -1] = slopes.sum(1)
        # Nesterov's momentum, as torch.optim.SGD has it.
        torch.addcmul(gradient, self.velocity, self.momentum, out=self.velocity)
        gradient.addcmul_(self.velocity, self.momentum)
        point.addcmul_(gradient, self.learning_rate, value=-share)

    @torch.no_grad()
    def publish(self) -> None:
        """Copies the weights to the networks of the members that still train."""
        for member, own in zip(self.members, self.point.chunk(len(self.members)), strict=True):
            if member.status == "training":
                weight, bias = member.network.parameters()
                weight.copy_(own[:, :-1])
                bias.copy_(own[:, -1])

    def state(self) -> State:
        return {"point": self.point, "velocity": self.velocity}

    def restore(self, state: State) -> None:
        self.point, self.velocity = state["point"], state["velocity"]
