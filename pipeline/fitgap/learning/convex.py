"""The convex problem of a stack of linear models, in coordinates that are quick to solve in.

A point holds, for each trial and output, one weight a coordinate and then the bias:
(trials, outputs, coordinates + 1). Inputs are centred, which only moves the unpenalised bias.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fitgap.learning.objective import LOSSES, FittedLoss
from fitgap.recipe import Recipe

# Directions with less variance than this, relative to the greatest, hold only rounding error.
NO_VARIANCE = 1e-12
ROWS_A_PASS = 2048


def _inner_products(matrix: Tensor) -> Tensor:
    """matrix.T @ matrix in float64, without a float64 copy of the matrix."""
    total = matrix.new_zeros(matrix.shape[1], matrix.shape[1], dtype=torch.float64)
    for rows in matrix.split(ROWS_A_PASS):
        total.addmm_(rows.double().T, rows.double())
    return total


class Coordinates:
    """The inputs (n, d) as a design matrix (n, coordinates + 1), and the way back to weights.

    L2 is blind to rotation, so it is solved along the principal axes, where the curvature is
    nearly diagonal. With d > n those come from the n-by-n matrix of inner products. L1 is not
    blind to rotation, and keeps the raw coordinates; its certificate needs float64.
    """

    def __init__(self, inputs: Tensor, rotate: bool) -> None:
        count, width = inputs.shape
        self.mean = inputs.mean(0)
        centred = inputs.sub_(self.mean)
        self.way_back: list[Tensor] = []
        if not rotate:
            design = centred.double()
            variances = design.var(0, correction=0)
        else:
            wide = width > count
            squares, vectors = torch.linalg.eigh(_inner_products(centred.T if wide else centred))
            real = squares > NO_VARIANCE * squares[-1]
            variances = (squares / count).where(real, 0).float()
            if wide:
                design = (vectors * squares.sqrt().where(real, 0)).float()
                self.way_back = [(vectors * squares.rsqrt().where(real, 0)).T, centred]
            else:
                axes = (vectors * real).float()
                design, self.way_back = centred @ axes, [axes.T]
        self.design = F.pad(design, (0, 1), value=1)
        self.variances = F.pad(variances, (0, 1), value=1)

    def weights_and_biases(self, point: Tensor) -> tuple[Tensor, Tensor]:
        weights = point[..., :-1]
        for matrix in self.way_back:
            weights = weights.to(matrix.dtype) @ matrix
        return weights, point[..., -1] - weights @ self.mean.to(weights.dtype)


class Problem:
    """The objectives of several trials that differ only in their penalties.

    One-against-the-rest losses fall apart into a part for each output. The solver treats parts
    as it treats trials, each with its own curvature and step, which saves most of the iterations.
    So its points are (trials * parts, outputs / parts, coordinates + 1).
    """

    def __init__(self, at: Coordinates, loss: FittedLoss, recipes: Sequence[Recipe]) -> None:
        self.design, self.variances, self.loss = at.design, at.variances, loss.name
        targets = loss.targets.to(self.design.dtype)
        self.outputs = targets.shape[1]
        if self.loss == "cross_entropy":
            self.parts, self.targets = 1, targets[:, None].expand(-1, len(recipes), -1)
        else:
            self.parts, self.targets = self.outputs, targets.repeat(1, len(recipes))[..., None]
        self.shares = loss.weights.double()[:, None] / len(self.design)
        self.sparse = any(recipe.l1 for recipe in recipes)
        penalised = F.pad(torch.ones_like(self.variances[1:]), (0, 1))
        by_part = [recipe for recipe in recipes for _ in range(self.parts)]
        self.l1 = torch.stack([recipe.l1 * penalised for recipe in by_part])[:, None]
        self.l2 = torch.stack([recipe.l2 * penalised for recipe in by_part])[:, None]

    @property
    def undecayed(self) -> Tensor:
        return self.l1[:, 0, 0] + self.l2[:, 0, 0] == 0

    def origin(self) -> Tensor:
        return self.design.new_zeros(*self.targets.shape[1:], self.design.shape[1])

    def by_trial(self, values: Tensor) -> Tensor:
        return values.view(-1, self.parts).sum(1)

    def keep(self, parts: Tensor) -> None:
        self.l1, self.l2, self.targets = self.l1[parts], self.l2[parts], self.targets[:, parts]

    def scores(self, point: Tensor) -> Tensor:
        """(n, trials, outputs), from one matrix product for all trials."""
        return (self.design @ point.flatten(0, 1).T).unflatten(1, point.shape[:2])

    def loss_and_slopes(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each trial's mean loss, and each example's loss differentiated by its scores."""
        with torch.enable_grad():
            scores = scores.detach().requires_grad_()
            losses = LOSSES[self.loss](scores, self.targets)
            (slopes,) = torch.autograd.grad(losses.sum(), scores)
        return (self.shares * losses.detach()).sum(0), slopes

    def pull_back(self, slopes: Tensor) -> Tensor:
        """The mean loss's gradient at a point, from the slopes at its scores."""
        weighted = (self.shares[..., None].to(slopes.dtype) * slopes).to(self.design.dtype)
        return (weighted.flatten(1).T @ self.design).unflatten(0, slopes.shape[1:])

    def penalty(self, point: Tensor) -> Tensor:
        return (self.l1 * point.abs() + self.l2 * point.square() / 2).double().sum((1, 2))

    def evaluate(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """The objectives, and the gradients of their smooth part: all but L1."""
        loss, slopes = self.loss_and_slopes(self.scores(point))
        return loss + self.penalty(point), self.pull_back(slopes) + self.l2 * point
