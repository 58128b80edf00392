"""Where `weight_decay: auto` and `learning_rate: auto` start, and the values that they can try."""

import math

from fitgap.config.recipe import Recipe

AUTO = "auto"
STEPS_A_DECADE = 4
# The least and the most, and the first stack's stride, all in steps.
BOUNDS = {"weight_decay": (-28, 28), "learning_rate": (-24, 4)}
STRIDES = {"weight_decay": 4, "learning_rate": 2}
FIRST_VALUES = 4
WEAKEST_FIRST_DECAY = {"exact": 1e-3, "sgd": 1e-4, "adamw": 1e-2}


def value_at(step: int) -> float:
    return float(f"{10 ** (step / STEPS_A_DECADE):.2g}")


def step_of(value: float) -> int:
    return round(STEPS_A_DECADE * math.log10(value))


def first_values(key: str, usual: Recipe) -> list[float]:
    """`usual` has the study's other keys, and the default for this one."""
    least = usual.learning_rate / 10
    if key == "weight_decay":
        # Fine-tuning is back at the probe by a decay of 10 / learning_rate.
        least = (
            0.01 / usual.learning_rate if usual.fine_tunes else WEAKEST_FIRST_DECAY[usual.optimizer]
        )
    return [value_at(step_of(least) + STRIDES[key] * at) for at in range(FIRST_VALUES)]
