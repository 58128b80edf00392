"""The words for each finding of a diagnosis, and for its advice."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, assert_never

from fitgap.analysis import findings
from fitgap.analysis.cures import DOUBTFUL
from fitgap.analysis.evidence import Prescription
from fitgap.analysis.findings import Action, Advice, Finding
from fitgap.analysis.summary import StudySummary
from fitgap.analysis.uncertainty import Estimate
from fitgap.errors import join_names
from fitgap.utils import formatting
from fitgap.utils.formatting import count, number, p_value, percent, points

ADVICE: dict[Action, str] = {
    "allow_more_iterations": "Allow more iterations",
    "balance_classes": "Count each class equally",
    "cross_validate": "Validate on every image",
    "fine_tune_more": "Train more of the network",
    "lower_learning_rate": "Take smaller steps",
    "match_refit": "Judge the model that is delivered",
    "nonlinear_model": "Try a model that can bend",
    "nonzero_decay": "Use a small decay in place of 0",
    "stop_early": "Stop there",
    "sweep_decay": "Sweep the decay",
    "test_on_every_image": (
        "Add images or, unless the source has its own test set, test on each in turn"
    ),
    "train_custom_network_longer": "Enlarge the network, or train longer",
    "train_longer": "Train longer",
    "try_cures": "To measure what would help",
    "use_all_images": "Use all there are, or add more",
    "weaken_decay": "Try weaker decay",
    "widen_model": "Try a wider model, trained longer",
    "widen_sweep": "Widen the sweep",
}
BASELINE_HEADLINES = {
    "too_few_to_validate": "Too few validation images to tell",
    "no_better_than_baseline": "No better than the baseline",
}
DECAY_HEADLINES = {
    "decay_helps_error": "Decay lowers the error",
    "decay_helps_loss": "Decay clearly lowers only the loss",
    "decay_helps_nothing": "Decay makes no clear gain",
}
MORE_DATA_HEADLINES = {
    "more_data_would_help": "More data would help",
    "more_data_would_not_help": "More data would hardly help",
    "more_data_unknown": "Cannot tell whether more data would help",
}
MULTIPLES = {2: "twice", 4: "four times"}
MAX_NAMED_SETTINGS = 4


@dataclass(frozen=True)
class FindingText:
    """A finding in words. reports/verdicts.json stores exactly these fields."""

    key: str
    headline: str
    text: str
    advice: str = ""
    # What to write in params.yaml, one key per line.
    change: str = ""
    # Whether the advice is only a rule of thumb.
    untried: bool = True
    # Whether `change` is the whole study, and replaces its lines.
    replaces: bool = False


def describe_finding(finding: Finding, study: StudySummary) -> FindingText:
    """Put a finding and its advice into words."""
    headline, text = _describe(finding, study)
    described = FindingText(finding.key, headline, text)
    if isinstance(finding, findings.BestCure):
        return _add_prescription(described, finding, study.name)
    if finding.advice:
        advice = _describe_advice(finding.advice, study.name)
        return replace(described, advice=advice, change=format_keys(finding.advice.keys))
    return described


def _describe(finding: Finding, study: StudySummary) -> tuple[str, str]:
    """Return a finding's headline and its text."""
    metric = study.metric_name
    match finding:
        case findings.NotAboveBaseline():
            return BASELINE_HEADLINES[finding.key], (
                f"On {count(finding.images, 'validation image')}, {metric} is "
                f"{percent(finding.error)}; always answering the most common class gives "
                f"{percent(finding.majority_error)} ({p_value(finding.p_value)})."
            )
        case findings.Underfits():
            return "Underfits", _describe_underfitting(finding, metric)
        case findings.Overfits():
            return "Overfits", _describe_gap(finding.gap, study)
        case findings.OverfitsWithoutDecay():
            return "Overfits without enough decay", (
                f"{_describe_gap(finding.gap, study)} "
                f"With {_format_decay(finding.chosen_decay)} no clear gap is left."
            )
        case findings.WeakestDecayChosen():
            return DECAY_HEADLINES[finding.key], (
                f"The weakest, {_format_decay(finding.weight_decay)}, is chosen, and its "
                f"validation {metric} is {percent(finding.error)}."
            )
        case findings.DecayEffect():
            return DECAY_HEADLINES[finding.key], _describe_decay_effect(finding, metric)
        case findings.EdgeOfRange():
            end = "largest" if finding.is_largest else "smallest"
            return "The winner is at the edge of the range", (
                f"The chosen {finding.swept_key}, {formatting.value(finding.value)}, is the {end} "
                "that was tried, so a better one may lie beyond it."
            )
        case findings.LossRose():
            return f"Validation loss turned upward at epoch {finding.best_epoch}", (
                f"With {_format_decay(finding.weight_decay)} it rose from "
                f"{number(finding.best_loss)} to {number(finding.last_loss)} by epoch "
                f"{finding.last_epoch}."
            )
        case findings.LossStillFalling():
            return "Not converged", (
                f"Validation loss was still falling: from {number(finding.earlier_loss)} at epoch "
                f"{finding.earlier_epoch} to {number(finding.last_loss)} at epoch "
                f"{finding.last_epoch}, the last."
            )
        case findings.SolverStoppedEarly():
            return "Not converged", _describe_solver(finding)
        case findings.Diverged():
            settings = join_names([f"({label})" for label in finding.settings], MAX_NAMED_SETTINGS)
            return f"{count(len(finding.settings), 'setting')} diverged", (
                f"Training blew up with {settings}. Such a setting is shown, and never chosen."
            )
        case findings.RefitUsedMoreImages():
            return "The verdict is about a smaller training set than the claim", (
                f"Validation results and these findings are for {finding.train_images:,} training "
                f"images. The delivered model was refitted on all {finding.refit_images:,}."
            )
        case findings.MoreDataMeasured():
            return MORE_DATA_HEADLINES[finding.key], _describe_learning_curve(finding, study)
        case findings.MoreDataUntried():
            images = f"{finding.train_images:,} training images"
            if finding.key == "more_data_would_help":
                text = f"It has {images}, and more usually narrow such a gap."
            else:
                text = f"It cannot yet fit the {images} that it has."
            return "More data is untried", text
        case findings.UnevenClasses():
            return "The classes are uneven", (
                f"There are {finding.common_images:,} training images of {finding.common_class} "
                f"and {finding.rare_images:,} of {finding.rare_class}, so a model can ignore the "
                "rare class and still have a low error."
            )
        case findings.SmallTestSet():
            return _describe_small_test_set(finding)
        case findings.DistributionShift():
            return "The test images look unlike the training images", (
                f"Test {metric} is {percent(finding.test_error)} against "
                f"{percent(finding.validation_error)} on validation, which is more than chance "
                "explains. Check how the two sets were gathered, and look for related images "
                "within the training folder. Tuning cannot mend this."
            )
        case findings.BestCure():
            return f"What helps most: {finding.cure}", _describe_best_cure(finding, metric)
        case findings.NoCureHelps():
            return "No further cure measurably helps", _describe_no_cure(finding)
        case _:
            assert_never(finding)


