"""What a diagnosis can find: a type for each finding, with the numbers that support it.

`diagnosis` has the rules that produce them, and `reporting.findings` puts them into words. Errors
are by the study's metric. A finding's `key` is its name in reports/verdicts.json.
"""

from dataclasses import dataclass, field, replace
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
    "try_cures",
    "use_all_images",
    "weaken_decay",
    "widen_model",
    "widen_sweep",
]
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
    p_value: float


@dataclass(frozen=True)
class Underfits(_Finding):
    train_error_clean: float
    bayes_error: float | None
    has_label_noise: bool
    key: Literal["underfits"] = "underfits"


@dataclass(frozen=True)
class ValidationGap:
    """One setting's train and validation errors, and `Evidence.validation_gap` between them."""

    weight_decay: float
    train_error: float
    validation_error: float
    size: float
    has_label_noise: bool


@dataclass(frozen=True)
class Overfits(_Finding):
    gap: ValidationGap
    key: Literal["overfits"] = "overfits"


@dataclass(frozen=True)
class OverfitsWithoutDecay(_Finding):
    """The weakest decay overfits, and the chosen one does not."""

    gap: ValidationGap
    chosen_decay: float
    key: Literal["overfits_without_decay"] = "overfits_without_decay"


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
    p_value: float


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
    p_value: float
    forecasts: tuple[Forecast, ...]
    label_first: ClassesToLabel | None


@dataclass(frozen=True)
class MoreDataUntried(_Finding):
    """There is no learning curve, so the key is a guess from the fit."""

    key: Literal["more_data_would_help", "more_data_would_not_help"]
    train_images: int


@dataclass(frozen=True)
class UnevenClasses(_Finding):
    common_class: str
    common_images: int
    rare_class: str
    rare_images: int
    key: Literal["uneven_classes"] = "uneven_classes"


@dataclass(frozen=True)
class SmallTestSet(_Finding):
    # The number of test images or, if `grouped`, of their groups.
    size: int
    grouped: bool
    nested: bool
    # The validation error, and half the width of the interval that such a test error would have.
    error: float
    margin: float
    key: Literal["test_set_too_small"] = "test_set_too_small"


@dataclass(frozen=True)
class DistributionShift(_Finding):
    test_error: float
    validation_error: float
    key: Literal["test_unlike_training"] = "test_unlike_training"


# Cures


@dataclass(frozen=True)
class BestCure(_Finding):
    """The cure that lowers the validation error the most."""

    cure: str
    error_before: float
    error_after: float
    change: Change
    prescription: Prescription
    # The number of images that the cure `DOUBTFUL` leaves out.
    doubtful_images: int
    nested: bool
    key: Literal["cure"] = "cure"


@dataclass(frozen=True)
class NoCureHelps(_Finding):
    cures_tried: int
    validation_images: int
    # The largest gain that the intervals allow.
    max_gain: float
    key: Literal["no_cure"] = "no_cure"


FitFinding = NotAboveBaseline | Underfits | Overfits | OverfitsWithoutDecay
MoreDataFinding = MoreDataMeasured | MoreDataUntried
Finding = (
    FitFinding
    | WeakestDecayChosen
    | DecayEffect
    | EdgeOfRange
    | LossRose
    | LossStillFalling
    | SolverStoppedEarly
    | Diverged
    | RefitUsedMoreImages
    | MoreDataFinding
    | UnevenClasses
    | SmallTestSet
    | DistributionShift
    | BestCure
    | NoCureHelps
)

VerdictKind = Literal[
    "healthy",
    "harmless",
    "curable",
    "cannot_tell",
    "underfits",
    "no_better_than_baseline",
    "diverged",
]


@dataclass(frozen=True)
class OverfittingCost:
    """What the regularising cures show about the error that overfitting costs."""

    outcome: Literal[
        "decay_helps", "cure_helps", "harmless", "nothing_tried", "gap_stays", "too_few_images"
    ]
    # The regularising cures that were tried.
    cures: tuple[str, ...]
    # The smallest plausible gain if something helps, and otherwise the largest.
    gain: float
    validation_images: int

    @property
    def kind(self) -> VerdictKind:
        if self.outcome in ("decay_helps", "cure_helps"):
            return "curable"
        return "harmless" if self.outcome == "harmless" else "cannot_tell"


@dataclass(frozen=True)
class Verdict:
    """The conclusion about a study's fit, and all of its findings."""

    kind: VerdictKind
    findings: tuple[Finding, ...]
    # None unless overfitting is the study's main fault.
    overfitting_cost: OverfittingCost | None = None

    @property
    def has_more_data_finding(self) -> bool:
        return any(isinstance(finding, MoreDataFinding) for finding in self.findings)

    def without_more_data_finding(self) -> "Verdict":
        others = [finding for finding in self.findings if not isinstance(finding, MoreDataFinding)]
        return replace(self, findings=tuple(others))
