"""params.yaml as typed objects. `params_file` reads them; docs/params.md describes each key."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fitgap.settings.recipe import Count, Number, Recipe, Section, Share, Whole

Seed = Annotated[Whole, Field(ge=0, lt=2**32)]


class Data(Section):
    source: Annotated[str, Field(min_length=1)]
    classes: Annotated[tuple[str, ...], Field(min_length=2)] | None = None
    image_size: Annotated[Whole, Field(ge=1, le=1024)] | None = None
    group: Annotated[str, Field(min_length=1)] | None = None
    skip_unreadable: bool = False
    samples: Annotated[Whole, Field(ge=20, le=1_000_000)] = 2000
    task: Literal["classes", "denoised"] = "classes"
    noise: Annotated[Number, Field(gt=0, le=1)] = 0.1

    @field_validator("classes", mode="before")
    @classmethod
    def _digits_are_names(cls, names: Any) -> Any:
        if not isinstance(names, list):
            return names
        names = [str(name) if type(name) is int else name for name in names]
        if any(names.count(name) > 1 for name in names):
            raise ValueError("names a class twice")
        return names

    @field_validator("group")
    @classmethod
    def _is_a_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        return pattern


class Split(Section):
    seed: Seed = 0
    validation: Annotated[Number, Field(gt=0, lt=1)] = 0.2
    test: Share = 0.2


class Run(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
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


@dataclass(frozen=True)
class Params:
    data: Data
    split: Split
    studies: dict[str, Study]
    run: Run
