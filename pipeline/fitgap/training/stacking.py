"""Cuts a plan into stacks that fit the memory and keep every worker busy."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from fitgap.config.recipe import ENCODER_SIDE, Recipe
from fitgap.models.networks import build_network, layer_outputs
from fitgap.models.objective import output_count
from fitgap.training.exact.lbfgs import MEMORY
from fitgap.training.member import takes_a_thread
from fitgap.training.plan import Planned
from fitgap.training.stack import stack_key

# Beyond this a stack saves no more time, and its first results come later.
MOST_TRIALS_A_STACK = 32
# Of a pretrained network, about.
A_BLOCKS_VALUES_A_PIXEL = 100


def _activations(recipe: Recipe, network: nn.Module, input_shape: tuple[int, ...]) -> int:
    if recipe.fine_tunes:
        pixels = (recipe.encoder_size or ENCODER_SIDE) ** 2
        return recipe.fine_tune * A_BLOCKS_VALUES_A_PIXEL * pixels
    return sum(size for _, size in layer_outputs(network, input_shape))


def trial_bytes(recipe: Recipe, input_shape: tuple[int, ...], images: int, classes: int) -> int:
    """A generous estimate of what one more member adds to a stack's memory."""
    outputs = output_count(recipe.loss, classes)
    network = build_network(recipe, (input_shape[-1], *input_shape[:-1]), outputs, seed=0)
    parameters = sum(parameter.numel() for parameter in network.parameters())
    # The weights with their gradient, momentum and best epoch, or the solver's past moves; twice,
    # since a checkpoint copies them. L1 is solved in float64, on masked copies.
    copies = (2 * MEMORY + 10) * (4 if recipe.l1 else 1) if recipe.optimizer == "exact" else 5
    # What a batch leaves behind for its gradient, and that gradient.
    batch = 2 * recipe.batch_size * _activations(recipe, network, input_shape)
    return 4 * (2 * copies * parameters + images * (8 * outputs + 16) + batch)


def stacks(
    plan: Sequence[Planned], slots: int, room: int, bytes_of: Callable[[Planned], int]
) -> Iterator[list[Planned]]:
    """`slots` stacks can train at once, each in `room` bytes."""
    grouped: dict[Any, list[Planned]] = defaultdict(list)
    for planned in plan:
        recipe = planned.trial.recipe
        # One member that cannot have a thread of its own would deny all the others theirs.
        grouped[planned.lockstep, stack_key(recipe), takes_a_thread(recipe)].append(planned)
    for group in grouped.values():
        most = min(MOST_TRIALS_A_STACK, math.ceil(len(group) / math.ceil(slots / len(grouped))))
        stack: list[Planned] = []
        filled = 0
        for planned, size in zip(group, map(bytes_of, group), strict=True):
            if stack and (len(stack) == most or filled + size > room):
                yield stack
                stack, filled = [], 0
            stack.append(planned)
            filled += size
        yield stack
