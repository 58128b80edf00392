"""How far a point can be from the optimum, as a share of its objective. See docs/solver.md.

Any slopes (one for each example and output) that sum to zero over the examples give, by Fenchel
duality, a lower bound on the objective. Those at the current point, mended a little, give a
bound that closes as the point nears the optimum.
"""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fitgap.training.exact.convex import Objectives

# A squared loss can reach zero, where a relative gap means nothing: it is taken against this.
SMALLEST_SCALE = 1e-3


def _entropy(probabilities: Tensor) -> Tensor:
    """Minus infinity where a probability is negative by more than rounding."""
    # Written out, since torch.special.entr takes one number at a time on a CPU.
    above_zero = probabilities.clamp_min(1e-300)
    entropy = -(above_zero * above_zero.log()).sum(1)
    return entropy.masked_fill(probabilities.amin(1) < -1e-7, -torch.inf)


# The negated convex conjugate of each smooth loss, at given slopes and targets.
DUAL_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross_entropy": lambda slopes, targets: _entropy(targets + slopes),
    "logistic": lambda slopes, y: _entropy(-y * slopes) + _entropy(1 + y * slopes),
    "squared_hinge": lambda slopes, y: (-y * slopes - slopes.square() / 4).sum(1),
    "squared": lambda slopes, y: (-y * slopes - slopes.square() / 2).sum(1),
}


def _total(blocks: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, blocks)


def _balance_signs(problem: Objectives, slopes: list[Tensor]) -> None:
    """Shrinks the heavier sign of each output, which keeps every slope in its loss's range."""
    blocks = list(zip(slopes, problem.shares, strict=True))
    rise = _total(own.clamp_min(0) @ shares for own, shares in blocks)[..., None]
    fall = -_total(own.clamp_max(0) @ shares for own, shares in blocks)[..., None]
    level = torch.minimum(rise, fall)
    for own in slopes:
        own *= torch.where(own > 0, level / rise, level / fall).nan_to_num()


def _balance_softmax(problem: Objectives, slopes: list[Tensor]) -> None:
    """Moves the probabilities as a Newton step on the biases would, to first order."""
    hessians, excesses = [], []
    for block, (own, shares) in enumerate(zip(slopes, problem.shares, strict=True)):
        targets = problem.targets(block)
        probabilities = (own + targets).clamp_min_(0)
        probabilities /= probabilities.sum(1, keepdim=True)
        torch.sub(probabilities, targets, out=own)
        weighted = shares * probabilities
        hessians.append(torch.diag_embed(weighted.sum(2)) - weighted @ probabilities.mT)
        excesses.append((own @ shares)[..., None])
    shift = torch.linalg.pinv(_total(hessians), rtol=1e-12, hermitian=True) @ _total(excesses)
    for block, own in enumerate(slopes):
        probabilities = own + problem.targets(block)
        own -= probabilities * (shift - shift.mT @ probabilities)


def _dual_value(problem: Objectives, slopes: list[Tensor]) -> Tensor:
    """Changes the slopes in place."""
    (_balance_softmax if problem.loss == "cross_entropy" else _balance_signs)(problem, slopes)
    pull = problem.pull_back(slopes)[..., :-1].double().abs()
    l1, l2 = problem.l1[..., :1].double(), problem.l2[..., :1].double()

    def dual_loss(blocks: Iterable[Tensor]) -> Tensor:
        return _total(
            DUAL_LOSSES[problem.loss](own, problem.targets(block)) @ problem.shares[block]
            for block, own in enumerate(blocks)
        )

    # L2 charges for pull beyond L1's limit; without L2, the slopes shrink until none is beyond.
    charge = ((pull - l1).clamp_min(0).square() / (2 * l2)).sum((1, 2))
    charged = dual_loss(slopes) - charge.where(l2.flatten() > 0, torch.inf)
    if not problem.sparse:
        return charged
    shrink = (l1 / pull.amax((1, 2), keepdim=True)).clamp_max(1)
    return torch.maximum(charged, dual_loss(shrink * own for own in slopes))


def _gap_without_decay(problem: Objectives, point: Tensor, gradient: Tensor) -> Tensor:
    """With no penalty there is no dual bound, and there may be no optimum.

    By convexity, no model whose scores lie within the size of the present ones is better by more
    than this. On separable data that includes doubling the weights, so the bound never closes.
    """
    variances = problem.variances.double()
    steepness = (gradient.double().square() / variances).where(variances > 0, 0).sum((1, 2))
    size = (point.double().square() * variances).sum((1, 2)).clamp_min(1)
    return (steepness * size).sqrt()


def relative_gap(problem: Objectives, point: Tensor) -> Tensor:
    """One bound a trial, from 0 to 1."""
    loss, slopes = problem.precise_loss_and_slopes(point)
    value, undecayed = loss + problem.penalty(point), problem.undecayed
    gradient = problem.pull_back(slopes) if problem.some_undecayed else torch.zeros_like(point)
    gap = value - _dual_value(problem, slopes)
    gap = torch.where(undecayed, _gap_without_decay(problem, point, gradient), gap)
    # No objective is negative, so none is farther from its optimum than from zero.
    gap = problem.by_trial(torch.minimum(gap.nan_to_num(nan=torch.inf), value).clamp_min(0))
    scale = problem.by_trial(value)
    if problem.loss in ("squared", "squared_hinge"):
        scale = scale.where(~undecayed[:: problem.parts], scale.clamp_min(SMALLEST_SCALE))
    return (gap / scale).nan_to_num(nan=1.0)
