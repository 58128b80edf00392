"""The convex problem of a stack of linear models.

A point holds, for each trial and output, one weight a coordinate and then the bias:
(trials, outputs, coordinates + 1). Scores are (trials, outputs, examples), a block at a time.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fitgap.config.recipe import Recipe
from fitgap.models.objective import LOSSES, FittedLoss
from fitgap.training.exact.coordinates import ROWS_A_BLOCK, Coordinates
from fitgap.training.products import row_products


class Objectives:
    """The objectives of several trials that differ only in their penalties.

    One-against-the-rest losses fall apart into a part for each output. The solver treats parts
    as it treats trials, each with its own curvature and step, which saves most of the iterations.
    So its points are (trials * parts, outputs / parts, coordinates + 1).
    """

    def __init__(self, at: Coordinates, loss: FittedLoss, recipes: Sequence[Recipe]) -> None:
        self.at, self.variances, self.loss = at, at.variances, loss.name
        self.outputs = loss.targets.shape[1]
        self.parts = 1 if self.loss == "cross_entropy" else self.outputs
        targets = loss.targets.to(self.variances.dtype)
        self._targets = [block.T.contiguous() for block in targets.split(ROWS_A_BLOCK)]
        self.shares = (loss.weights.double() / len(targets)).split(ROWS_A_BLOCK)
        self.sparse = any(recipe.l1 for recipe in recipes)
        self.some_undecayed = not all(recipe.weight_decay for recipe in recipes)
        penalised = F.pad(torch.ones_like(self.variances[1:]), (0, 1))
        by_part = [recipe for recipe in recipes for _ in range(self.parts)]
        self.l1 = torch.stack([recipe.l1 * penalised for recipe in by_part])[:, None]
        self.l2 = torch.stack([recipe.l2 * penalised for recipe in by_part])[:, None]

    @property
    def undecayed(self) -> Tensor:
        return self.l1[:, 0, 0] + self.l2[:, 0, 0] == 0

    def origin(self) -> Tensor:
        return self.l2.new_zeros(len(self.l2), self.outputs // self.parts, len(self.variances))

    def by_trial(self, values: Tensor) -> Tensor:
        return values.view(-1, self.parts).sum(1)

    def keep(self, parts: Tensor) -> None:
        self.l1, self.l2 = self.l1[parts], self.l2[parts]

    def targets(self, block: int) -> Tensor:
        if self.parts == 1:
            return self._targets[block][None]
        return self._targets[block].repeat(len(self.l1) // self.parts, 1)[:, None]

    def loss_and_slopes(self, scores: Tensor, block: int) -> tuple[Tensor, Tensor]:
        """The block's share of each mean loss, and each example's loss differentiated by scores."""
        scores = scores.view(len(self.l1), -1, scores.shape[-1])
        targets = self.targets(block).to(scores.dtype)
        if self.loss == "cross_entropy":
            # Written out, since autograd would make several more passes over the scores.
            logs = scores.log_softmax(1)
            losses = -(targets * logs).sum(1)
            slopes = torch.addcmul(-targets, logs.exp_(), targets.sum(1, keepdim=True))
        else:
            with torch.enable_grad():
                losses = LOSSES[self.loss](scores.requires_grad_(), targets)
                (slopes,) = torch.autograd.grad(losses.sum(), scores)
        return losses.detach().double() @ self.shares[block], slopes

    def _pull(self, slopes: Tensor, block: int, design: Tensor) -> Tensor:
        weighted = (self.shares[block].to(slopes.dtype) * slopes).to(design.dtype)
        return row_products(weighted.flatten(0, 1), design.T).view(*slopes.shape[:2], -1)

    def precise_loss_and_slopes(self, point: Tensor) -> tuple[Tensor, list[Tensor]]:
        weights = self.at.for_blocks(point.flatten(0, 1))
        losses, slopes = zip(
            *(
                self.loss_and_slopes(row_products(weights, design).double(), block)
                for block, design in enumerate(self.at.blocks())
            ),
            strict=True,
        )
        return torch.stack(losses).sum(0), list(slopes)

    def pull_back(self, slopes: Sequence[Tensor]) -> Tensor:
        """The mean loss's gradient at a point, from the slopes at its scores."""
        gradient = self.origin()
        for block, design in enumerate(self.at.blocks()):
            gradient += self._pull(slopes[block], block, design)
        return self.at.from_blocks(gradient)

    def class_curvature(self, point: Tensor) -> Tensor:
        """Cross-entropy's mean Hessian by the scores, from a few thousand examples."""
        weights, stride = self.at.for_blocks(point.flatten(0, 1)), 1 + len(self.shares) // 3
        total = point.new_zeros(len(point), self.outputs, self.outputs)
        for design, shares in zip(self.at.blocks(), self.shares, strict=True):
            scores = row_products(weights, design[::stride].contiguous())
            probabilities = scores.view(len(point), self.outputs, -1).softmax(1)
            weighted = (stride * shares[::stride]).to(point.dtype) * probabilities
            total += torch.diag_embed(weighted.sum(2)) - weighted @ probabilities.mT
        return total

    def penalty(self, point: Tensor) -> Tensor:
        return (self.l1 * point.abs() + self.l2 * point.square() / 2).double().sum((1, 2))

    def evaluate(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """The objectives, and the gradients of their smooth part: all but L1."""
        value, gradient = self.penalty(point), self.origin()
        weights = self.at.for_blocks(point.flatten(0, 1))
        # Both products of a block at once, while it lies in the cache.
        for block, design in enumerate(self.at.blocks()):
            loss, slopes = self.loss_and_slopes(row_products(weights, design), block)
            value += loss
            gradient += self._pull(slopes, block, design)
        return value, self.at.from_blocks(gradient) + self.l2 * point
