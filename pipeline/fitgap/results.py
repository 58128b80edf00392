"""A study's trained trials, and their files under models/STUDY/.

    models/STUDY/
        study.json                  lists the trials, and names the delivered one
        image-hashes.safetensors    a perceptual hash of each of the user's images
        image-summary.safetensors   what tells an unknown image, and a batch that has drifted
        heatmaps.safetensors        the heatmaps that the report shows
        code/                       the user's own modules, as they were at training
        TRIAL_ID/
            trial.json              the recipe, role, status and final measures
            weights.safetensors
            history.csv             a row for each measured epoch
            predictions.safetensors
            scores.safetensors

Every file is checked against a checksum when its study is loaded. docs/reference/outputs.md
describes the format. Every later version must be able to read it.
"""

import csv
import dataclasses
import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NotRequired, Self, TypedDict, cast

import numpy as np
from pydantic import BaseModel, ConfigDict
from safetensors.numpy import load_file, save

from fitgap.config import paths
from fitgap.config.params import FORMAT_1_PREPROCESSING, Params, Preprocessing, Protocol
from fitgap.config.recipe import PROBLEM_KEYS, Recipe
from fitgap.errors import DamagedFileError, MissingFileError, NewerFormatError, UserError
from fitgap.utils.files import digest, file_digest, read_json, verify_checksum, write_checked_json

FORMAT_VERSION = 3
STUDY_FILE = "study.json"
CODE_FOLDER = "code"
IMAGE_HASHES_FILE = "image-hashes.safetensors"
IMAGE_SUMMARY_FILE = "image-summary.safetensors"
HEATMAPS_FILE = "heatmaps.safetensors"
# Starts the names, in that file, of the arrays that analysis/drift.py makes.
DRIFT_PREFIX = "drift."
TRIAL_FILE = "trial.json"
WEIGHTS_FILE = "weights.safetensors"
HISTORY_FILE = "history.csv"
PREDICTIONS_FILE = "predictions.safetensors"
SCORES_FILE = "scores.safetensors"

# Why a trial was trained, which also says on what images.
Role = Literal[
    # In `StudyResults.results`:
    "holdout",  # a setting of the sweep, on the plain train, validation and test split
    "fold",  # a setting of the sweep, on one cross-validation fold or random split
    "refit",  # the winner, trained again on all non-test images
    "inner",  # nested cross-validation: a setting, on an inner fold of one outer fold
    "outer",  # nested cross-validation: those inner folds' winner, tested on the outer fold
    # In `StudyResults.checks`:
    "doubt",  # the delivered setting on a fold, whose held-out predictions point to wrong labels
    "mixed",  # the delivered setting on a split that ignores siblings, to measure what they leak
    # In `StudyResults.cures`:
    "cure",  # the winner with one cure applied
    "screen",  # the winner on a fold of the training images, to find the labels that a cure drops
    "curve",  # the winner on fewer training images: a point of the learning curve
]
# `unconverged` means that the exact solver ran out of iterations.
Status = Literal["finished", "unconverged", "diverged"]
Arrays = dict[str, np.ndarray]
# `StudyResults.processing_digest` of every model that was stored in format 1.
FORMAT_1_PROCESSING_DIGEST = digest(FORMAT_1_PREPROCESSING.model_dump(), 1.0)


class Trial(BaseModel):
    """One setting, with one seed, on one split of the images: what is known before it trains."""

    model_config = ConfigDict(frozen=True)

    # A digest of all that decides the result.
    id: str
    # A digest of the recipe, shared by the trials that repeat it on other seeds or folds.
    setting: str
    role: Role
    fold: int | None
    # Set in nested cross-validation only.
    outer_fold: int | None
    seed: int
    recipe: Recipe
    # The checksum of its encoder's weights, if it has an encoder.
    encoder: str | None = None
    # The name of the cure that it tries, if any.
    cure: str | None = None
    # Whether its frozen encoder ran in bfloat16.
    encoded_in_bfloat16: bool = False

    @property
    def problem(self) -> tuple[Any, ...]:
        """The values of `PROBLEM_KEYS`. Only trials of the same problem compete."""
        return tuple(getattr(self.recipe, key) for key in PROBLEM_KEYS)


class Threshold(BaseModel):
    """For two classes: where the model answers `positive`, in order to reach a stated recall."""

    model_config = ConfigDict(frozen=True)

    positive: str
    recall: float
    # The least by which the positive class's logit must exceed the other's. It is often negative.
    lead: float
    # The positive class's probability at that lead, if the loss gives probabilities.
    probability: float | None

    def __str__(self) -> str:
        if self.probability is None:
            level = f"a lead in score of {self.lead:.3g}"
        else:
            level = f"a probability of {self.probability:.3g}"
        return f"{level} for {self.positive} (to find {100 * self.recall:g}%)"


