"""A stack: trials that see the same batches and train in lockstep in one LightningModule."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import torch
from torch import Tensor, nn

from fitgap.config.recipe import Recipe
from fitgap.models.devices import Inline
from fitgap.models.objective import encode
from fitgap.models.outputs import answers, losses
from fitgap.training.batches import Examples, fit_standardiser
from fitgap.training.checkpoint import Checkpoint, State
from fitgap.training.lightning import LightningModule
from fitgap.training.member import Member, Record
from fitgap.training.products import row_products

# Told a member's position in the stack and its newest record.
Listener = Callable[[int, Record], None]
# One product is cheap beside the calls that make it, so linear members take more rows at a time.
VALUES_A_LINEAR_PASS = 2**20


def stack_key(recipe: Recipe) -> tuple[Any, ...]:
    """Recipes with equal keys can share a stack, given the same images and seed."""
    shared = ["optimizer", "features", "encoder_size", "train_size", "label_noise", "dimensions"]
    shared += ["soft_labels", "input_size", "layers"]
    if recipe.optimizer == "exact" or recipe.fine_tunes:
        shared += ["loss", "label_smoothing", "class_weight"]
    if recipe.fine_tunes:
        shared += ["model", "fine_tune"]
    if recipe.optimizer != "exact":
        shared += ["batch_size", "epochs", "evaluate_every", "schedule", "augment", "precision"]
    in_raw_coordinates = recipe.optimizer == "exact" and recipe.l1 > 0
    return (in_raw_coordinates, *(getattr(recipe, key) for key in shared))


def joined_layers(members: Sequence[Member]) -> tuple[Tensor, Tensor, list[int]]:
    """Linear members' weights and biases as one layer's, and how many outputs each has."""
    weights, biases = zip(*(member.network.parameters() for member in members), strict=True)
    return torch.cat(weights), torch.cat(biases), [len(bias) for bias in biases]


class Stack(LightningModule):
    """Holds the data and the members, and measures them. Subclasses do the training."""

    def __init__(
        self,
        recipes: Sequence[Recipe],
        splits: dict[str, Examples],
        classes: int,
        seed: int,
        listener: Listener | None = None,
        standardiser: Any = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.shared = recipes[0]
        self.seed, self.listener = seed, listener
        # Told how many epochs or iterations are done, more often than they are measured.
        self.advance: Callable[[float], None] = lambda _: None
        self.checkpoint: Checkpoint | None = None
        self.threads: Executor = Inline()
        self.splits = {side: examples for side, examples in splits.items() if len(examples)}
        self.standardiser = standardiser or fit_standardiser(splits["train"])
        self.members = [Member(recipe, splits["train"], classes, seed) for recipe in recipes]
        self._last_scores: dict[str, dict[Member, Tensor]] = {}
        self.on_device = nn.ModuleList([*self.splits.values(), *self.members])

    @property
    def active(self) -> list[Member]:
        return [member for member in self.members if member.status == "training"]

    def configure_optimizers(self) -> None:
        """Subclasses step by themselves."""

    def begin(self) -> None:
        """Prepares to train, once the data and the members are on the device."""

    @abstractmethod
    def progress_state(self) -> State: ...

    @abstractmethod
    def restore_progress(self, state: State) -> None: ...

    def on_train_start(self) -> None:
        self.begin()
        if state := self.checkpoint and self.checkpoint.load(self.device):
            for position, member in enumerate(self.members):
                member.restore(state["members"][position])
                for record in member.history:
                    self._tell(member, record)
            self.restore_progress(state["progress"])

    def save_if_due(self) -> None:
        if self.checkpoint and self.checkpoint.due:
            progress = self.progress_state()
            members = [member.state() for member in self.members]
            self.checkpoint.save({"members": members, "progress": progress})

    def _tell(self, member: Member, record: Record) -> None:
        if self.listener:
            self.listener(self.members.index(member), record)

    @torch.no_grad()
    def score(self, members: Sequence[Member], examples: Examples) -> list[Tensor]:
        """Each member's scores (examples, outputs): in eval mode, in float32, unaugmented."""
        if all(member.recipe.model == "linear" for member in members):
            return self._score_linear(members, examples)

        @torch.no_grad()
        def one_pass(rows: slice) -> list[Tensor]:
            batch = self.standardiser(examples.read(rows))
            return [member(batch) for member in members]

        self.eval()
        passes = list(self.threads.map(one_pass, examples.slices()))
        self.train()
        return [torch.cat([part.T for part in parts], 1).T for parts in zip(*passes, strict=True)]

    def final_scores(
        self, members: Sequence[Member], side: str, examples: Examples
    ) -> list[Tensor]:
        """The last measurement's, if every member has ended with the weights that it had then."""
        known = self._last_scores.get(side, {})
        if all(one in known and one.kept is one.history[-1] for one in members):
            return [known[one] for one in members]
        return self.score(members, examples)

    def _score_linear(self, members: Sequence[Member], examples: Examples) -> list[Tensor]:
        weights, biases, outputs = joined_layers(members)
        passes = examples.passes(max(8, VALUES_A_LINEAR_PASS // weights.shape[1]))
        products = [row_products(weights, self.standardiser(part).flatten(1)) for part in passes]
        return [own.T for own in torch.cat(products, 1).add_(biases[:, None]).split(outputs)]

    @torch.no_grad()
    def measure(self, members: Sequence[Member]) -> list[dict[str, Tensor]]:
        measured: list[dict[str, Tensor]] = [{} for _ in members]
        self._last_scores.clear()
        scores = {side: self.score(members, examples) for side, examples in self.splits.items()}
        self._last_scores |= {at: dict(zip(members, scores[at], strict=True)) for at in scores}
        for loss in dict.fromkeys(member.recipe.loss for member in members):
            alike = [at for at, member in enumerate(members) if member.recipe.loss == loss]
            for side, examples in self.splits.items():
                together = torch.stack([scores[side][at].T for at in alike])
                for name, values in side_measures(loss, together, examples).items():
                    for at, value in zip(alike, values, strict=True):
                        measured[at][f"{side}_{name}"] = value
        for own, member, on_train in zip(measured, members, scores["train"], strict=True):
            if "test" in scores:
                own["gap"] = own["test_error"] - own["train_error"]
            own |= member.measure(on_train)
        return measured

    def record(self, epoch: int, extras: Sequence[Record] | None = None) -> None:
        """Measures the active members and adds the epoch, with any extras, to their histories."""
        members = self.active
        for position, measured in enumerate(self.measure(members)):
            member = members[position]
            values = torch.stack(list(measured.values())).tolist()
            record = {"epoch": epoch, **dict(zip(measured, values, strict=True))}
            record |= extras[position] if extras else {}
            member.record(record)
            if member.history and member.history[-1] is record:
                self._tell(member, record)


def side_measures(loss: str, scores: Tensor, examples: Examples) -> dict[str, Tensor]:
    """From scores (trials, outputs, examples), one value a trial."""
    labels, predicted = examples.labels, answers(scores)
    per_example = {"error": (predicted != labels, labels)}
    per_example["loss"] = losses(loss, scores, labels), labels
    if (clean := examples.clean_labels) is not None:
        per_example["error_clean"] = predicted != clean, clean
    measured = {}
    for name, (values, classes) in per_example.items():
        members = encode("cross_entropy", classes, max(2, scores.shape[1])).double()
        sums = values.double() @ members
        measured[name] = sums.sum(1) / len(labels)
        measured[f"balanced_{name}"] = (sums / members.sum(0)).nanmean(1)
    return measured
