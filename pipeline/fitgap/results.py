"""A study's trials as files under models/STUDY/. docs/outputs.md describes the format."""

import csv
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict
from safetensors.numpy import load_file, save

from fitgap.errors import UserError
from fitgap.files import digest, file_digest, read_json, write_json
from fitgap.params import Protocol
from fitgap.recipe import PROBLEM_KEYS, Recipe

FORMAT_VERSION = 1

# `inner` and `outer` are the trials of nested cross-validation.
Role = Literal["holdout", "fold", "refit", "inner", "outer"]
Arrays = dict[str, np.ndarray]


class Trial(BaseModel):
    """What is known of a trial before it trains."""

    model_config = ConfigDict(frozen=True)

    id: str
    setting: str
    role: Role
    fold: int | None
    outer_fold: int | None
    seed: int
    recipe: Recipe

    @property
    def problem(self) -> tuple[Any, ...]:
        return tuple(getattr(self.recipe, key) for key in PROBLEM_KEYS)


def _read_versioned(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path} is missing. Run dvc repro, or dvc pull.")
    stored = read_json(path)
    version = stored.pop("format_version")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, from a newer fitgap; this one reads up to "
            f"{FORMAT_VERSION}. Upgrade fitgap."
        )
    return stored


@dataclass(frozen=True, eq=False)
class Result:
    """A trained trial. Its larger files are read when asked for."""

    folder: Path
    trial: Trial
    status: str
    parameters: int
    measures: dict[str, float]
    # Stands for the weights, history and predictions: one MLflow run for each distinct digest.
    digest: str

    @classmethod
    def save(
        cls,
        study_folder: Path,
        trial: Trial,
        *,
        status: str,
        parameters: int,
        measures: dict[str, float],
        history: list[dict[str, float]],
        weights: Arrays,
        predictions: dict[str, Arrays],
    ) -> Self:
        folder = study_folder / trial.id
        folder.mkdir(parents=True, exist_ok=True)
        flat = {
            f"{side}.{key}": row for side in predictions for key, row in predictions[side].items()
        }
        (folder / "weights.safetensors").write_bytes(save(weights))
        (folder / "predictions.safetensors").write_bytes(save(flat))
        with (folder / "history.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, history[0] if history else ["epoch"], lineterminator="\n")
            writer.writeheader()
            writer.writerows(history)
        names = ("weights.safetensors", "predictions.safetensors", "history.csv")
        stored = {
            "format_version": FORMAT_VERSION,
            "trial": trial.model_dump(mode="json"),
            "status": status,
            "parameters": parameters,
            "measures": measures,
            "digest": digest([file_digest(folder / name) for name in names]),
        }
        write_json(folder / "trial.json", stored)
        return cls.load(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = _read_versioned(folder / "trial.json")
        stored["trial"] = Trial.model_validate(stored["trial"])
        stored["measures"] = {key: at for key, at in stored["measures"].items() if at is not None}
        return cls(folder, **stored)

    @property
    def recipe(self) -> Recipe:
        return self.trial.recipe

    @property
    def diverged(self) -> bool:
        return self.status == "diverged"

    def measure(self, name: str) -> float:
        """NaN where the trial diverged or has no such side."""
        return self.measures.get(name, math.nan)

    @cached_property
    def history(self) -> list[dict[str, float]]:
        with (self.folder / "history.csv").open(newline="") as file:
            return [{key: float(at) for key, at in row.items()} for row in csv.DictReader(file)]

    def weights(self) -> Arrays:
        return load_file(self.folder / "weights.safetensors")

    def predictions(self, side: str) -> Arrays:
        """Empty where the trial diverged or has no such side."""
        stored = load_file(self.folder / "predictions.safetensors")
        prefix = f"{side}."
        return {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}


@dataclass(frozen=True)
class StudyResults:
    name: str
    protocol: Protocol
    swept: tuple[str, ...]
    classes: list[str]
    data_digest: str
    results: list[Result]

    def save(self, folder: Path) -> None:
        stored = {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "protocol": self.protocol.model_dump(mode="json"),
            "swept": self.swept,
            "classes": self.classes,
            "data_digest": self.data_digest,
            "trials": [result.trial.id for result in self.results],
        }
        write_json(folder / "study.json", stored)

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = _read_versioned(folder / "study.json")
        stored["protocol"] = Protocol.model_validate(stored["protocol"])
        stored["swept"] = tuple(stored["swept"])
        results = [Result.load(folder / trial) for trial in stored.pop("trials")]
        return cls(**stored, results=results)
