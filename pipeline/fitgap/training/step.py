"""The training step, and the LightningModule that takes it for each batch and member."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor, Future

import torch
from torch import Tensor

from fitgap.training.batches import Epoch, Examples
from fitgap.training.checkpoint import State
from fitgap.training.fused import FusedSteps, can_fuse
from fitgap.training.member import Member, takes_a_thread
from fitgap.training.optimizers import (
    CumulativeL1,
    Optimizer,
    Seed,
    linear_schedule,
    precision,
    pull_to_pretrained,
    seed_dropout,
)
from fitgap.training.stack import Stack, joined_layers

# Lightning's own work for a step would outweigh a linear model's, so one of its steps is several.
BATCHES_A_LIGHTNING_STEP = 20


class Steps:
    """Each member has its own optimizer, so it learns what it would have learned alone."""

    def __init__(self, members: Sequence[Member], threads: Executor) -> None:
        self.members, self.threads = members, threads
        self.optimizers = {member: Optimizer(member) for member in members}
        self.l1_pulls = {member: CumulativeL1(member) for member in members if member.recipe.l1}
        self._under_way: dict[Member, Future[None]] = {}

    def step(self, member: Member, rows: Tensor, batch: Tensor, share: float, seed: Seed) -> None:
        """`share` is the schedule's share of the learning rate."""
        # Only networks that draw nothing get a thread of their own.
        if not takes_a_thread(member.recipe):
            seed_dropout(seed, batch.device)
        with precision(member.recipe, batch.device):
            scores = member(batch)
        member.fitted_loss(scores.float(), rows).backward()
        self.update(member, share)

    def update(self, member: Member, share: float) -> None:
        """The optimizer adds L2's gradient itself. L1 pulls the weights afterwards."""
        rate = share * member.recipe.learning_rate
        self.optimizers[member].step(rate)
        if member in self.l1_pulls:
            self.l1_pulls[member].shrink(rate)
        if member.recipe.fine_tunes:
            pull_to_pretrained(member, rate)

    def take(self, rows: Tensor, batch: Tensor, share: float, seed: Seed) -> None:
        """A step for every member that still trains."""
        members = [member for member in self.members if member.status == "training"]
        if all(member.recipe.model == "linear" and not member.recipe.dropout for member in members):
            self._step_together(members, rows, batch, share)
            return
        for member in members:
            # A member waits only for its own last step, so no thread idles at the end of a batch.
            if member in self._under_way:
                self._under_way[member].result()
            self._under_way[member] = self.threads.submit(
                self.step, member, rows, batch, share, seed
            )

    def _step_together(
        self, members: list[Member], rows: Tensor, batch: Tensor, share: float
    ) -> None:
        weights, biases, outputs = joined_layers(members)
        with precision(members[0].recipe, batch.device):
            scores = torch.addmm(biases, batch.flatten(1), weights.T)
        pairs = zip(members, scores.split(outputs, dim=1), strict=True)
        torch.stack([one.fitted_loss(own.float(), rows) for one, own in pairs]).sum().backward()
        for member in members:
            self.update(member, share)

    def publish(self) -> None:
        """Waits until every member's network has taken its steps."""
        for step in self._under_way.values():
            step.result()

    def state(self) -> State:
        return {
            "optimizers": [optimizer.state for optimizer in self.optimizers.values()],
            "pulls": [(pull.owed, pull.received) for pull in self.l1_pulls.values()],
        }

    def restore(self, state: State) -> None:
        for optimizer, saved in zip(self.optimizers.values(), state["optimizers"], strict=True):
            optimizer.state = saved
        for pull, saved in zip(self.l1_pulls.values(), state["pulls"], strict=True):
            pull.owed, pull.received = saved


class DescentStack(Stack):
    # A refit has no validation images to stop on, so it is told its last epoch.
    last_epoch: int | None = None
    steps_done = 0

    @property
    def steps_an_epoch(self) -> int:
        return math.ceil(len(self.splits["train"]) / self.shared.batch_size)

    @property
    def batches_from(self) -> Examples:
        return self.splits["train"]

    def train_dataloader(self) -> range:
        return range(0, self.steps_an_epoch, BATCHES_A_LIGHTNING_STEP)

    def begin(self) -> None:
        members = self.members
        self.steps = FusedSteps(members) if can_fuse(members) else Steps(members, self.threads)

    def on_train_epoch_start(self) -> None:
        train, number = self.batches_from, self.steps_done // self.steps_an_epoch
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
