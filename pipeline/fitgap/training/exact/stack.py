"""Training by solving: linear models taken to a certified optimum, all decays together."""

import math

import torch

from fitgap.training.checkpoint import State
from fitgap.training.exact.certificate import relative_gap
from fitgap.training.exact.convex import Objectives
from fitgap.training.exact.coordinates import Coordinates
from fitgap.training.exact.lbfgs import Solver
from fitgap.training.member import Member
from fitgap.training.stack import Stack

# Measuring costs a few iterations, so the stretches between measurements grow by this share.
STRETCH_GROWTH = 0.2
SEPARATED_LOSS = 1e-6
STALLED_ITERATIONS = 100


def _cannot_converge(member: Member) -> bool:
    recipe, objectives = member.recipe, [record["objective"] for record in member.history]
    # Once the classes are separated, an undecayed likelihood only grows its weights for ever.
    if objectives[-1] < SEPARATED_LOSS and recipe.gives_probabilities and not recipe.weight_decay:
        return True
    # The tolerance is finer than rounding allows.
    since = member.history[objectives.index(objectives[-1])]["epoch"]
    return member.kept["epoch"] - since >= STALLED_ITERATIONS


class ExactStack(Stack):
    """A Lightning epoch is a stretch of iterations; a history's `epoch` counts iterations."""

    stretch_end = 0

    def train_dataloader(self) -> range:
        return range(1)

    def begin(self) -> None:
        rotate = not self.shared.l1
        self.coordinates = Coordinates(self.splits["train"], self.standardiser, rotate)
        recipes = [member.recipe for member in self.members]
        self.solver = Solver(Objectives(self.coordinates, self.members[0].fitted_loss, recipes))

    def progress_state(self) -> State:
        return {"stretch_end": self.stretch_end, "solver": self.solver.state()}

    def restore_progress(self, state: State) -> None:
        self._drop_finished(self.members)
        self.stretch_end = state["stretch_end"]
        self.solver.restore(state["solver"])

    def _drop_finished(self, members: list[Member]) -> None:
        going_on = [member.status == "training" for member in members]
        self.solver.keep(torch.tensor(going_on, device=self.device))

    @torch.no_grad()
    def training_step(self, _: int) -> None:
        if (done := self.solver.iterations) == self.stretch_end:
            budget = min(member.recipe.iteration_budget for member in self.active)
            self.stretch_end = min(done + max(1, math.ceil(STRETCH_GROWTH * done)), budget)
            self.solver.learn_class_curvature()
        while self.solver.iterations < self.stretch_end:
            self.save_if_due()
            self.solver.iterate()
            self.advance(self.solver.iterations)
        self.point = self.solver.flattest_point()
        point = self.point.view(len(self.active), self.solver.problem.outputs, -1)
        weights, biases = self.coordinates.weights_and_biases(point)
        # The solver's free biases have taken in what the loss would add.
        if (log_priors := self.members[0].fitted_loss.log_priors) is not None:
            biases = biases - log_priors
        for position, member in enumerate(self.active):
            weight, bias = member.network.parameters()
            weight.copy_(weights[position])
            bias.copy_(biases[position])

    def on_train_epoch_end(self) -> None:
        members, iterations = self.active, self.solver.iterations
        gaps = relative_gap(self.solver.problem, self.point).tolist()
        self.record(iterations, [{"optimality_gap": gap} for gap in gaps])
        for member, gap in zip(members, gaps, strict=True):
            if member.status != "training":
                continue
            if gap <= member.recipe.tolerance:
                member.finish("finished")
            elif iterations == member.recipe.iteration_budget or _cannot_converge(member):
                member.finish("unconverged")
        self._drop_finished(members)
        self.trainer.should_stop = not self.active
