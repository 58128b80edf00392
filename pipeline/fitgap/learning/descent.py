"""Training by SGD or AdamW: epochs, batches and the learning rate's schedule."""

import math

from fitgap.learning.checkpoint import State
from fitgap.learning.examples import Epoch
from fitgap.learning.fused import FusedSteps, can_fuse
from fitgap.learning.stack import Stack
from fitgap.learning.steps import Steps

WARM_UP_SHARE = 0.2
# Lightning's own work for a step would outweigh a linear model's, so one of its steps is several.
BATCHES_A_LIGHTNING_STEP = 20


def linear_schedule(step: int, steps: int) -> float:
    """The share of the learning rate at a step, counted from 0: up in a line, then down to 0."""
    warm_up = math.ceil(WARM_UP_SHARE * steps)
    return min((step + 1) / warm_up, (steps - step) / max(1, steps - warm_up))


class DescentStack(Stack):
    # A refit has no validation images to stop on, so it is told its last epoch.
    last_epoch: int | None = None
    steps_done = 0

    @property
    def steps_an_epoch(self) -> int:
        return math.ceil(len(self.sides["train"]) / self.shared.batch_size)

    def train_dataloader(self) -> range:
        return range(0, self.steps_an_epoch, BATCHES_A_LIGHTNING_STEP)

    def begin(self) -> None:
        members = self.members
        self.steps = FusedSteps(members) if can_fuse(members) else Steps(members, self.lanes)

    def on_train_epoch_start(self) -> None:
        train, number = self.sides["train"], self.steps_done // self.steps_an_epoch
        self.epoch = Epoch(train, self.steps_an_epoch, self.shared.augment, self.seed, number)

    def training_step(self, first: int) -> None:
        count, scheduled = self.steps_an_epoch, self.shared.schedule == "linear"
        start = self.epoch.number * count
        end = start + min(first + BATCHES_A_LIGHTNING_STEP, count)
        for step in range(self.steps_done, end):
            self.save_if_due()
            rows, inputs = self.epoch.batch(step - start)
            share = linear_schedule(step, self.shared.epochs * count) if scheduled else 1.0
            self.steps.take(rows, self.standardiser(inputs), share, (self.seed, step))
            self.steps_done = step + 1
            self.advance(self.steps_done / count)

    def on_train_epoch_end(self) -> None:
        epoch = self.epoch.number + 1
        last = epoch == (self.last_epoch or self.shared.epochs)
        if last or epoch % self.shared.evaluate_every == 0:
            self.steps.publish()
            self.record(epoch)
        if last:
            for member in self.active:
                member.finish("finished")
        self.trainer.should_stop = not self.active

    def progress_state(self) -> State:
        self.steps.publish()
        return {"steps_done": self.steps_done, "steps": self.steps.state()}

    def restore_progress(self, state: State) -> None:
        self.steps_done = state["steps_done"]
        self.steps.restore(state["steps"])