def _describe_underfitting(finding: findings.Underfits, metric: str) -> str:
    labels = ", by their true labels" if finding.has_label_noise else ""
    if finding.bayes_error is None:
        floor = "Unless the classes overlap that much, the model is too simple or too restrained."
    else:
        floor = f"The least possible is {percent(finding.bayes_error)}."
    return (
        f"Its {metric} is {percent(finding.train_error_clean)} even on the images that it was "
        f"trained on{labels}. {floor}"
    )


def _describe_gap(gap: findings.ValidationGap, study: StudySummary) -> str:
    # Not called "the gap", which the outputs use for test error minus train error.
    averaged = " of an average split" if study.cross_validated else ""
    with_noise = ""
    if gap.has_label_noise:
        with_noise = f", or {percent(gap.train_error + gap.size)} were its labels as often wrong"
    return (
        f"With {_format_decay(gap.weight_decay)}, {study.metric_name} is "
        f"{percent(gap.train_error)} on the training images{averaged} and "
        f"{percent(gap.validation_error)} on validation{with_noise}: {points(gap.size)} more."
    )


def _describe_decay_effect(finding: findings.DecayEffect, metric: str) -> str:
    text = (
        f"From {_format_decay(finding.weakest_decay)} to {formatting.value(finding.chosen_decay)}, "
        f"validation {metric} goes from {percent(finding.weakest_error)} to "
        f"{percent(finding.chosen_error)} ({p_value(finding.p_value)}) and loss from "
        f"{number(finding.weakest_loss)} to {number(finding.chosen_loss)}."
    )
    if finding.key == "decay_helps_loss":
        text += " Its mistakes are less confident, but not measurably fewer."
    return text


def _describe_solver(finding: findings.SolverStoppedEarly) -> str:
    settings = list(finding.other_settings)
    if finding.chosen_decay is not None:
        settings.insert(0, f"the chosen {_format_decay(finding.chosen_decay)}")
    names = "; ".join(settings[:MAX_NAMED_SETTINGS])
    if len(settings) > MAX_NAMED_SETTINGS:
        names += " and others"
    text = f"The solver stopped short of its tolerance for {names}."
    if finding.has_zero_decay:
        text += " With no decay, data that a line separates have no optimum."
    return text


