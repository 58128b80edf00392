"""A study's verdict and its claim, in words."""

from dataclasses import dataclass
from typing import assert_never

from fitgap.analysis.cures import ENCODER
from fitgap.analysis.evidence import UntriedCures
from fitgap.analysis.findings import OverfittingCost, Verdict
from fitgap.analysis.summary import StudySummary
from fitgap.config.recipe import DEFAULT_ENCODER_SIZE
from fitgap.errors import join_names
from fitgap.reporting.findings import BASELINE_HEADLINES, FindingText, describe_finding
from fitgap.utils.escaping import markdown_text
from fitgap.utils.formatting import count, percent, points

# The keys of findings, grouped by the part of the report that shows them.
BASELINE_KEYS = ("too_few_to_validate", "no_better_than_baseline")
FIT_KEYS = (*BASELINE_KEYS, "underfits", "overfits", "overfits_without_decay")
DECAY_KEYS = ("decay_helps_error", "decay_helps_loss", "decay_helps_nothing")
MORE_DATA_KEYS = ("more_data_would_help", "more_data_would_not_help", "more_data_unknown")
CURE_KEYS = ("cure", "no_cure")
CAUTION_KEYS = (
    "test_set_too_small",
    "test_unlike_training",
    "uneven_classes",
    "diverged",
    "refit_outgrew_train_size",
)

UNKNOWN_COST = "Overfits; cannot tell at what cost"


@dataclass(frozen=True)
class VerdictText:
    """The parts of a verdict. A part that does not apply is an empty string."""

    headline: str
    # Why the headline says what it does about the cost of overfitting.
    reason: str
    # Whether the study needs no action.
    healthy: bool
    # The train and validation errors.
    errors: str
    # The setting to use.
    use: str
    # As in "7.0% test error" and "95% interval 5.1% to 9.4%".
    claim: str
    interval: str
    # The lower figure that leaks or siblings would have given.
    flattering: str
    findings: list[FindingText]

    def with_keys(self, keys: tuple[str, ...]) -> list[FindingText]:
        return [finding for finding in self.findings if finding.key in keys]

    @property
    def more_data(self) -> FindingText | None:
        return next(iter(self.with_keys(MORE_DATA_KEYS)), None)

    @property
    def next_step(self) -> FindingText | None:
        """What the cures showed if they were tried, and otherwise the first advice."""
        with_advice = [finding for finding in self.findings if finding.change]
        return next(iter(self.with_keys(CURE_KEYS) + with_advice), None)

    @property
    def cautions(self) -> str:
        """The headlines of the findings that weaken the claim."""
        return " ".join(f"{finding.headline}." for finding in self.with_keys(CAUTION_KEYS))

    @property
    def claim_sentence(self) -> str:
        if not self.claim:
            return self.flattering
        return f"Claim {self.claim} ({self.interval}). {self.flattering}".strip()

    @property
    def paragraphs(self) -> list[str]:
        """The whole verdict as plain text."""
        paragraphs = [f"{self.headline}. {self.reason}".strip()]
        if self.use:
            paragraphs.append(f"Use {self.use}.")
        if self.claim_sentence:
            paragraphs.append(self.claim_sentence)
        for finding in self.findings:
            paragraph = f"{finding.headline}. {finding.text}"
            if finding.change:
                keys = finding.change.replace("sweep:\n  ", "sweep.").splitlines()
                paragraph += f" {finding.advice}: {', '.join(keys)}"
            paragraphs.append(paragraph)
        return paragraphs

    @property
    def markdown(self) -> str:
        return "\n\n".join(markdown_text(paragraph) for paragraph in self.paragraphs)


def describe_verdict(study: StudySummary) -> VerdictText:
    """Put a study's verdict, claim and findings into words."""
    verdict = study.verdict
    if verdict.overfitting_cost:
        headline, reason = _describe_overfitting_cost(verdict.overfitting_cost)
    else:
        headline, reason = _describe_fit(verdict), ""

    claim = interval = ""
    if study.claim:
        error = study.claim.error
        source = "cross-validated" if study.claim.cross_validated else "test"
        claim = f"{percent(error.value)} {source} {study.metric_name}"
        interval = f"95% interval {percent(error.low)} to {percent(error.high)}"

    return VerdictText(
        headline=headline,
        reason=reason,
        healthy=verdict.kind in ("healthy", "harmless"),
        errors=_describe_errors(study),
        use=study.chosen_label or "",
        claim=claim,
        interval=interval,
        flattering=_describe_flattering_error(study),
        findings=[describe_finding(finding, study) for finding in verdict.findings],
    )


