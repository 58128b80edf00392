"""What a diagnosis can find: a type for each finding, with the numbers that support it.

`diagnosis` has the rules that produce them, and `reporting.findings` puts them into words. Errors
are by the study's metric. A finding's `key` is its name in reports/verdicts.json.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from fitgap.analysis.evidence import Forecast, Prescription
from fitgap.analysis.uncertainty import Change

Action = Literal[
    "allow_more_iterations",
    "balance_classes",
    "cross_validate",
    "fine_tune_more",
    "lower_learning_rate",
    "match_refit",
    "nonlinear_model",
    "nonzero_decay",
    "stop_early",
    "sweep_decay",
    "test_on_every_image",
    "train_custom_network_longer",
    "train_longer",
    "train_pretrained_longer",
    "try_cures",
    "use_all_images",
    "weaken_decay",
    "widen_model",
    "widen_sweep",
]
OverfitsKey = Literal["overfits", "overfits_without_decay"]
DecayKey = Literal["decay_helps_error", "decay_helps_loss", "decay_helps_nothing"]
MoreDataKey = Literal["more_data_would_help", "more_data_would_not_help", "more_data_unknown"]


@dataclass(frozen=True)
class Advice:
    """A rule of thumb that no trial has tested."""

    action: Action
    # What to write in params.yaml.
    keys: dict[str, Any]


@dataclass(frozen=True)
class _Finding:
    advice: Advice | None = field(default=None, kw_only=True)


# The fit


@dataclass(frozen=True)
class NotAboveBaseline(_Finding):
    """The model does not measurably beat the majority class on validation."""

    key: Literal["too_few_to_validate", "no_better_than_baseline"]
    images: int
    error: float
    majority_error: float


@dataclass(frozen=True)
class Underfits(_Finding):
    train_error_clean: float
    bayes_error: float | None
    key: Literal["underfits"] = "underfits"


@dataclass(frozen=True)
class Overfits(_Finding):
    """The chosen decay overfits on validation or, with the second key, only the weakest does."""

    key: OverfitsKey
    weight_decay: float
    train_error: float
    validation_error: float


# The sweep


@dataclass(frozen=True)
class WeakestDecayChosen(_Finding):
    weight_decay: float
    error: float
    key: Literal["decay_helps_nothing"] = "decay_helps_nothing"


@dataclass(frozen=True)
class DecayEffect(_Finding):
    """The chosen decay against the weakest one, on validation."""

    key: DecayKey
    weakest_decay: float
    chosen_decay: float
    weakest_error: float
    chosen_error: float
    weakest_loss: float
    chosen_loss: float


@dataclass(frozen=True)
class EdgeOfRange(_Finding):
    """The winner has the largest or the smallest value that was tried for a key."""

    swept_key: str
    value: float
    is_largest: bool
    key: Literal["edge_of_range"] = "edge_of_range"


# Training


@dataclass(frozen=True)
class LossRose(_Finding):
    weight_decay: float
    best_epoch: int
    best_loss: float
    last_epoch: int
    last_loss: float
    key: Literal["validation_loss_rose"] = "validation_loss_rose"


@dataclass(frozen=True)
class LossStillFalling(_Finding):
    earlier_epoch: int
    earlier_loss: float
    last_epoch: int
    last_loss: float
    key: Literal["not_converged"] = "not_converged"


@dataclass(frozen=True)
class SolverStoppedEarly(_Finding):
    # None if the chosen setting converged.
    chosen_decay: float | None
    other_settings: tuple[str, ...]
    has_zero_decay: bool
    key: Literal["not_converged"] = "not_converged"


@dataclass(frozen=True)
class Diverged(_Finding):
    settings: tuple[str, ...]
    key: Literal["diverged"] = "diverged"


# The data


@dataclass(frozen=True)
class RefitUsedMoreImages(_Finding):
    train_images: int
    refit_images: int
    key: Literal["refit_outgrew_train_size"] = "refit_outgrew_train_size"


@dataclass(frozen=True)
class ClassesToLabel:
    """The classes with the most error per training image, and their shares of both."""

    names: tuple[str, ...]
    error_share: float
    image_share: float


@dataclass(frozen=True)
class MoreDataMeasured(_Finding):
    """The two ends of the learning curve, and where it leads."""

    key: MoreDataKey
    images_before: int
    images_after: int
    error_before: float
    error_after: float
    forecasts: tuple[Forecast, ...]
    label_first: ClassesToLabel | None


@dataclass(frozen=True)
class UnevenClasses(_Finding):
    common_class: str
    rare_class: str
    # Their shares of the train split.
    common_share: float
    rare_share: float
    key: Literal["uneven_classes"] = "uneven_classes"


@dataclass(frozen=True)
class SmallTestSet(_Finding):
    # The number of test images or, if `grouped`, of their groups.
    size: int
    grouped: bool
    nested: bool
    key: Literal["test_set_too_small"] = "test_set_too_small"


@dataclass(frozen=True)
class DistributionShift(_Finding):
    test_error: float
    validation_error: float
    key: Literal["test_unlike_training"] = "test_unlike_training"


# Cures


@dataclass(frozen=True)
class BestCure(_Finding):
    """The cure that does best on validation. With the second key, its gain could be luck."""

    cure: str
    error_before: float
    error_after: float
    change: Change
    prescription: Prescription
    # The number of images that the cure `DOUBTFUL` leaves out.
    doubtful_images: int
    nested: bool
    key: Literal["cure", "promising_cure"]


@dataclass(frozen=True)
class NoCureHelps(_Finding):
    cures_tried: int
    # The largest gain that the intervals allow.
    max_gain: float
    key: Literal["no_cure"] = "no_cure"


Finding = (
    NotAboveBaseline
    | Underfits
    | Overfits
    | WeakestDecayChosen
    | DecayEffect
    | EdgeOfRange
    | LossRose
    | LossStillFalling
    | SolverStoppedEarly
    | Diverged
    | RefitUsedMoreImages
    | MoreDataMeasured
    | UnevenClasses
    | SmallTestSet
    | DistributionShift
    | BestCure
    | NoCureHelps
)
