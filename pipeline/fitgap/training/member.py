"""One trial inside a stack: its network, its history, and when it stops."""

import copy
import math
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from fitgap.config.recipe import Recipe
from fitgap.models.devices import thread_pool
from fitgap.models.networks import build_network
from fitgap.models.objective import FittedLoss, flatten, output_count, penalised_weights, penalty
from fitgap.training.batches import Examples
from fitgap.training.checkpoint import State
from fitgap.training.fast_convnet import convnet_scores

# Ending this many times worse than not training at all counts as divergence, even if finite.
BLOW_UP = 10
PROGRESS = ("status", "history", "kept", "_kept_state")

Record = dict[str, float]


class Member(nn.Module):
    def __init__(self, recipe: Recipe, train: Examples, classes: int, seed: int) -> None:
        super().__init__()
        self.recipe = recipe
        outputs = output_count(recipe.loss, classes)
        self.network = build_network(recipe, train.shape, outputs, seed)
        self.fitted_loss = FittedLoss(recipe, train.labels, classes, train.soft_labels)
        with torch.no_grad():
            untrained = self.fitted_loss.on_all(torch.zeros(len(train), outputs))
            self.untrained_objective = float(untrained + penalty(recipe, flatten(self.weights)))
        self.status = "training"
        self.history: list[Record] = []
        # The epoch whose weights the trial ends with: the last, unless it stops early.
        self.kept: Record = {}
        self._kept_state: dict[str, Tensor] | None = None

    @property
    def weights(self) -> list[nn.Parameter]:
        return penalised_weights(self.network)

    def forward(self, batch: Tensor) -> Tensor:
        quick = self.recipe.model == "convnet"
        return convnet_scores(self.network, batch) if quick else self.network(batch)

    def measure(self, train_scores: Tensor) -> dict[str, Tensor]:
        """The objective, and the size of the weights."""
        measured = {}
        weights = flatten(self.weights).double()
        measured["penalty_term"] = penalty(self.recipe, weights)
        measured["objective"] = self.fitted_loss.on_all(train_scores) + measured["penalty_term"]
        measured["weight_norm"] = weights.square().sum().sqrt()
        measured["sparsity"] = (weights == 0).double().mean()
        return measured

    def record(self, measured: Record) -> None:
        """Adds an epoch to the history, unless it shows divergence. Never reads a test figure."""
        if not math.isfinite(measured["objective"]):
            self.status = "diverged"
            return
        self.history.append(measured)
        patience, watched = self.recipe.early_stopping, self.recipe.monitored_loss
        if not patience or watched not in measured:
            self.kept = measured
        elif not self.kept or measured[watched] < self.kept[watched]:
            self.kept, self._kept_state = measured, copy.deepcopy(self.network.state_dict())
        elif measured["epoch"] - self.kept["epoch"] >= patience:
            self.finish("finished")

    def finish(self, status: str) -> None:
        if self._kept_state is not None:
            self.network.load_state_dict(self._kept_state)
        blown_up = self.kept["objective"] > BLOW_UP * self.untrained_objective
        self.status = "diverged" if blown_up else status

    def state(self) -> State:
        own = {name: getattr(self, name) for name in PROGRESS}
        return own | {"network": self.network.state_dict()}

    def restore(self, state: State) -> None:
        self.network.load_state_dict(state["network"])
        for name in PROGRESS:
            setattr(self, name, state[name])


def takes_a_thread(recipe: Recipe) -> bool:
    """Dropout draws from one generator for the whole process, and a user's network may too."""
    return recipe.model in ("mlp", "convnet") and not recipe.dropout


def network_threads(recipes: Sequence[Recipe], device: str) -> AbstractContextManager[Executor]:
    return thread_pool(len(recipes) if all(map(takes_a_thread, recipes)) else 1, device)