def _describe_fit(verdict: Verdict) -> str:
    """Return the headline for a study whose main fault, if it has one, is not overfitting."""
    if verdict.kind == "diverged":
        return "No model: training diverged"
    keys = [finding.key for finding in verdict.findings]
    for key in BASELINE_KEYS:
        if key in keys:
            return BASELINE_HEADLINES[key]
    if verdict.kind == "underfits":
        return "Underfits more than it overfits" if "overfits" in keys else "Underfits"
    return "No clear overfitting"


def _describe_overfitting_cost(cost: OverfittingCost) -> tuple[str, str]:
    """Return the headline and its reason."""
    cures, gain = join_names(cost.cures), points(cost.gain)
    match cost.outcome:
        case "decay_helps":
            return "Overfits, and weight decay helps", (
                f"So overfitting costs at least {gain}, which weight decay wins back."
            )
        case "cure_helps":
            return "Overfits, and a cure helps", (
                f"So overfitting costs at least {gain}, which a cure wins back."
            )
        case "harmless":
            return "Overfits, but harmlessly", (
                f"What was tried ({cures}) can close most of the gap, but wins back {gain} of "
                "error at most."
            )
        case "nothing_tried":
            return UNKNOWN_COST, "No cure was tried, so none can show a cost."
        case "gap_stays":
            return UNKNOWN_COST, f"Nothing that was tried ({cures}) comes near closing the gap."
        case "too_few_images":
            images = count(cost.validation_images, "validation image")
            return UNKNOWN_COST, (
                f"No cure measurably helps, but {images} cannot rule out a gain of {gain}."
            )
        case _:
            assert_never(cost.outcome)


def _describe_errors(study: StudySummary) -> str:
    if study.verdict.kind == "diverged":
        return ""
    train = percent(study.train_error)
    if study.train_error_clean is not None:
        train += f" ({percent(study.train_error_clean)} by the true labels)"
    return f"Train {study.metric_name} {train}, validation {percent(study.validation_error)}."


def _describe_flattering_error(study: StudySummary) -> str:
    if study.performance and study.claim is None:
        return "There is no error to claim: every test image repeats one that the model has seen."
    if study.performance and study.claim and study.claim.leaked_left_out:
        with_leaks = study.performance.error_by(study.metric)
        return (
            f"That is without {count(study.claim.leaked_left_out, 'leaked image')}; the flattering "
            f"figure with them is {percent(with_leaks.value)}."
        )
    if study.error_ignoring_siblings is not None:
        return f"With siblings ignored it would seem {percent(study.error_ignoring_siblings)}."
    return ""


def describe_untried_cures(untried: UntriedCures, project_has_encoder: bool) -> list[str]:
    """Return a sentence for each reason why cures were not tried."""
    reasons = dict(untried.skipped)
    reasons |= dict.fromkeys(untried.diverged, "its training diverged")
    reasons |= dict.fromkeys(untried.not_requested, "the study does not have cures: true")
    if project_has_encoder:
        reasons.pop(ENCODER, None)

    cures_by_reason: dict[str, list[str]] = {}
    for cure, reason in reasons.items():
        cures_by_reason.setdefault(reason, []).append(cure)
    sentences = [
        f"Untried, since {reason}: {join_names(cures)}."
        for reason, cures in cures_by_reason.items()
    ]
    if ENCODER in reasons:
        sentences.append(
            "On photos a pretrained encoder often matters most, and fitgap fit tries one."
        )
    if untried.larger_images:
        sentences.append(
            "Untried, since the images would be decoded again: more detail, with "
            f"{DEFAULT_ENCODER_SIZE} for both data.image_size and the study's encoder_size."
        )
    return sentences
