"""A study's trials as files under models/STUDY/. docs/outputs.md describes the format."""

import csv
import dataclasses
import math
import shutil
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict
from safetensors.numpy import load_file, save

from fitgap.config.params import CROPPED, Preprocessing, Protocol
from fitgap.config.recipe import PROBLEM_KEYS, Recipe
from fitgap.errors import DamagedFileError, MissingFileError, NewerFormatError, UserError
from fitgap.utils.files import checked, digest, file_digest, read_json, write_checked_json

FORMAT_VERSION = 2
# The folder that holds the user's own modules, as they were at training.
CODE = "code"
SCORES = "scores.safetensors"

# `inner` and `outer` are the trials of nested cross-validation.
# `doubt` and `mixed` are those of `StudyResults.checks`.
# `cure`, `screen` and `curve` are those of `StudyResults.cures`.
Role = Literal[
    "holdout", "fold", "refit", "inner", "outer", "doubt", "mixed", "cure", "screen", "curve"
]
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
    # The checksum of its encoder's weights.
    encoder: str | None = None
    # The cure that it tries.
    cure: str | None = None

    @property
    def problem(self) -> tuple[Any, ...]:
        return tuple(getattr(self.recipe, key) for key in PROBLEM_KEYS)


def _from_format_1(name: str, stored: dict[str, Any]) -> dict[str, Any]:
    """Its images were always cropped. Its trials lack scores, which `Result.scores` allows for."""
    if name == "study.json":
        added = {"checks": [], "searched": [], "temperature": 1.0}
        return stored | added | {"preparation": {"resize": "crop", "pixel_range": None}}
    return stored | {"trial": stored["trial"] | {"encoder": None}}


# Each takes a file's content to the next format, in memory: a user's files are never rewritten.
MIGRATIONS = {1: _from_format_1}


def _write_versioned(path: Path, content: dict[str, Any]) -> None:
    write_checked_json(path, {"format_version": FORMAT_VERSION, **content})


def _read_versioned(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise MissingFileError(path)
    stored = read_json(path)
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, from a newer fitgap; this one reads up to "
            f"{FORMAT_VERSION}. Upgrade fitgap."
        )
    stored = checked(path, stored)
    for older in range(stored.pop("format_version"), FORMAT_VERSION):
        stored = MIGRATIONS[older](path.name, stored)
    return stored


