"""Cuts a plan into stacks that fit the memory and keep every worker busy."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fitgap.learning.exact.lbfgs import MEMORY
from fitgap.learning.networks import build_network
from fitgap.learning.objective import output_count
from fitgap.learning.stack import stack_key
from fitgap.settings.recipe import Recipe
from fitgap.training.plan import Planned

# Beyond this a stack saves no more time, and its first results come later.
MOST_TRIALS_A_STACK = 32


def trial_bytes(recipe: Recipe, input_shape: tuple[int, ...], images: int, classes: int) -> int:
    """A generous estimate of what one more member adds to a stack's memory."""
    outputs = output_count(recipe.loss, classes)
    network = build_network(recipe, (input_shape[-1], *input_shape[:-1]), outputs, seed=0)
    parameters = sum(parameter.numel() for parameter in network.parameters())
    # The weights with their gradient, momentum and best epoch, or the solver's past moves; twice,
    # since a checkpoint copies them. L1 is solved in float64, on masked copies.
    copies = (2 * MEMORY + 10) * (4 if recipe.l1 else 1) if recipe.optimizer == "exact" else 5
    return 4 * (2 * copies * parameters + images * (8 * outputs + 16))


def stacks(
    plan: Sequence[Planned], slots: int, room: int, bytes_of: Callable[[Planned], int]
) -> Iterator[list[Planned]]:
    """`slots` stacks can train at once, each in `room` bytes."""
    grouped: dict[Any, list[Planned]] = defaultdict(list)
    for planned in plan:
        grouped[planned.lockstep, stack_key(planned.trial.recipe)].append(planned)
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