@dataclass(frozen=True)
class ModelCost:
    """What a delivered model of images takes to ship and to run."""

    # Of its weights, with those of any pretrained network.
    size_bytes: int
    # Multiplications and additions for one image. None with HOG or the user's own features.
    operations: int | None


class _TrialFile(TypedDict):
    """The content of trial.json."""

    trial: dict[str, Any]
    status: str
    parameters: int
    # A measure that is not finite is stored as null.
    measures: Mapping[str, float | None]
    # The checksum of each of the trial's other files.
    files: dict[str, str]


class _StudyFile(TypedDict):
    """The content of study.json: the fields of `StudyResults`, with trials by their ids."""

    name: str
    protocol: dict[str, Any]
    swept: list[str]
    classes: list[str]
    data_digest: str
    input_shape: list[int]
    preparation: dict[str, Any]
    trials: list[str]
    searched: list[str]
    temperature: float
    checks: list[str]
    # Format 1 and the earliest files of format 2 lack these two.
    cures: NotRequired[list[str]]
    untried: NotRequired[dict[str, str]]
    all_pages: NotRequired[bool]
    restores_priors: NotRequired[bool]
    # The checksum of the file of image hashes, if there is one.
    image_hashes: NotRequired[str]
    # Likewise for the summary of the images, and for the heatmaps.
    image_summary: NotRequired[str]
    heatmaps: NotRequired[str]
    threshold: NotRequired[dict[str, Any]]
    claimed: NotRequired[dict[str, Any]]
    cost: NotRequired[dict[str, Any]]
    delivered: str | None
    # The checksum of each file in code/.
    code: dict[str, str]


def _migrate_format_1(file_name: str, content: dict[str, Any]) -> dict[str, Any]:
    """Adds what format 2 introduced, apart from the scores: see `Result.scores`."""
    if file_name == TRIAL_FILE:
        return content | {"trial": content["trial"] | {"encoder": None}}
    return content | {
        "checks": [],
        "searched": [],
        "temperature": 1.0,
        "preparation": FORMAT_1_PREPROCESSING.model_dump(),
    }


# Each takes a file's content to the next format, in memory: a user's files are never rewritten.
# Format 3 only adds keys that have defaults, which a reader of format 2 would refuse or ignore.
MIGRATIONS = {1: _migrate_format_1, 2: lambda file_name, content: content}


def _write_versioned(path: Path, content: _TrialFile | _StudyFile) -> None:
    write_checked_json(path, {"format_version": FORMAT_VERSION, **content})


def _read_versioned(path: Path) -> Any:
    """Reads trial.json or study.json, checks it, and migrates it to the current format."""
    if not path.is_file():
        raise MissingFileError(path)
    content = read_json(path)
    # The version comes first, since a newer format may compute its checksum differently.
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, from a newer fitgap; this one reads up to "
            f"{FORMAT_VERSION}. Upgrade fitgap."
        )
    content = verify_checksum(path, content)
    for old_version in range(content.pop("format_version"), FORMAT_VERSION):
        content = MIGRATIONS[old_version](path.name, content)
    return content


def _verify_files(folder: Path, checksums: dict[str, str]) -> None:
    for name, checksum in checksums.items():
        path = folder / name
        if not path.is_file() or file_digest(path) != checksum:
            raise DamagedFileError(path)


def _load_arrays(folder: Path, name: str, checksum: str | None) -> Arrays:
    """Checks and reads a file that a study may lack, in which case it has no checksum."""
    if checksum is None:
        return {}
    _verify_files(folder, {name: checksum})
    return load_file(folder / name)


def _write_history(path: Path, history: list[dict[str, float]]) -> None:
    columns = list(history[0]) if history else ["epoch"]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)


