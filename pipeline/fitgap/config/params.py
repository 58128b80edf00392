"""params.yaml as typed objects. `reading` reads them; docs/params.md describes each key."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Final, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fitgap.config.recipe import Count, Number, Recipe, Section, Share, Whole
from fitgap.errors import did_you_mean

MOST_TRIALS = 50_000
BEST: Final = "best"

Seed = Annotated[Whole, Field(ge=0, lt=2**32)]
Text = Annotated[str, Field(min_length=1)]
COLUMN_ROLES = ("path", "label", "split", "group")
Resize = Literal["stretch", "pad", "crop"]


def _as_text(name: Any) -> Any:
    """YAML reads a name such as 7 as a number."""
    return str(name) if type(name) is int else name


class Preprocessing(Section):
    """How an image becomes a model's input. It is stored with the data set and with the model."""

    resize: Resize
    # The values that become black and white, in images of more than 8 bits.
    pixel_range: tuple[float, float] | None = None
    # Whether large JPEGs were decoded at a reduced scale, and known by an eighth of their size.
    reduced_jpegs: bool = False


# What format 1 did.
CROPPED = Preprocessing(resize="crop")


class DataConfig(Section):
    source: Annotated[str, Field(min_length=1)]
    classes: Annotated[tuple[str, ...], Field(min_length=2)] | None = None
    image_size: Annotated[Whole, Field(ge=1, le=1024)] | None = None
    group: Annotated[str, Field(min_length=1)] | None = None
    skip_unreadable: bool = False
    samples: Annotated[Whole, Field(ge=20, le=1_000_000)] = 2000
    task: Literal["classes", "denoised"] = "classes"
    noise: Annotated[Number, Field(gt=0, le=1)] = 0.1
    resize: Resize = "stretch"
    pixel_range: tuple[Number, Number] | None = None
    include: tuple[Text, ...] = ()
    exclude: tuple[Text, ...] = ()
    columns: dict[str, Text] = Field(default_factory=dict)
    label: Text | None = None
    positive: Annotated[Text, BeforeValidator(_as_text)] | None = None
    corrections: Text | None = None
    recall: Annotated[Number, Field(gt=0, le=1)] = 0.95
    # Where every study has an encoder: the side that it wants, in place of a thumbnail's.
    _encoder_side: int | None = None

    @property
    def encoder_side(self) -> int | None:
        return self._encoder_side

    def for_encoders(self, side: int) -> Self:
        copy = self.model_copy()
        copy._encoder_side = None if self.image_size else side
        return copy

    @field_validator("include", "exclude", mode="before")
    @classmethod
    def _one_pattern_is_a_list_of_one(cls, patterns: Any) -> Any:
        listed = patterns if isinstance(patterns, list | tuple) else [patterns] * bool(patterns)
        return list(map(_as_text, listed))

    @field_validator("columns", mode="before")
    @classmethod
    def _known_roles(cls, columns: Any) -> Any:
        if not isinstance(columns, dict):
            return {} if columns is None else columns
        for role in columns.keys() - COLUMN_ROLES:
            raise ValueError(
                f"{role} is no kind of column. {did_you_mean(str(role), COLUMN_ROLES)}"
            )
        return {role: _as_text(name) for role, name in columns.items() if name is not None}

    @field_validator("pixel_range")
    @classmethod
    def _black_comes_first(cls, ends: tuple[float, float] | None) -> tuple[float, float] | None:
        if ends and ends[0] >= ends[1]:
            raise ValueError("should give black, then a larger value for white")
        return ends

    @field_validator("classes", mode="before")
    @classmethod
    def _digits_are_names(cls, names: Any) -> Any:
        if not isinstance(names, list):
            return names
        names = list(map(_as_text, names))
        if any(names.count(name) > 1 for name in names):
            raise ValueError("names a class twice")
        return names

    @field_validator("group", "label")
    @classmethod
    def _is_a_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        return pattern


class SplitConfig(Section):
    seed: Seed = 0
    validation: Annotated[Number, Field(gt=0, lt=1)] = 0.2
    test: Share = 0.2
    # By default together for a user's own images, and ignored in a named data set.
    siblings: Literal["together", "ignore"] | None = None


class RunConfig(Section):
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    workers: Count | None = None
    experiment: Annotated[str, Field(min_length=1)] = "fitgap"
    checkpoint_seconds: Annotated[Number, Field(ge=0)] = 30
    ray_address: Annotated[str, Field(min_length=1)] | None = None

    @field_validator("ray_address")
    @classmethod
    def _a_running_cluster(cls, address: str | None) -> str | None:
        if address == "local":
            raise ValueError("names a running cluster. Leave it out to train on this machine")
        return address

    @field_validator("workers", mode="before")
    @classmethod
    def _auto_is_null(cls, workers: Any) -> Any:
        return None if workers == "auto" else workers


class Protocol(Section):
    """How a study repeats its settings and chooses among them. These keys cannot be swept."""

    seed: Seed = 0
    seeds: Count = 1
    folds: Annotated[Whole, Field(ge=2)] | None = None
    random_splits: Count | None = None
    refit: bool | None = None
    select: Literal["loss", "error", "one_standard_error"] = "loss"
    metric: Literal["error", "balanced_error"] = "error"
    calibrate: bool = False
    cures: bool = False

    @model_validator(mode="after")
    def _one_kind_of_resampling(self) -> Self:
        if self.folds and self.random_splits:
            raise ValueError("folds and random_splits both cross-validate. Keep one of them")
        return self

    @property
    def cross_validates(self) -> bool:
        return bool(self.folds or self.random_splits)


@dataclass(frozen=True)
class Study:
    name: str
    protocol: Protocol
    swept: tuple[str, ...]
    settings: tuple[Recipe, ...]
    # Keys that are written down, but that none of the settings reads.
    idle: tuple[str, ...] = ()
    # Keys that are `auto`. `settings` are then those of the first round.
    searched: tuple[str, ...] = ()

    def trial_count(self, nested: bool) -> int:
        """Of the sweep: on the plain split, on each fold and, if nested, on each fold's folds."""
        folds = self.protocol.folds or self.protocol.random_splits or 0
        return len(self.settings) * self.protocol.seeds * (1 + folds + nested * folds**2)


@dataclass(frozen=True)
class Params:
    data: DataConfig
    split: SplitConfig
    studies: dict[str, Study]
    run: RunConfig
    deliver: Literal["first", "best"] = "first"
