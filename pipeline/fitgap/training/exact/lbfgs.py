"""L-BFGS for several trials at once, with L1 handled by keeping each step inside an orthant.

An iteration evaluates one candidate a trial. A trial whose candidate is no better stays put and
halves its step, so line searches need no inner loop and never wait for the host.
"""

import torch
from torch import Tensor

from fitgap.training.checkpoint import State
from fitgap.training.exact.convex import Objectives

MEMORY = 20
SUFFICIENT_DECREASE = 1e-4
# No axis of the classes counts as flatter than this share of the steepest.
LEAST_BEND = 1e-3
# The relative gap below which the objective is as good as quadratic.
NEAR = 0.1
BY_TRIAL = (
    "point",
    "value",
    "gradient",
    "moves",
    "changes",
    "step",
    "scaling",
    "axes",
    "class_bends",
)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2), keepdim=True)


class Solver:
    def __init__(self, problem: Objectives) -> None:
        self.problem = problem
        self.point = problem.origin()
        self.value, self.gradient = problem.evaluate(self.point)
        trials = len(self.point)
        # Past moves and the changes of gradient that they brought, in a ring.
        self.moves = self.point.new_zeros(trials, MEMORY, self.point[0].numel())
        self.changes = torch.zeros_like(self.moves)
        self.step = self.point.new_ones(trials, 1, 1)
        self.iterations = 0
        # The first guess of the inverse Hessian is diagonal once the outputs are turned to `axes`.
        outputs = self.point.shape[1]
        self.axes = torch.eye(outputs).to(self.point).expand(trials, -1, -1)
        self.class_bends = self.point.new_ones(trials, outputs, 1)
        self.knows_classes = problem.loss == "cross_entropy" and not problem.sparse
        self.scaling = self._scaling(self.class_bends)

    def keep(self, trials: Tensor) -> None:
        """Goes on with only the trials that this mask marks."""
        parts = trials.repeat_interleave(self.problem.parts)
        self.problem.keep(parts)
        for name in BY_TRIAL:
            setattr(self, name, getattr(self, name)[parts])

    def state(self) -> State:
        return {name: getattr(self, name) for name in (*BY_TRIAL, "iterations")}

    def restore(self, state: State) -> None:
        vars(self).update(state)

    def learn_class_curvature(self) -> None:
        """Classes that are often confused bend the loss far more than those that never are.

        This waits for the host, so it is done between stretches of iterations.
        """
        if self.knows_classes:
            bends, self.axes = torch.linalg.eigh(self.problem.class_curvature(self.point))
            # Raising all scores alike changes nothing: that axis holds only rounding error.
            bends[:, 0] = bends[:, -1]
            least = (LEAST_BEND * bends[:, -1:]).clamp_min(1e-12)
            self.class_bends = torch.maximum(bends, least)[..., None]
            self.scaling = self._scaling(self.class_bends)

    def _scaled(self, scaling: Tensor, vector: Tensor) -> Tensor:
        if self.knows_classes:
            return self.axes @ (scaling * (self.axes.mT @ vector))
        return scaling * vector

    def iterate(self) -> None:
        point, l1 = self.point, self.problem.l1
        if self.problem.sparse:
            at_zero = self.gradient.sign() * (self.gradient.abs() - l1).clamp_min(0)
            slope = torch.where(point == 0, at_zero, self.gradient + l1 * point.sign())
            orthant = torch.where(point == 0, -slope.sign(), point.sign())
            candidate = point + self.step * self._direction(slope, free=orthant != 0)
            candidate = candidate.masked_fill((candidate * orthant <= 0) & (l1 > 0), 0)
            l1_slope = l1 * orthant
        else:
            slope, l1_slope = self.gradient, l1
            candidate = point + self.step * self._direction(slope)

        value, gradient = self.problem.evaluate(candidate)
        move = candidate - point
        promised = _dot(slope, move).clamp_max(0)
        decreased = (value - self.value)[:, None, None] < SUFFICIENT_DECREASE * promised
        # Near the optimum rounding hides a decrease; by convexity, still descending proves one.
        still_descending = _dot(gradient + l1_slope, move) < 0
        accepted = decreased | still_descending

        self._remember(move, gradient - self.gradient)
        self.point = torch.where(accepted, candidate, point)
        self.gradient = torch.where(accepted, gradient, self.gradient)
        self.value = torch.where(accepted.flatten(), value, self.value)
        self.step = torch.where(accepted, 1.0, self.step / 2)
        self.iterations += 1

    def flattest_point(self) -> Tensor:
        """Near the optimum, the mixture of recent points that has the least gradient.

        The duality gap grows with the gradient's square, which leaps about from step to step. The
        mixture's is steady and far less, so it is certified much sooner.
        """
        if self.problem.sparse:
            return self.point
        changes, gradient = self.changes.double(), self.gradient.flatten(1)[..., None].double()
        products = changes @ changes.mT
        products.diagonal(dim1=1, dim2=2).mul_(1 + 1e-6).add_(1e-300)
        amounts = torch.linalg.solve_ex(products, changes @ gradient).result.to(self.point.dtype)
        mixed = self.point - (amounts.mT @ self.moves).view_as(self.point)
        gap = _dot(self.gradient, self.gradient) / (2 * self.problem.l2[..., :1])
        near = gap < NEAR * self.value[:, None, None]
        return torch.where(near & mixed.isfinite().all((1, 2), keepdim=True), mixed, self.point)

    def _scaling(self, curvature: Tensor) -> Tensor:
        problem = self.problem
        # With no decay many weights can fit equally well. Holding back the faint directions at
        # first leads to small ones, as gradient descent would, and not to ones built on noise.
        restraint = problem.variances.mean() * problem.undecayed * 0.95**self.iterations
        diagonal = curvature * (problem.variances + restraint[:, None, None]) + problem.l2
        return diagonal.reciprocal().where(problem.variances > 0, 0)

    def _remember(self, move: Tensor, change: Tensor) -> None:
        """A refused candidate also tells of the curvature, so every pair is kept."""
        bend = _dot(move, change)
        curvature = self.class_bends
        if not self.knows_classes:
            # The loss's mean curvature falls by orders of magnitude as the classes separate.
            loss_bend = bend - _dot(move, self.problem.l2 * move)
            curvature = (loss_bend / _dot(move, self.problem.variances * move)).clamp_min(1e-12)
        scaling = self._scaling(curvature)
        scaling = scaling * bend / _dot(change, self._scaled(scaling, change))
        sound = (bend > 0) & scaling.isfinite().all((1, 2), keepdim=True)
        self.scaling = torch.where(sound, scaling, self.scaling)
        self.moves[:, self.iterations % MEMORY] = move.where(sound, 0).flatten(1)
        self.changes[:, self.iterations % MEMORY] = change.where(sound, 0).flatten(1)

    def _direction(self, slope: Tensor, free: Tensor | None = None) -> Tensor:
        """The two-loop recursion as two triangular solves, over the free coordinates."""
        moves, changes = self.moves, self.changes
        if free is not None:
            mask = free.flatten(1)[:, None]
            moves, changes = moves * mask, changes * mask
        oldest = self.iterations % MEMORY
        products = (moves @ changes.mT).roll((-oldest, -oldest), (1, 2))
        bends = products.diagonal(dim1=1, dim2=2)[..., None]
        usable = bends > 0
        upper = products.triu() * usable * usable.mT + torch.diag_embed(~usable[..., 0])

        def project(pairs: Tensor, vector: Tensor) -> Tensor:
            return (pairs @ vector.flatten(1)[..., None]).roll(-oldest, 1) * usable

        def combine(pairs: Tensor, amounts: Tensor) -> Tensor:
            return (amounts.roll(oldest, 1).mT @ pairs).view_as(slope)

        alphas = torch.linalg.solve_triangular(upper, project(moves, slope), upper=True)
        scaled = self._scaled(self.scaling, slope - combine(changes, alphas))
        rest = bends * alphas - project(changes, scaled)
        betas = torch.linalg.solve_triangular(upper.mT, rest, upper=False)
        return -(scaled + combine(moves, betas))
