"""The search for `weight_decay: auto` and `learning_rate: auto`.

Values lie on a logarithmic grid. Each round looks along each direction from the best point so far,
and steps past the edge of what was tried, or to the minimum of the parabola through that point
and its two neighbours. It reads only validation losses, and draws nothing at random.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fitgap.analysis.selection import Setting
from fitgap.config.params import (
    MIN_FIRST_DECAY,
    SEARCH_BOUNDS,
    SEARCH_STRIDES,
    grid_step,
    grid_value,
)
from fitgap.config.recipe import Recipe

MAX_ROUNDS = 8
# A smaller relative change of the loss is not worth a trial.
MIN_GAIN = 0.003
# In steps of the grid.
MAX_NEIGHBOUR_DISTANCE = 8

# A step of the grid for each searched key.
GridPoint = tuple[int, ...]


class Neighbour(NamedTuple):
    # In steps along a direction from the best point.
    offset: int
    loss: float


def _next_offsets(
    loss: float, below: Neighbour | None, above: Neighbour | None, stride: int
) -> list[int]:
    """Returns where to try next along one direction, from the best point and its neighbours."""
    flat = (1 + MIN_GAIN) * loss
    if below is None or above is None:
        neighbour = below or above
        if neighbour and neighbour.loss <= flat < math.inf:
            return []
        return [offset for offset, known in ((-stride, below), (stride, above)) if known is None]
    if max(below.loss, above.loss) <= flat:
        return []
    if math.isinf(below.loss + above.loss):
        return [int(below.offset / 2), int(above.offset / 2)]
    a, b, _ = np.polyfit([below.offset, 0, above.offset], [below.loss, loss, above.loss], 2)
    minimum = -b / (2 * a)
    if round(minimum):
        return [round(minimum)]
    # A parabola through far neighbours is too rough to end on.
    if min(-below.offset, above.offset) > 1:
        return [1 if minimum > 0 else -1]
    return []


def next_points(losses: dict[GridPoint, float], keys: Sequence[str]) -> Iterator[GridPoint]:
    """Yields the points to try next. If all diverged, the smallest values count as the best."""
    best = np.array(min(sorted(losses), key=losses.__getitem__))
    nearest = min(abs(best - point).max() for point in losses if (best != point).any())
    directions = list(np.eye(len(keys), dtype=int))
    if len(keys) > 1:
        # Under SGD it is nearly the product of the learning rate and the decay that matters.
        directions.append(directions[0] - directions[1])

    def nearest_tried(direction: np.ndarray, sign: int) -> Neighbour | None:
        for distance in range(1, MAX_NEIGHBOUR_DISTANCE + 1):
            point = tuple(best + sign * distance * direction)
            if point in losses:
                return Neighbour(sign * distance, losses[point])
        return None

    for direction in directions:
        stride = min(SEARCH_STRIDES[keys[axis]] for axis in np.flatnonzero(direction).tolist())
        if len(keys) > 1:
            stride = min(stride, 2 * nearest)
        below, above = nearest_tried(direction, -1), nearest_tried(direction, 1)
        for offset in _next_offsets(losses[tuple(best)], below, above, stride):
            point = tuple((best + offset * direction).tolist())
            in_bounds = all(
                SEARCH_BOUNDS[key][0] <= step <= SEARCH_BOUNDS[key][1]
                for key, step in zip(keys, point, strict=True)
            )
            if in_bounds and point not in losses:
                yield point


def next_recipes(
    settings: Sequence[Setting], keys: Sequence[str], diverged: set[str]
) -> list[Recipe]:
    """Returns the next round's recipes. Other swept keys stay as the best setting has them."""
    recipes = []
    # Losses of different kinds do not compare, so each kind has a search of its own.
    for kind in dict.fromkeys(setting.recipe.loss for setting in settings):
        comparable = [setting for setting in settings if setting.recipe.loss == kind]
        recipes += _search_around_best(comparable, keys, diverged)
    return recipes


def _search_around_best(
    settings: Sequence[Setting], keys: Sequence[str], diverged: set[str]
) -> list[Recipe]:
    def loss(setting: Setting) -> float:
        return math.inf if setting.diverged or setting.id in diverged else setting.validation.loss

    def other_keys(setting: Setting) -> dict[str, object]:
        return setting.recipe.model_dump(exclude=set(keys))

    best = min(settings, key=loss)
    losses = {
        tuple(grid_step(getattr(setting.recipe, key)) for key in keys): loss(setting)
        for setting in settings
        if other_keys(setting) == other_keys(best)
    }
    recipes = [
        best.recipe.model_copy(update=dict(zip(keys, map(grid_value, point), strict=True)))
        for point in dict.fromkeys(next_points(losses, keys))
    ]
    if best.recipe.optimizer == "exact" and best.mean("train_error") == 0:
        # A weaker decay then only scales the same answers up, and takes the solver far longer.
        return [recipe for recipe in recipes if recipe.weight_decay >= MIN_FIRST_DECAY["exact"]]
    return recipes
