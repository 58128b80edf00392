"""A recipe: every choice that decides what one trial learns. Each field is a study key."""

import difflib
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from fitgap.errors import did_you_mean
from fitgap.utils import formatting

BUILT_IN_MODELS = ("linear", "mlp", "convnet")
BUILT_IN_FEATURES = ("pixels", "hog")
# Each value of these keys is a problem of its own, with its own winner.
PROBLEM_KEYS = ("train_size", "label_noise", "dimensions")
DESCENT_KEYS = (
    "learning_rate",
    "momentum",
    "schedule",
    "batch_size",
    "epochs",
    "evaluate_every",
    "early_stopping",
    "augment",
    "dropout",
    "precision",
)
DEFAULT_PATIENCE = 5
# Some encoders were trained at 518 pixels. Enlarging an image beyond this only costs time.
ENCODER_SIDE = 224
USUAL_ENCODER = "vit_small_patch14_dinov2.lvd142m"
FINE_TUNING = {"optimizer": "adamw", "batch_size": 32, "epochs": 4}
FINE_TUNING_RATES = {"adamw": 1e-4, "sgd": 1e-3}
Augmentation = Literal["flip", "shift", "crop", "brightness", "vertical_flip", "turn"]


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _is_timm_name(name: Any) -> bool:
    """Only timm can tell for sure, but its names have a digit, or a dot or underscore within."""
    return isinstance(name, str) and ":" not in name and bool(re.search(r"\d|[._]\w", name))


