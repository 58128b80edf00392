"""How far a point can be from the optimum, as a share of its objective. See docs/solver.md.

Any slopes (one for each example and output) that sum to zero over the examples give, by Fenchel
duality, a lower bound on the objective. Those at the current point, mended a little, give a
bound that closes as the point nears the optimum.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.special import entr

from fitgap.learning.convex import Problem

# A squared loss can reach zero, where a relative gap means nothing: it is taken against this.
SMALLEST_SCALE = 1e-3


def _entropy(probabilities: Tensor) -> Tensor:
    """Minus infinity where a probability is negative by more than rounding."""
    return entr(probabilities.where(probabilities < -1e-7, probabilities.clamp_min(0))).sum(-1)


# The negated convex conjugate of each smooth loss, at given slopes and targets.
DUAL_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross_entropy": lambda slopes, targets: _entropy(targets + slopes),
    "logistic": lambda slopes, y: _entropy(-y * slopes) + _entropy(1 + y * slopes),
    "squared_hinge": lambda slopes, y: (-y * slopes - slopes.square() / 4).sum(-1),
    "squared": lambda slopes, y: (-y * slopes - slopes.square() / 2).sum(-1),
}


def _balanced_signs(slopes: Tensor, shares: Tensor) -> Tensor:
    """Shrinks the heavier sign of each output, which keeps every slope in its loss's range."""
    up, down = slopes.clamp_min(0), slopes.clamp_max(0)
    rise, fall = (shares * up).sum(0), -(shares * down).sum(0)
    level = torch.minimum(rise, fall)
    return up * (level / rise).nan_to_num() + down * (level / fall).nan_to_num()


def _balanced_softmax(slopes: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
    """Moves the probabilities as a Newton step on the biases would, to first order."""
    probabilities = (slopes + targets).clamp_min(0)
    probabilities = probabilities / probabilities.sum(-1, keepdim=True)
    slopes, weighted = probabilities - targets, shares * probabilities
    hessian = torch.diag_embed(weighted.sum(0))
    hessian = hessian - torch.einsum("ntj,ntk->tjk", weighted, probabilities)
    excess = (shares * slopes).sum(0)[..., None]
    shift = (torch.linalg.pinv(hessian, rtol=1e-12, hermitian=True) @ excess)[..., 0]
    return slopes - probabilities * (shift - (probabilities * shift).sum(-1, keepdim=True))


def _dual_value(problem: Problem, slopes: Tensor) -> Tensor:
    targets, shares = problem.targets.double(), problem.shares[..., None]
    if problem.loss == "cross_entropy":
        slopes = _balanced_softmax(slopes, targets, shares)
    else:
        slopes = _balanced_signs(slopes, shares)
    pull = problem.pull_back(slopes)[..., :-1].double().abs()
    l1, l2 = problem.l1[..., :1].double(), problem.l2[..., :1].double()

    def dual_loss(at: Tensor) -> Tensor:
        return (problem.shares * DUAL_LOSSES[problem.loss](at, targets)).sum(0)

    # L2 charges for pull beyond L1's limit; without L2, the slopes shrink until none is beyond.
    charge = ((pull - l1).clamp_min(0).square() / (2 * l2)).sum((1, 2))
    charged = dual_loss(slopes) - charge.where(l2.flatten() > 0, torch.inf)
    if not problem.sparse:
        return charged
    shrink = (l1 / pull.amax((1, 2), keepdim=True)).clamp_max(1)
    return torch.maximum(charged, dual_loss(shrink[:, 0] * slopes))


def _gap_without_decay(problem: Problem, point: Tensor, gradient: Tensor) -> Tensor:
    """With no penalty there is no dual bound, and there may be no optimum.

    By convexity, no model whose scores lie within the size of the present ones is better by more
    than this. On separable data that includes doubling the weights, so the bound never closes.
    """
    variances = problem.variances.double()
    steepness = (gradient.double().square() / variances).where(variances > 0, 0).sum((1, 2))
    size = (point.double().square() * variances).sum((1, 2)).clamp_min(1)
    return (steepness * size).sqrt()


def relative_gap(problem: Problem, point: Tensor) -> Tensor:
    """One bound a trial, from 0 to 1."""
    loss, slopes = problem.loss_and_slopes(problem.scores(point).double())
    value = loss + problem.penalty(point)
    gap = value - _dual_value(problem, slopes)
    undecayed = problem.undecayed
    gap = torch.where(undecayed, _gap_without_decay(problem, point, problem.pull_back(slopes)), gap)
    # No objective is negative, so none is farther from its optimum than from zero.
    gap = problem.by_trial(torch.minimum(gap.nan_to_num(nan=torch.inf), value).clamp_min(0))
    scale = problem.by_trial(value)
    if problem.loss in ("squared", "squared_hinge"):
        scale = scale.where(~undecayed[:: problem.parts], scale.clamp_min(SMALLEST_SCALE))
    return (gap / scale).nan_to_num(nan=1.0)
