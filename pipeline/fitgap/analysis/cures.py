"""The cures that `cures: true` trains. A cure is one entry in `CURES`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from fitgap.config.recipe import PROBLEM_KEYS, USUAL_ENCODER, Recipe

DECAY, ENCODER, DOUBTFUL = "weight decay", "pretrained encoder", "leaving out doubtful labels"
# Sides in pixels. Shifts of two pixels only matter in a thumbnail.
THUMBNAIL, SMALLEST_FOR_EDGES, ENCODER_SIDES = 64, 12, (112, 84, 56)
# What a study is about, which a change of model leaves as it is.
THE_TASK = (*PROBLEM_KEYS, "loss", "class_weight", "soft_labels")

# A study's keys, as params.yaml has them.
Keys = dict[str, Any]
# Of an image as the data set holds it, (height, width, channels), or of a point.
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Cure:
    # From the winner's keys to the cure's. None where it does not apply.
    change: Callable[[Keys, Shape], Keys | None]
    # Where the winner's decay says nothing of the best one, these are tried first.
    decays: tuple[float, ...] = ()
    # Otherwise the winner's is, and this many times more and less.
    step: float = 3
    # Whether its gain is a cost of overfitting, and not of a model that sees too little.
    regularises: bool = True


def _sees_pixels(keys: Keys, shape: Shape) -> bool:
    return len(shape) == 3 and "features" not in keys


def _anew(keys: Keys, **model: Any) -> Keys:
    return {key: keys[key] for key in THE_TASK if key in keys} | model


def _descending(keys: Keys, **more: Any) -> Keys:
    """The solver takes no noise. A line needs few epochs."""
    return (
        keys | ({"optimizer": "sgd", "epochs": 12} if keys["optimizer"] == "exact" else {}) | more
    )


def encoder(keys: Keys, shape: Shape) -> Keys | None:
    if len(shape) != 3 or Recipe(**keys).encoder:
        return None
    return _anew(keys, features=USUAL_ENCODER, encoder_size=ENCODER_SIDES[0])


def middle_layers(keys: Keys, _: Shape) -> Keys:
    return keys | {"layers": "middle"}


def edges(keys: Keys, shape: Shape) -> Keys | None:
    if not _sees_pixels(keys, shape) or keys["model"] not in ("linear", "mlp"):
        return None
    small = min(Recipe(**keys).input_shape(shape)[:2]) < SMALLEST_FOR_EDGES
    return None if small else keys | {"features": "hog"}


def augmentation(keys: Keys, shape: Shape) -> Keys | None:
    if not _sees_pixels(keys, shape) or "augment" in keys:
        return None
    small = max(Recipe(**keys).input_shape(shape)[:2]) <= THUMBNAIL
    # Grey images are often of writing, which a mirror spoils.
    return _descending(keys, augment=["shift" if small else "crop"] + ["flip"] * (shape[2] == 3))


def dropout(keys: Keys, _: Shape) -> Keys | None:
    return None if "dropout" in keys else _descending(keys, dropout=0.3)


def smoothing(keys: Keys, _: Shape) -> Keys:
    return {"label_smoothing": 0.1} | keys


def early_stopping(keys: Keys, _: Shape) -> Keys:
    patience = max(1, Recipe(**keys).epochs // 5)
    return {"early_stopping": patience} | keys | {"evaluate_every": 1}


def smaller(keys: Keys, shape: Shape) -> Keys | None:
    recipe = Recipe(**keys)
    if recipe.fine_tunes:
        return keys | {"fine_tune": recipe.fine_tune // 2}
    if recipe.model == "linear" and _sees_pixels(keys, shape):
        return keys | {"input_size": max(recipe.input_shape(shape)[:2]) // 2}
    return keys | {"width": recipe.width / 2}


def larger(keys: Keys, _: Shape) -> Keys:
    recipe = Recipe(**keys)
    return keys | {"width": 2 * recipe.width, "fine_tune": recipe.fine_tune + 1}


def network(keys: Keys, shape: Shape) -> Keys | None:
    if keys["model"] != "linear":
        return None
    if not _sees_pixels(keys, shape):
        features = {key: keys[key] for key in ("features", "encoder_size", "layers") if key in keys}
        return _anew(keys, model="mlp", learning_rate=0.02, **features)
    thumbnails = {"input_size": 32} if max(shape[:2]) > 32 else {}
    return _anew(keys, model="convnet", channels=[8, 16], epochs=12, **thumbnails)


def l1(keys: Keys, _: Shape) -> Keys | None:
    # The solver is slow to prove an L1 optimum, long after the answers have stopped changing.
    rough = {"tolerance": 0.05, "max_iterations": 150}
    return None if "penalty" in keys else keys | {"penalty": "l1"} | rough


def l2(keys: Keys, _: Shape) -> Keys:
    return keys | {"penalty": "l2"}


# Where the budget runs out, the later ones are left untried.
CURES = {
    # Where the study has swept it, that sweep is the measurement.
    DECAY: Cure(lambda keys, _: keys, step=10),
    ENCODER: Cure(encoder, (0.003, 0.03, 0.3), regularises=False),
    "middle layers": Cure(middle_layers, regularises=False),
    "augmentation": Cure(augmentation),
    "HOG features": Cure(edges, (0.01, 0.1, 1), regularises=False),
    # The same keys, on fewer images: see training/doubtful.py.
    DOUBTFUL: Cure(lambda keys, _: keys),
    "dropout": Cure(dropout),
    "label smoothing": Cure(smoothing),
    "early stopping": Cure(early_stopping),
    "smaller model": Cure(smaller),
    "small network": Cure(network, (0.001, 0.004), regularises=False),
    "larger model": Cure(larger, regularises=False),
    "L1 penalty": Cure(l1, (1e-4, 1e-3, 0.01)),
    "L2 penalty": Cure(l2, (1e-3, 0.01, 0.1)),
}


def cured(name: str, winner: Recipe, shape: Shape, swept: Collection[Recipe] = ()) -> Recipe | None:
    """The winner with this cure. None if it does not apply, or `swept` has tried it already."""
    keys = CURES[name].change(winner.to_params(), shape)
    try:
        # Twice, to be rid of keys that it does not read.
        recipe = keys and Recipe(**Recipe(**keys).to_params())
    except ValueError:
        return None
    if name == DECAY and any(one.weight_decay != winner.weight_decay for one in swept):
        return None
    if not recipe or name in (DECAY, DOUBTFUL):
        return recipe or None
    tried = (one.with_decay(recipe.weight_decay).effective_settings() for one in (winner, *swept))
    idle = {"evaluate_every": None}
    return (
        None if any(one | idle == recipe.effective_settings() | idle for one in tried) else recipe
    )
