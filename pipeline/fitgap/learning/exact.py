"""Training by solving: linear models taken to a certified optimum, all decays together."""

import torch

from fitgap.learning.certificate import relative_gap
from fitgap.learning.convex import Coordinates, Problem
from fitgap.learning.lbfgs import Solver
from fitgap.learning.member import Member
from fitgap.learning.stack import Stack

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

    def train_dataloader(self) -> range:
        return range(1)

    def configure_optimizers(self) -> None:
        """The solver takes an optimizer's place."""

    def on_train_start(self) -> None:
        inputs = self.standardiser(self.sides["train"].inputs).flatten(1)
        self.coordinates = Coordinates(inputs, rotate=not self.shared.l1)
        recipes = [member.recipe for member in self.members]
        self.solver = Solver(Problem(self.coordinates, self.members[0].fitted_loss, recipes))

    @torch.no_grad()
    def training_step(self, _: int) -> None:
        done = self.solver.iterations
        budget = min(member.recipe.iteration_budget for member in self.active)
        for _ in range(min(max(1, int(STRETCH_GROWTH * done)), budget - done)):
            self.solver.iterate()
            self.advance(self.solver.iterations)
        point = self.solver.point.view(len(self.active), self.solver.problem.outputs, -1)
        weights, biases = self.coordinates.weights_and_biases(point)
        for position, member in enumerate(self.active):
            weight, bias = member.network.parameters()
            weight.copy_(weights[position])
            bias.copy_(biases[position])

    def on_train_epoch_end(self) -> None:
        members, iterations = self.active, self.solver.iterations
        gaps = relative_gap(self.solver.problem, self.solver.point).tolist()
        self.record(iterations, [{"optimality_gap": gap} for gap in gaps])
        for member, gap in zip(members, gaps, strict=True):
            if member.status != "training":
                continue
            if gap <= member.recipe.tolerance:
                member.finish("finished")
            elif iterations == member.recipe.iteration_budget or _cannot_converge(member):
                member.finish("unconverged")
        going_on = [member.status == "training" for member in members]
        self.solver.keep(torch.tensor(going_on, device=self.device))
        self.trainer.should_stop = not self.active
