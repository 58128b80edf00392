"""Trains a stack with Lightning, and hands back what each member learned."""

import gc
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fitgap.config.recipe import Recipe
from fitgap.errors import UserError
from fitgap.models.devices import disable_tf32
from fitgap.models.outputs import class_scores, per_image
from fitgap.training.batches import Examples
from fitgap.training.checkpoint import Checkpoint
from fitgap.training.exact.stack import ExactStack
from fitgap.training.fine_tuning import TuningStack
from fitgap.training.lightning import LightningEnvironment, SIGTERMException, Trainer
from fitgap.training.member import Member, Record, network_threads
from fitgap.training.stack import Listener, Stack
from fitgap.training.step import DescentStack
from fitgap.utils.console import quiet_loggers

Arrays = dict[str, np.ndarray]
OUT_OF_MEMORY = (
    "One trial alone does not fit into the GPU's free memory. End other programs that use it, "
    "lower batch_size, or write run.device: cpu. Finished trials are kept."
)


@dataclass(frozen=True)
class Learned:
    """What a member learned. One that diverged has no measures and no predictions."""

    status: str
    history: list[Record]
    measures: Record
    parameters: int
    weights: Arrays
    predictions: dict[str, Arrays]
    # By side: (examples, classes), before any softmax.
    scores: Arrays = field(default_factory=dict)


def fit(
    recipes: Sequence[Recipe],
    splits: dict[str, Examples],
    classes: int,
    *,
    seed: int = 0,
    device: str = "cpu",
    listener: Listener | None = None,
    advance: Callable[[float], None] | None = None,
    last_epoch: int | None = None,
    probes: dict[str, Examples] | None = None,
    checkpoint: Checkpoint | None = None,
) -> list[Learned]:
    """`recipes` share a `stack_key`. `probes` are predicted at the end, but never measured.

    A stack that is too large for a GPU's memory trains as two halves.
    """
    shared = (splits, classes, seed, device, advance, last_epoch, probes)
    return _within_memory(recipes, listener, checkpoint, shared)


def _within_memory(
    recipes: Sequence[Recipe],
    listener: Listener | None,
    checkpoint: Checkpoint | None,
    shared: tuple[Any, ...],
) -> list[Learned]:
    with suppress(torch.OutOfMemoryError):
        return _fit(recipes, listener, checkpoint, *shared)
    # The failed stack is out of reach only now that its error is gone.
    gc.collect()
    torch.cuda.empty_cache()
    if not (half := len(recipes) // 2):
        raise UserError(OUT_OF_MEMORY)
    later = (lambda position, record: listener(half + position, record)) if listener else None
    first, second = (checkpoint and checkpoint.part(number) for number in (1, 2))
    return [
        *_within_memory(recipes[:half], listener, first, shared),
        *_within_memory(recipes[half:], later, second, shared),
    ]


def _fit(
    recipes: Sequence[Recipe],
    listener: Listener | None,
    checkpoint: Checkpoint | None,
    splits: dict[str, Examples],
    classes: int,
    seed: int,
    device: str,
    advance: Callable[[float], None] | None,
    last_epoch: int | None,
    probes: dict[str, Examples] | None,
) -> list[Learned]:
    disable_tf32(device)
    stack: Stack
    if recipes[0].optimizer == "exact":
        stack = ExactStack(recipes, splits, classes, seed, listener)
    elif recipes[0].fine_tunes:
        scratch = checkpoint.path.parent if checkpoint else None
        stack = TuningStack(recipes, splits, classes, seed, listener, device, scratch)
        stack.start_from_the_probe(fit, device)
    else:
        stack = DescentStack(recipes, splits, classes, seed, listener)
    if isinstance(stack, DescentStack):
        stack.last_epoch = last_epoch
    stack.advance, stack.checkpoint = advance or stack.advance, checkpoint
    with network_threads(recipes, device) as stack.threads:
        _run_lightning(stack, device)
        stack.to(device)
        predicted = stack.splits | {name: one.to(device) for name, one in (probes or {}).items()}
        predictions = _predictions(stack, predicted)
    learned = [_learned(stack, member, predictions.get(member, {})) for member in stack.members]
    # Lightning's cycles hold the stack until a full collection, and many folds would pile up.
    vars(stack).clear()
    return learned


def _run_lightning(stack: Stack, device: str) -> None:
    with warnings.catch_warnings(), quiet_loggers("pytorch_lightning", "lightning_fabric"):
        # Lightning advises on data loaders, optimizers and idle GPUs; all three are on purpose.
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        trainer = Trainer(
            accelerator=device,
            devices=1,
            # Stacks stop themselves.
            max_epochs=-1,
            # CPU kernels repeat themselves anyway, and this mode would slow them.
            deterministic="warn" if device == "cuda" else None,
            # One process, even inside a SLURM or MPI job.
            plugins=[LightningEnvironment()],
            barebones=True,
        )
        try:
            trainer.fit(stack)
        except SIGTERMException:
            # Lightning would exit with status 0, and DVC would record the stage as done.
            sys.exit(128 + signal.SIGTERM)


def _predictions(stack: Stack, splits: dict[str, Examples]) -> dict[Member, dict[str, Arrays]]:
    sound = [member for member in stack.members if member.status != "diverged"]
    predictions: dict[Member, dict[str, Arrays]] = {member: {} for member in sound}
    for side, examples in splits.items() if sound else ():
        for member, scores in zip(sound, stack.final_scores(sound, side, examples), strict=True):
            recipe = member.recipe
            predicted = per_image(recipe.loss, scores, examples.labels, recipe.gives_probabilities)
            predictions[member][side] = _arrays(predicted | {"scores": class_scores(scores)})
    return predictions


def _learned(stack: Stack, member: Member, predictions: dict[str, Arrays]) -> Learned:
    weights = member.network.state_dict(prefix="network.")
    weights |= stack.standardiser.state_dict(prefix="standardiser.")
    return Learned(
        status=member.status,
        history=member.history,
        measures={} if member.status == "diverged" else member.kept,
        parameters=sum(parameter.numel() for parameter in member.network.parameters()),
        weights=_arrays(weights),
        scores={side: own.pop("scores") for side, own in predictions.items()},
        predictions=predictions,
    )


def _arrays(tensors: dict[str, torch.Tensor]) -> Arrays:
    return {name: tensor.cpu().contiguous().numpy() for name, tensor in tensors.items()}