def _check_files(folder: Path, checksums: dict[str, str]) -> None:
    """DVC trusts what lies in its cache, and a wrong number is worse than none."""
    for name, checksum in checksums.items():
        if not (folder / name).is_file() or file_digest(folder / name) != checksum:
            raise DamagedFileError(folder / name)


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
        scores: Arrays | None = None,
    ) -> Self:
        folder = study_folder / trial.id
        folder.mkdir(parents=True, exist_ok=True)
        flat = {
            f"{side}.{key}": row for side in predictions for key, row in predictions[side].items()
        }
        (folder / "weights.safetensors").write_bytes(save(weights))
        (folder / "predictions.safetensors").write_bytes(save(flat))
        (folder / SCORES).write_bytes(save(scores or {}))
        with (folder / "history.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, history[0] if history else ["epoch"], lineterminator="\n")
            writer.writeheader()
            writer.writerows(history)
        names = ("weights.safetensors", "predictions.safetensors", "history.csv", SCORES)
        stored = {
            "trial": trial.model_dump(mode="json"),
            "status": status,
            "parameters": parameters,
            "measures": measures,
            "files": {name: file_digest(folder / name) for name in names},
        }
        _write_versioned(folder / "trial.json", stored)
        return cls.load(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = _read_versioned(folder / "trial.json")
        _check_files(folder, stored["files"])
        # Left out, so that the registry knows a model of format 1 when it is trained again.
        stored["files"].pop(SCORES, None)
        stored["digest"] = digest(stored["status"], stored.pop("files"))
        stored["trial"] = Trial.model_validate(stored["trial"])
        stored["measures"] = {key: at for key, at in stored["measures"].items() if at is not None}
        return cls(folder, **stored)

    def described_as(self, trial: Trial) -> Self:
        """The same result under a recipe that differs only in what its training never read."""
        if trial == self.trial:
            return self
        path = self.folder / "trial.json"
        _write_versioned(path, _read_versioned(path) | {"trial": trial.model_dump(mode="json")})
        return dataclasses.replace(self, trial=trial)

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

    @cached_property
    def weights_digest(self) -> str:
        """Unlike `digest`, the same on whatever images the weights were measured."""
        return file_digest(self.folder / "weights.safetensors")[:16]

    def weights(self) -> Arrays:
        return load_file(self.folder / "weights.safetensors")

    def predictions(self, side: str) -> Arrays:
        """Empty where the trial diverged or has no such side."""
        stored = load_file(self.folder / "predictions.safetensors")
        prefix = f"{side}."
        return {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}

    def scores(self, side: str) -> np.ndarray | None:
        """(images, classes), in the order of `predictions`. None also if format 1 stored it."""
        path = self.folder / SCORES
        return load_file(path).get(side) if path.is_file() else None


@dataclass(frozen=True)
class StudyResults:
    name: str
    protocol: Protocol
    swept: tuple[str, ...]
    classes: list[str]
    data_digest: str
    # One input as the data set holds it: (height, width, channels), or (d,) for points.
    input_shape: tuple[int, ...]
    results: list[Result]
    # None if every setting diverged.
    delivered: Result | None
    # The user's own modules, by their paths in the project.
    code: dict[str, bytes]
    preparation: Preprocessing = CROPPED
    # The delivered setting on other splits, which test the data and have no say in any choice.
    checks: tuple[Result, ...] = ()
    # The swept keys that were `auto`.
    searched: tuple[str, ...] = ()
    # The delivered model's scores are divided by it before they become probabilities.
    temperature: float = 1.0
    # The winner's cures and its learning curve. They never meet a test image.
    cures: tuple[Result, ...] = ()
    # Cures that apply but were not trained, each with the reason.
    untried: dict[str, str] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        """The trials are in the folder already."""
        for name, content in self.code.items():
            (folder / CODE / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / CODE / name).write_bytes(content)
        stored = {
            "name": self.name,
            "protocol": self.protocol.model_dump(mode="json"),
            "swept": self.swept,
            "classes": self.classes,
            "data_digest": self.data_digest,
            "input_shape": self.input_shape,
            "preparation": self.preparation.model_dump(),
            "trials": [result.trial.id for result in self.results],
            "searched": self.searched,
            "temperature": self.temperature,
            "checks": [result.trial.id for result in self.checks],
            "cures": [result.trial.id for result in self.cures],
            "untried": self.untried,
            "delivered": self.delivered and self.delivered.trial.id,
            "code": {name: file_digest(folder / CODE / name) for name in self.code},
        }
        _write_versioned(folder / "study.json", stored)

    @classmethod
    def load(cls, folder: Path, delivered_only: bool = False) -> Self:
        stored: dict[str, Any] = {"cures": [], "untried": {}}
        stored |= _read_versioned(folder / "study.json")
        if delivered_only:
            delivered = [stored["delivered"]] * bool(stored["delivered"])
            stored |= {"trials": delivered, "checks": [], "cures": []}
        _check_files(folder / CODE, stored["code"])
        results = {trial: Result.load(folder / trial) for trial in stored["trials"]}
        return cls(
            name=stored["name"],
            protocol=Protocol.model_validate(stored["protocol"]),
            swept=tuple(stored["swept"]),
            classes=stored["classes"],
            data_digest=stored["data_digest"],
            input_shape=tuple(stored["input_shape"]),
            results=list(results.values()),
            delivered=results.get(stored["delivered"]),
            code={name: (folder / CODE / name).read_bytes() for name in stored["code"]},
            preparation=Preprocessing(**stored["preparation"]),
            checks=tuple(Result.load(folder / trial) for trial in stored["checks"]),
            searched=tuple(stored["searched"]),
            temperature=stored["temperature"],
            cures=tuple(Result.load(folder / trial) for trial in stored["cures"]),
            untried=stored["untried"],
        )

    def model(self) -> Result:
        if self.delivered is None:
            raise UserError(
                f"The study {self.name} has no model: its training diverged. Lower its "
                "learning_rate or weight_decay, and train it again."
            )
        return self.delivered

    @property
    def jpeg_side(self) -> int | None:
        """What `images.read` is given, so that the model sees a file as it did in training."""
        return max(self.input_shape[:2]) if self.preparation.reduced_jpegs else None

    def class_columns(self) -> list[str]:
        return [f"{self.model().recipe.output_name}_{name}" for name in self.classes]

    @property
    def outer_folds(self) -> list[Result]:
        """With no test set, the trials that stand in for the delivered one. Else none."""
        outer = [one for one in self.results if one.trial.role == "outer" and not one.diverged]
        folds = {one.trial.outer_fold for one in self.results} - {None}
        return outer if len(outer) == len(folds) else []

    def export_model(self, folder: Path) -> None:
        """A copy of the study with its delivered trial alone, and what the gate needs of it."""
        kept = [self.model(), *self.outer_folds]
        for one in kept:
            shutil.copytree(one.folder, folder / one.trial.id, copy_function=shutil.copyfile)
        dataclasses.replace(self, results=kept, checks=(), cures=()).save(folder)
