"""A stack: trials that see the same batches and train in lockstep in one LightningModule."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from fitgap.learning.examples import Examples, Standardiser, in_passes
from fitgap.learning.member import Member, Record
from fitgap.recipe import Recipe

# Told a member's position in the stack and its newest record.
Listener = Callable[[int, Record], None]


def stack_key(recipe: Recipe) -> tuple[Any, ...]:
    """Recipes with equal keys can share a stack, given the same images and seed."""
    shared = ["optimizer", "features", "encoder_size", "train_size", "label_noise", "dimensions"]
    if recipe.optimizer == "exact":
        shared += ["loss", "label_smoothing", "soft_labels", "class_weight"]
    else:
        shared += ["batch_size", "epochs", "evaluate_every", "schedule", "augment", "precision"]
    in_raw_coordinates = recipe.optimizer == "exact" and recipe.l1 > 0
    return (in_raw_coordinates, *(getattr(recipe, key) for key in shared))


def scores_of(members: Sequence[Member], batch: Tensor) -> Iterable[Tensor]:
    """In eval mode. Linear members share one matrix product."""
    if any(member.recipe.model != "linear" for member in members):
        return (member.network(batch) for member in members)
    return linear_scores(members, batch)


def linear_scores(members: Sequence[Member], batch: Tensor) -> Sequence[Tensor]:
    weights, biases = zip(*(member.network.parameters() for member in members), strict=True)
    scores = F.linear(batch.flatten(1), torch.cat(weights), torch.cat(biases))
    return scores.split([len(bias) for bias in biases], dim=1)


class Stack(LightningModule):
    """Holds the data and the members, and measures them. Subclasses do the training."""

    def __init__(
        self,
        recipes: Sequence[Recipe],
        sides: dict[str, Examples],
        classes: int,
        seed: int,
        listener: Listener | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.shared = recipes[0]
        self.seed, self.listener = seed, listener
        # Told how many epochs or iterations are done, more often than they are measured.
        self.advance: Callable[[float], None] = lambda _: None
        self.sides = {side: examples for side, examples in sides.items() if len(examples)}
        self.standardiser = Standardiser.fitted_to(sides["train"].inputs)
        self.members = [Member(recipe, sides["train"], classes, seed) for recipe in recipes]
        self.on_device = nn.ModuleList([*self.sides.values(), *self.members])

    @property
    def active(self) -> list[Member]:
        return [member for member in self.members if member.status == "training"]

    @torch.no_grad()
    def score(self, members: Sequence[Member], inputs: Tensor) -> list[Tensor]:
        """Each member's scores for these inputs: in eval mode, in float32, with no augmentation."""
        self.eval()
        passes = [list(scores_of(members, self.standardiser(part))) for part in in_passes(inputs)]
        self.train()
        return [torch.cat(parts) for parts in zip(*passes, strict=True)]

    @torch.no_grad()
    def measure(self, members: Sequence[Member]) -> list[dict[str, Tensor]]:
        scores = {side: self.score(members, data.inputs) for side, data in self.sides.items()}
        return [
            member.measure({side: scores[side][position] for side in scores}, self.sides)
            for position, member in enumerate(members)
        ]

    def record(self, epoch: int, extras: Sequence[Record] | None = None) -> None:
        """Measures the active members and adds the epoch, with any extras, to their histories."""
        members = self.active
        for position, measured in enumerate(self.measure(members)):
            member = members[position]
            values = torch.stack(list(measured.values())).tolist()
            record = {"epoch": epoch, **dict(zip(measured, values, strict=True))}
            record |= extras[position] if extras else {}
            member.record(record)
            if self.listener and member.history and member.history[-1] is record:
                self.listener(self.members.index(member), record)