Number = Annotated[float, BeforeValidator(_not_a_boolean), Field(allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(_not_a_boolean)]
Count = Annotated[Whole, Field(ge=1)]
Share = Annotated[Number, Field(ge=0, lt=1)]


class Section(BaseModel):
    """A part of params.yaml."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Recipe(Section):
    """docs/params.md describes each key."""

    model: str = "linear"
    channels: Annotated[tuple[Count, ...], Field(min_length=1)] = (16, 32)
    convolutions: tuple[Count, ...] = (1,)
    pooling: Literal["max", "average", "stride"] = "max"
    hidden: tuple[Count, ...] = (128,)
    width: Annotated[Number, Field(gt=0)] = 1.0
    batch_norm: bool = False
    dropout: Share = 0.0

    features: str = "pixels"
    encoder_size: Annotated[Whole, Field(ge=16)] | None = None

    loss: Literal["cross_entropy", "logistic", "hinge", "squared_hinge", "squared"] = (
        "cross_entropy"
    )
    label_smoothing: Share = 0.0
    soft_labels: bool | None = None
    class_weight: Literal["balanced", "adjusted"] | None = None

    weight_decay: Annotated[Number, Field(ge=0)] = 1e-3
    penalty: Literal["l2", "l1", "elastic_net"] = "l2"
    l1_ratio: Annotated[Number, Field(ge=0, le=1)] = 0.5

    optimizer: Literal["exact", "sgd", "adamw"] = "sgd"
    learning_rate: Annotated[Number, Field(gt=0, le=1e30)] = 0.05
    momentum: Share = 0.9
    schedule: Literal["linear", "constant"] = "linear"
    batch_size: Count = 100
    epochs: Count = 30
    evaluate_every: Count = 1
    early_stopping: Count | None = None
    augment: tuple[Augmentation, ...] = ()
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    tolerance: Annotated[Number, Field(gt=0, lt=1)] = 1e-4
    max_iterations: Count | None = None

    train_size: Annotated[Whole, Field(ge=2)] | None = None
    label_noise: Share = 0.0
    dimensions: Count | None = None

    input_size: Count | None = None
    layers: Literal["last", "middle"] = "last"
    fine_tune: Count = 1

    @model_validator(mode="before")
    @classmethod
    def _defaults_that_depend_on_other_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        if _is_timm_name(given.get("model")):
            rate = FINE_TUNING_RATES.get(str(given.get("optimizer")), FINE_TUNING_RATES["adamw"])
            return FINE_TUNING | {"learning_rate": rate} | given
        linear = given.get("model", "linear") == "linear"
        solvable = linear and given.get("loss") != "hinge" and given.keys().isdisjoint(DESCENT_KEYS)
        optimizer = given.get("optimizer", "exact" if solvable else "sgd")
        rate = 1e-3 if optimizer == "adamw" else 0.01 if linear else 0.05
        return {"optimizer": optimizer, "learning_rate": rate, **given}

    @field_validator("model")
    @classmethod
    def _known_model(cls, name: str) -> str:
        if name not in BUILT_IN_MODELS and ":" not in name and not _is_timm_name(name):
            raise ValueError(
                f"{name} is no model. {did_you_mean(name, BUILT_IN_MODELS)} "
                "Your own network is written module:function, and a pretrained one by its timm name"
            )
        return name

    @field_validator("features")
    @classmethod
    def _features_not_misspelt(cls, name: str) -> str:
        # Any other word is taken for an encoder's name, which only timm can check.
        near = difflib.get_close_matches(name.lower(), BUILT_IN_FEATURES, cutoff=0.7)
        if near and name not in BUILT_IN_FEATURES and ":" not in name:
            raise ValueError(f"{name} is no kind of feature. Did you mean {near[0]}?")
        return name

    @field_validator("channels", "convolutions", "hidden", mode="before")
    @classmethod
    def _one_size_is_a_list_of_one(cls, sizes: Any) -> Any:
        return sizes if isinstance(sizes, list | tuple) else [sizes]

    @field_validator("augment", mode="before")
    @classmethod
    def _augment_shorthand(cls, value: Any) -> Any:
        if value is True:
            return ["flip", "shift"]
        if value in (False, None, "none"):
            return []
        return sorted(value, key=str) if isinstance(value, list | tuple) else [value]

    @field_validator("early_stopping", mode="before")
    @classmethod
    def _patience_shorthand(cls, value: Any) -> Any:
        return DEFAULT_PATIENCE if value is True else None if value is False else value

    @field_validator("class_weight", mode="before")
    @classmethod
    def _none_is_null(cls, value: Any) -> Any:
        return None if value == "none" else value

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.optimizer == "exact":
            self._check_solvable()
        if self.optimizer == "adamw" and self.penalty != "l2":
            raise ValueError(
                "optimizer: adamw decays weights without a penalty. "
                f"Use optimizer: sgd or exact for penalty: {self.penalty}"
            )
        if self.loss != "cross_entropy" and (self.label_smoothing or self.soft_labels):
            raise ValueError("label_smoothing and soft_labels need loss: cross_entropy")
        if self.loss != "cross_entropy" and self.class_weight == "adjusted":
            raise ValueError("class_weight: adjusted needs loss: cross_entropy. Write balanced")
        if self.soft_labels and self.label_noise:
            raise ValueError("soft_labels would hide label_noise. Use one of them")
        if self.features != "pixels" and self.model == "convnet":
            raise ValueError("a convnet learns its own features. Use model: linear or mlp")
        if self.features != "pixels" and self.fine_tunes:
            raise ValueError(
                "a pretrained model takes pixels. Remove features, or use model: linear"
            )
        if self.features != "pixels" and self.augment:
            raise ValueError("augment needs features: pixels; other features are computed once")
        if len(self.convolutions) not in (1, len(self.channels)):
            raise ValueError("convolutions needs one number, or one for each entry of channels")
        if self.batch_norm and self.batch_size < 4:
            raise ValueError("batch_norm needs a batch_size of 4 or more")
        return self

    def _check_solvable(self) -> None:
        if self.model != "linear":
            raise ValueError(
                "optimizer: exact solves convex problems, so it needs model: linear. "
                f"Train model: {self.model} with optimizer: sgd or adamw"
            )
        if self.loss == "hinge":
            raise ValueError(
                "optimizer: exact needs a smooth loss: cross_entropy, logistic, squared_hinge or "
                "squared. Train loss: hinge with optimizer: sgd"
            )
        for key in ("dropout", "augment", "early_stopping"):
            if getattr(self, key):
                raise ValueError(f"{key} needs optimizer: sgd or adamw, not exact")

    @property
    def l1(self) -> float:
        """The coefficient of sum(abs(w)) in the objective."""
        share = {"l2": 0.0, "l1": 1.0, "elastic_net": self.l1_ratio}[self.penalty]
        return self.weight_decay * share

    @property
    def l2(self) -> float:
        """The coefficient of sum(w^2) / 2 in the objective, which decoupled decay is no part of."""
        return 0.0 if self.optimizer == "adamw" else self.weight_decay - self.l1

    @property
    def uses_encoder(self) -> bool:
        return self.features not in BUILT_IN_FEATURES and ":" not in self.features

    @property
    def fine_tunes(self) -> bool:
        return _is_timm_name(self.model)

    @property
    def encoder(self) -> str | None:
        """The timm name of the pretrained network that it uses, frozen or not."""
        return self.model if self.fine_tunes else self.features if self.uses_encoder else None

    @property
    def gives_probabilities(self) -> bool:
        return self.loss in ("cross_entropy", "logistic")

    @property
    def output_name(self) -> str:
        """What a prediction's number is called."""
        return "probability" if self.gives_probabilities else "score"

    @property
    def can_fit_soft_labels(self) -> bool:
        return (
            self.soft_labels is not False and self.loss == "cross_entropy" and not self.label_noise
        )

    @property
    def monitored_loss(self) -> str:
        return "validation_balanced_loss" if self.class_weight else "validation_loss"

    @property
    def iteration_budget(self) -> int:
        # With no decay there is often no optimum to find, and the whole budget would be spent.
        return self.max_iterations or (20_000 if self.weight_decay else 1_000)

    def chosen_precision(self, has_bfloat16: bool) -> str:
        if self.precision != "auto":
            return self.precision
        return (
            "bfloat16"
            if has_bfloat16 and (self.model == "convnet" or self.fine_tunes)
            else "float32"
        )

    def input_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of an image of this shape, as its network or feature function gets it."""
        shrinks = self.input_size and not self.encoder and len(shape) == 3
        scale = min(1, self.input_size / max(shape[:2])) if shrinks and self.input_size else 1
        return (*(max(1, round(scale * side)) for side in shape[:2]), *shape[2:])

    def with_decay(self, decay: float) -> Self:
        return self.model_copy(update={"weight_decay": decay})

    def format_value(self, key: str) -> str:
        """Returns a key's value for a reader. A `train_size` or `dimensions` of None is "all"."""
        value = getattr(self, key)
        return "all" if value is None and key in PROBLEM_KEYS else formatting.value(value)

    def describe(self, keys: Iterable[str]) -> str:
        """Returns these keys with their values, such as "weight_decay 0.1, width 2"."""
        return ", ".join(f"{key} {self.format_value(key)}" for key in keys)

    def to_params(self) -> dict[str, Any]:
        """As params.yaml would have it: the model, the optimizer, and what is not their default."""
        always = {"model": self.model, "optimizer": self.optimizer}
        usual = Recipe.model_validate(always).model_dump(mode="json")
        return always | {
            key: at for key, at in self.effective_settings().items() if at != usual[key]
        }

    def effective_settings(self) -> dict[str, Any]:
        """The keys that this recipe reads, with their values."""
        idle = set(DESCENT_KEYS if self.optimizer == "exact" else ("tolerance", "max_iterations"))
        if self.model != "convnet":
            idle |= {"channels", "convolutions", "pooling"}
        if self.model not in ("mlp", "convnet"):
            idle |= {"hidden", "width", "batch_norm"}
        if self.model not in BUILT_IN_MODELS:
            idle.add("dropout")
        if self.penalty != "elastic_net":
            idle.add("l1_ratio")
        idle.add("input_size" if self.encoder else "encoder_size")
        if not self.uses_encoder:
            idle.add("layers")
        if not self.fine_tunes:
            idle.add("fine_tune")
        return self.model_dump(mode="json", exclude=idle)