def _describe_learning_curve(finding: findings.MoreDataMeasured, study: StudySummary) -> str:
    per_split = " a split" if study.cross_validated else ""
    forecasts = ", and ".join(
        f"{format_estimate(forecast)} with {MULTIPLES[forecast.factor]} as many"
        for forecast in finding.forecasts
    )
    text = (
        f"From {finding.images_before:,} to {finding.images_after:,} training images{per_split}, "
        f"validation {study.metric_name} went from {percent(finding.error_before)} to "
        f"{percent(finding.error_after)} ({p_value(finding.p_value)}). Expect {forecasts}."
    )
    classes = finding.label_first
    if classes:
        text += (
            f" Label {join_names(classes.names)} first (untried): {classes.error_share:.0%} of the "
            f"error lies there, and {classes.image_share:.0%} of the training images."
        )
    return text


def _describe_small_test_set(finding: findings.SmallTestSet) -> tuple[str, str]:
    unit = "group" if finding.grouped else "image"
    if finding.nested:
        headline = "Too few images for a close claim"
    else:
        headline = "The test set is too small to tell"
        unit = f"test {unit}"
    return headline, (
        f"With {count(finding.size, unit)}, an error near {percent(finding.error)} can be "
        f"uncertain by {points(finding.margin)} either way."
    )


def _describe_best_cure(finding: findings.BestCure, metric: str) -> str:
    change = finding.change
    text = (
        f"Validation {metric} goes from {percent(finding.error_before)} to "
        f"{percent(finding.error_after)}: {points(change.value)} lower "
        f"({100 * -change.high:.1f} to {100 * -change.low:.1f})."
    )
    if finding.nested:
        text += (
            " With no test set, the claim rests on these same images, so the next one will be a "
            "little flattered. New images would settle it."
        )
    fixed_keys = finding.prescription.no_longer_swept
    if fixed_keys and finding.cure != DOUBTFUL:
        text += (
            f" The lines keep only the chosen {join_names(fixed_keys)}, and no longer sweep that."
        )
    return text


def _describe_no_cure(finding: findings.NoCureHelps) -> str:
    if finding.cures_tried == 0:
        return "None applies, or fits the budget."
    verb = "was" if finding.cures_tried == 1 else "were"
    text = f"{count(finding.cures_tried, 'cure')} {verb} tried."
    if finding.max_gain > 0:
        text += (
            f" On {count(finding.validation_images, 'validation image')}, a gain of up to "
            f"{points(finding.max_gain)} could go unseen."
        )
    return text


def _describe_advice(advice: Advice, study: str) -> str:
    """Say what to do, that no trial has tested it, and where to type it."""
    sentence = ADVICE[advice.action]
    # Trying the cures is a measurement, and not a guess.
    if advice.action != "try_cures":
        sentence += " (untried)"
    place = f"under studies.{study}"
    if "split" in advice.keys:
        place += ", and split at the top"
    return f"{sentence}. In params.yaml, {place}"


def _add_prescription(text: FindingText, finding: findings.BestCure, study: str) -> FindingText:
    if finding.cure == DOUBTFUL:
        file = doubtful_file_name(study)
        advice = (
            f"Look at the {count(finding.doubtful_images, 'image')} that reports/{file} drops. It "
            "has your earlier corrections too. Copy it beside params.yaml, and there set under data"
        )
        return replace(text, advice=advice, change=f"corrections: {file}", untried=False)
    advice = f"In params.yaml, replace the lines under studies.{study} with these"
    lines = format_prescription(finding.prescription)
    return replace(text, advice=advice, change=lines, untried=False, replaces=True)


def doubtful_file_name(study: str) -> str:
    """Name the file in reports/ that lists the images which the cure `DOUBTFUL` left out."""
    return f"doubtful-{study}.csv"


def format_estimate(estimate: Estimate | None) -> str:
    """Format a share with its interval, as in "7.0% (5.1% to 9.4%)"."""
    if estimate is None:
        return f"{formatting.MISSING} ({formatting.MISSING} to {formatting.MISSING})"
    return f"{percent(estimate.value)} ({percent(estimate.low)} to {percent(estimate.high)})"


def format_prescription(prescription: Prescription) -> str:
    """Return all the lines that stand under the study's name in params.yaml."""
    decays = formatting.value(prescription.decays)
    return f"{format_keys(prescription.keys)}\nsweep:\n  weight_decay: {decays}"


def format_keys(keys: dict[str, Any]) -> str:
    """Write keys as YAML, one per line."""
    return "\n".join(f"{key}: {_format_yaml(value)}" for key, value in keys.items())


def _format_yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_format_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str) and not re.fullmatch(r"[\w.:-]+", value):
        return json.dumps(value, ensure_ascii=False)
    return formatting.value(value)


def _format_decay(weight_decay: float) -> str:
    return f"weight_decay {formatting.value(weight_decay)}"