@dataclass(frozen=True, eq=False)
class Result:
    """A trained trial. Its weights, history and predictions are read when asked for."""

    folder: Path
    trial: Trial
    status: Status
    # How many parameters its network has.
    parameters: int
    # The final values of the history's columns, such as `validation_error`.
    measures: dict[str, float]
    # Identifies the status, weights, history and predictions. MLflow has a run for each digest.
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
        """Writes a trial's folder. `predictions` and `scores` have an entry for each split."""
        folder = study_folder / trial.id
        folder.mkdir(parents=True, exist_ok=True)
        flat_predictions = {
            f"{split}.{name}": array
            for split, arrays in predictions.items()
            for name, array in arrays.items()
        }
        (folder / WEIGHTS_FILE).write_bytes(save(weights))
        (folder / PREDICTIONS_FILE).write_bytes(save(flat_predictions))
        (folder / SCORES_FILE).write_bytes(save(scores or {}))
        _write_history(folder / HISTORY_FILE, history)
        file_names = (WEIGHTS_FILE, PREDICTIONS_FILE, HISTORY_FILE, SCORES_FILE)
        content = _TrialFile(
            trial=trial.model_dump(mode="json"),
            status=status,
            parameters=parameters,
            measures=measures,
            files={name: file_digest(folder / name) for name in file_names},
        )
        _write_versioned(folder / TRIAL_FILE, content)
        return cls.load(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        content: _TrialFile = _read_versioned(folder / TRIAL_FILE)
        checksums, measures = content["files"], content["measures"]
        _verify_files(folder, checksums)
        # Format 1 had no scores. Without them, its trials keep their digests when trained again.
        checksums.pop(SCORES_FILE, None)
        return cls(
            folder=folder,
            trial=Trial.model_validate(content["trial"]),
            status=cast(Status, content["status"]),
            parameters=content["parameters"],
            measures={name: value for name, value in measures.items() if value is not None},
            digest=digest(content["status"], checksums),
        )

    def with_trial(self, trial: Trial) -> Self:
        """Rewrites trial.json for a trial that differs only in what its training never read."""
        if trial == self.trial:
            return self
        content: _TrialFile = _read_versioned(self.folder / TRIAL_FILE)
        content["trial"] = trial.model_dump(mode="json")
        _write_versioned(self.folder / TRIAL_FILE, content)
        return dataclasses.replace(self, trial=trial)

    @property
    def recipe(self) -> Recipe:
        return self.trial.recipe

    @property
    def diverged(self) -> bool:
        return self.status == "diverged"

    def measure(self, name: str) -> float:
        """Returns a final measure, or NaN if the trial diverged or lacks that split."""
        return self.measures.get(name, math.nan)

    @cached_property
    def history(self) -> list[dict[str, float]]:
        """The measures at each measured epoch."""
        with (self.folder / HISTORY_FILE).open(newline="") as file:
            rows = csv.DictReader(file)
            return [{name: float(cell) for name, cell in row.items()} for row in rows]

    @cached_property
    def weights_digest(self) -> str:
        """Identifies the weights alone, whatever images they were measured on."""
        return file_digest(self.folder / WEIGHTS_FILE)[:16]

    @cached_property
    def log_priors(self) -> np.ndarray | None:
        """With `class_weight`, the log of each class's share of the training images.

        Such a model answers as if all classes were equally common. That suits its labels, but its
        probabilities need the real shares.
        """
        logits = self.scores("train") if self.recipe.class_weight else None
        if logits is None:
            return None
        counts = np.bincount(self.predictions("train")["label"], minlength=logits.shape[1])
        return np.log(counts.clip(1) / counts.sum())

    def weights(self) -> Arrays:
        return load_file(self.folder / WEIGHTS_FILE)

    def predictions(self, split: str) -> Arrays:
        """Returns a split's predictions: none if the trial diverged or lacks that split.

        Each array has the shape (images,):
            row: the image's row in the data set.
            identity: a hash of its pixels.
            label, predicted: class indices.
            confidence: the predicted class's probability or, if there is none, its lead in score.
            loss: its unweighted loss.
            margin: the labelled class's lead over the best other class.
        """
        prefix = f"{split}."
        return {
            name.removeprefix(prefix): array
            for name, array in load_file(self.folder / PREDICTIONS_FILE).items()
            if name.startswith(prefix)
        }

    def scores(self, split: str) -> np.ndarray | None:
        """Returns the logits, (images, classes), in the order of `predictions`.

        Returns None if there are no predictions, or if the trial was stored in format 1.
        """
        path = self.folder / SCORES_FILE
        return load_file(path).get(split) if path.is_file() else None


@dataclass(frozen=True)
class StudyResults:
    """A trained study: its trials, and all that its delivered model needs in order to predict."""

    name: str
    protocol: Protocol
    # The keys of the sweep.
    swept: tuple[str, ...]
    classes: list[str]
    # Identifies the decoded data set that it was trained on.
    data_digest: str
    # One input as the data set holds it: (height, width, channels), or (d,) for points.
    input_shape: tuple[int, ...]
    # The sweep's trials, with any refit and nested cross-validation.
    results: list[Result]
    # The trial that is the study's model. None if every setting diverged.
    delivered: Result | None
    # The user's own modules, by their paths in the project.
    code: dict[str, bytes]
    preparation: Preprocessing = FORMAT_1_PREPROCESSING
    # The delivered setting on other splits. They test the data, and take no part in selection.
    checks: tuple[Result, ...] = ()
    # The swept keys that were `auto`.
    searched: tuple[str, ...] = ()
    # The delivered model's logits are divided by it before they become probabilities.
    temperature: float = 1.0
    # The winner's cures and its learning curve. They never see a test image.
    cures: tuple[Result, ...] = ()
    # Cures that apply but were not trained, each with the reason.
    untried: dict[str, str] = field(default_factory=dict)
    # A study that was stored without this key saw only the first page of each TIFF.
    all_pages: bool = True
    # Likewise, one without this key gives probabilities for equal classes: see `log_priors`.
    restores_priors: bool = True
    # From `perceptual_hash.hash_images`. Empty for a built-in source, and in earlier releases.
    image_hashes: Arrays = field(default_factory=dict, compare=False, repr=False)
    # From `reference.summarise_images`. Empty for points, and in earlier releases.
    image_summary: Arrays = field(default_factory=dict, compare=False, repr=False)
    # Set only where the user has stated data.recall.
    threshold: Threshold | None = None
    # The fields of `analysis.claimed.Claimed`. Empty with no claim, and in earlier releases.
    claimed: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    # From `profile.add_profile`, with the keys of `heatmap_key`. Earlier releases stored neither.
    heatmaps: Arrays = field(default_factory=dict, compare=False, repr=False)
    cost: ModelCost | None = None

    def save(self, folder: Path) -> None:
        """Writes the study's own files into a folder that already holds the trials."""
        for name, source in self.code.items():
            path = folder / CODE_FOLDER / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source)
        content = _StudyFile(
            name=self.name,
            protocol=self.protocol.model_dump(mode="json"),
            swept=list(self.swept),
            classes=self.classes,
            data_digest=self.data_digest,
            input_shape=list(self.input_shape),
            preparation=self.preparation.model_dump(),
            trials=[result.trial.id for result in self.results],
            searched=list(self.searched),
            temperature=self.temperature,
            checks=[result.trial.id for result in self.checks],
            cures=[result.trial.id for result in self.cures],
            untried=self.untried,
            all_pages=self.all_pages,
            restores_priors=self.restores_priors,
            delivered=self.delivered.trial.id if self.delivered else None,
            code={name: file_digest(folder / CODE_FOLDER / name) for name in self.code},
        )
        if self.image_hashes:
            (folder / IMAGE_HASHES_FILE).write_bytes(save(self.image_hashes))
            content["image_hashes"] = file_digest(folder / IMAGE_HASHES_FILE)
        if self.image_summary:
            (folder / IMAGE_SUMMARY_FILE).write_bytes(save(self.image_summary))
            content["image_summary"] = file_digest(folder / IMAGE_SUMMARY_FILE)
        if self.heatmaps:
            (folder / HEATMAPS_FILE).write_bytes(save(self.heatmaps))
            content["heatmaps"] = file_digest(folder / HEATMAPS_FILE)
        if self.cost:
            content["cost"] = dataclasses.asdict(self.cost)
        if self.threshold:
            content["threshold"] = self.threshold.model_dump()
        if self.claimed:
            content["claimed"] = self.claimed
        _write_versioned(folder / STUDY_FILE, content)

    @classmethod
    def load(cls, folder: Path, delivered_only: bool = False) -> Self:
        """Reads models/STUDY/. `delivered_only` skips the trials that predicting does not need."""
        content: _StudyFile = _read_versioned(folder / STUDY_FILE)
        delivered_id = content["delivered"]
        if delivered_only:
            content["trials"] = [delivered_id] if delivered_id else []
            content["checks"], content["cures"] = [], []
            content.pop("heatmaps", None)
        _verify_files(folder / CODE_FOLDER, content["code"])
        results = {trial_id: Result.load(folder / trial_id) for trial_id in content["trials"]}
        return cls(
            name=content["name"],
            protocol=Protocol.model_validate(content["protocol"]),
            swept=tuple(content["swept"]),
            classes=content["classes"],
            data_digest=content["data_digest"],
            input_shape=tuple(content["input_shape"]),
            results=list(results.values()),
            delivered=results.get(delivered_id) if delivered_id else None,
            code={name: (folder / CODE_FOLDER / name).read_bytes() for name in content["code"]},
            preparation=Preprocessing(**content["preparation"]),
            checks=tuple(Result.load(folder / trial_id) for trial_id in content["checks"]),
            searched=tuple(content["searched"]),
            temperature=content["temperature"],
            cures=tuple(Result.load(folder / trial_id) for trial_id in content.get("cures", [])),
            untried=content.get("untried", {}),
            all_pages=content.get("all_pages", False),
            restores_priors=content.get("restores_priors", False),
            image_hashes=_load_arrays(folder, IMAGE_HASHES_FILE, content.get("image_hashes")),
            image_summary=_load_arrays(folder, IMAGE_SUMMARY_FILE, content.get("image_summary")),
            threshold=Threshold(**content["threshold"]) if "threshold" in content else None,
            claimed=content.get("claimed", {}),
            heatmaps=_load_arrays(folder, HEATMAPS_FILE, content.get("heatmaps")),
            cost=ModelCost(**content["cost"]) if "cost" in content else None,
        )

    def require_delivered(self) -> Result:
        """Returns the delivered trial, or raises a UserError if there is none."""
        if self.delivered is None:
            raise UserError(
                f"The study {self.name} has no model: its training diverged. Lower its "
                "learning_rate or weight_decay, and train it again."
            )
        return self.delivered

    @property
    def jpeg_size(self) -> int | None:
        """The size for which large JPEGs were decoded in training. None means at full scale."""
        return max(self.input_shape[:2]) if self.preparation.reduced_jpegs else None

    def log_priors(self, result: Result) -> np.ndarray | None:
        """Returns the trial's `log_priors`, if this study's probabilities include them."""
        return result.log_priors if self.restores_priors else None

    @property
    def drift_reference(self) -> Arrays:
        """The part of `image_summary` that a new batch is compared with."""
        return {
            name.removeprefix(DRIFT_PREFIX): array
            for name, array in self.image_summary.items()
            if name.startswith(DRIFT_PREFIX)
        }

    @property
    def processing_digest(self) -> str:
        """Identifies all that decides the delivered model's answers, besides its weights."""
        parts: list[object] = [self.preparation.model_dump(), self.temperature]
        if self.delivered and self.log_priors(self.delivered) is not None:
            parts.append("priors")
        if self.threshold:
            parts.append(self.threshold.model_dump())
        # Models of earlier releases have no summary, and must keep the digests that MLflow holds.
        if self.image_summary:
            # Not the summary's numbers, which another machine rounds differently.
            parts += ["unknown", self.classes]
        return digest(*parts)

    def class_columns(self) -> list[str]:
        """Returns the names of a prediction's columns for each class, such as probability_cat."""
        prefix = self.require_delivered().recipe.output_name
        return [f"{prefix}_{name}" for name in self.classes]

    @property
    def outer_folds(self) -> list[Result]:
        """The trials that estimate the delivered model's error when there is no test set.

        Empty if there is a test set, or if any outer fold diverged.
        """
        trained = [
            result
            for result in self.results
            if result.trial.role == "outer" and not result.diverged
        ]
        folds = {result.trial.outer_fold for result in self.results} - {None}
        return trained if len(trained) == len(folds) else []

    @property
    def stand_ins(self) -> list[Result]:
        """The trials that the gate asks about images that the delivered model was trained on.

        They are the outer folds or, if it had no validation images, as after a refit, the trials
        that validated its setting.
        """
        if self.outer_folds or not self.delivered or self.delivered.predictions("validation"):
            return self.outer_folds
        delivered = self.delivered.trial
        role = "fold" if self.protocol.cross_validates else "holdout"
        return [
            result
            for result in self.results
            if (result.trial.role, result.trial.setting) == (role, delivered.setting)
            and result.trial.seed == delivered.seed
        ]

    def export_model(self, folder: Path) -> None:
        """Copies the study with only its delivered trial and, for the gate, its stand-ins."""
        results = [self.require_delivered(), *self.stand_ins]
        for result in results:
            # copyfile drops permissions: files that are linked to DVC's cache are read-only.
            shutil.copytree(result.folder, folder / result.trial.id, copy_function=shutil.copyfile)
        # A heatmap can show what its image shows, so none travels with the model.
        dataclasses.replace(self, results=results, checks=(), cures=(), heatmaps={}).save(folder)


def heatmap_key(result: Result, row: int) -> str:
    """Names a trial's heatmap of one row of the data set, in `StudyResults.heatmaps`."""
    return f"{result.trial.id}.{row}"


def has_study(folder: Path) -> bool:
    """Returns whether a folder holds a study whose training has finished."""
    return (folder / STUDY_FILE).is_file()


def load_studies(params: Params) -> list[StudyResults]:
    """Loads the studies that params.yaml names. A removed study's folder stays in models/."""
    return [StudyResults.load(paths.study_folder(name)) for name in params.studies]
