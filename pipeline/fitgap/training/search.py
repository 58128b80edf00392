"""The rounds of `auto`: from the validation losses so far, the settings to train next.

Along each direction from the best setting, a round steps past an edge, or to the lowest point of
the parabola through its two neighbours. It reads nothing else, so it repeats itself exactly.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fitgap.analysis.choice import Setting
from fitgap.config.auto import BOUNDS, STRIDES, WEAKEST_FIRST_DECAY, step_of, value_at
from fitgap.config.recipe import Recipe

MOST_ROUNDS = 8
# A smaller change of the loss is not worth a trial.
FLAT = 0.003

Place = tuple[int, ...]
# How many steps away along a direction, and the loss there.
Neighbour = tuple[int, float]


def _moves(loss: float, below: Neighbour | None, above: Neighbour | None, stride: int) -> list[int]:
    if below is None or above is None:
        known = below or above
        if known and known[1] <= (1 + FLAT) * loss < math.inf:
            return []
        return [-stride] * (below is None) + [stride] * (above is None)
    if max(below[1], above[1]) <= (1 + FLAT) * loss:
        return []
    if math.isinf(below[1] + above[1]):
        return [int(side[0] / 2) for side in (below, above)]
    curve = np.polyfit([below[0], 0, above[0]], [below[1], loss, above[1]], 2)
    lowest = -curve[1] / (2 * curve[0])
    if move := round(lowest):
        return [move]
    # A parabola through far neighbours is too rough to end on.
    toward, away = (above[0], below[0]) if lowest > 0 else (below[0], above[0])
    return [int(np.sign(toward))] * (min(abs(toward), abs(away)) > 1)


def next_places(losses: dict[Place, float], keys: Sequence[str]) -> Iterator[Place]:
    """A place holds the step of each key. Where all diverged, the smallest values count as best."""
    best = np.array(min(sorted(losses), key=losses.__getitem__))
    axes = list(np.eye(len(keys), dtype=int))
    # With descent, it is nearly the product of rate and decay that matters.
    directions = axes + ([axes[0] - axes[1]] if len(keys) > 1 else [])
    nearest = min(abs(best - place).max() for place in losses if (best != place).any())
    for direction in directions:
        stride = min(STRIDES[key] for key, part in zip(keys, direction, strict=True) if part)
        tried = {at: losses.get(tuple(best + at * direction)) for at in range(-8, 9) if at}
        line = [(at, loss) for at, loss in tried.items() if loss is not None]
        below = max((one for one in line if one[0] < 0), default=None)
        above = min((one for one in line if one[0] > 0), default=None)
        stride = stride if len(keys) == 1 else min(stride, 2 * nearest)
        for move in _moves(losses[tuple(best)], below, above, stride):
            place = tuple((best + move * direction).tolist())
            bounds = zip(map(BOUNDS.__getitem__, keys), place, strict=True)
            if place not in losses and all(low <= at <= high for (low, high), at in bounds):
                yield place


def next_round(settings: Sequence[Setting], keys: Sequence[str], barred: set[str]) -> list[Recipe]:
    """For one problem. Any other swept keys stay as the best setting has them."""

    def loss(setting: Setting) -> float:
        return math.inf if setting.diverged or setting.id in barred else setting.validation.loss

    def others(recipe: Recipe) -> dict[str, object]:
        return recipe.model_dump(exclude=set(keys))

    lowest = min(settings, key=loss)
    best = lowest.recipe
    # A weaker decay then only scales the same answers up, and takes the solver far longer.
    separated = best.optimizer == "exact" and lowest.mean("train_error") == 0
    losses = {
        tuple(step_of(getattr(one.recipe, key)) for key in keys): loss(one)
        for one in settings
        if others(one.recipe) == others(best)
    }
    places = dict.fromkeys(next_places(losses, keys))
    recipes = (
        best.model_copy(update=dict(zip(keys, map(value_at, place), strict=True)))
        for place in places
    )
    return [
        one for one in recipes if not separated or one.weight_decay >= WEAKEST_FIRST_DECAY["exact"]
    ]
