"""The report's prose around the verdict: what was trained, how it did, and what is assumed."""

import math

import numpy as np

from fitgap.analysis.performance import DecayOnTest, Detection
from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.summary import DataSummary, ProjectSummary, StudySummary
from fitgap.analysis.uncertainty import PairedTest
from fitgap.config.recipe import PROBLEM_KEYS, Recipe
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import Splits
from fitgap.errors import join_names
from fitgap.reporting import cautions
from fitgap.reporting.findings import format_estimate
from fitgap.utils import formatting
from fitgap.utils.formatting import count, p_value, percent, points

SELECTION_RULES = {
    "loss": (
        "the lowest loss among the settings within one paired standard error of the lowest {metric}"
    ),
    "error": "the lowest {metric}",
    "one_standard_error": (
        "the strongest decay within one paired standard error of the lowest {metric}"
    ),
}
# These keys of a recipe are shown even when they have their default values.
MAIN_KEYS = ("model", "channels", "hidden", "loss", "optimizer", "epochs")


# The project


def describe_data(dataset: Dataset, splits: Splits, all_have_folds: bool) -> str:
    """Return the line under the title: the classes, the inputs and the sizes of the splits."""
    if dataset.is_images:
        height, width, channels = dataset.inputs.shape[1:]
        colour = "grey" if channels == 1 else "colour"
        inputs = f"{colour} images of {width} × {height} pixels"
    else:
        inputs = f"points in {count(dataset.inputs.shape[1], 'dimension')}"
    parts = splits.by_name()
    if all_have_folds:
        parts = {"shared among the folds": splits.non_test, "test": splits.test}
    sizes = ", ".join(f"{len(rows):,} {name}" for name, rows in parts.items() if len(rows))
    return f"{count(len(dataset.classes), 'class')}, {inputs}: {sizes}."


def list_data_notes(dataset: Dataset, data: DataSummary) -> list[str]:
    """Say how the source was read, which files were passed over, and what leaks."""
    notes = list(dataset.notes)
    if dataset.ignored:
        ignored = count(dataset.ignored, "file")
        notes.append(f"Ignored as hidden, not images or in no class folder: {ignored}.")
    if dataset.skipped:
        skipped = count(len(dataset.skipped), "file")
        notes.append(f"Skipped as unreadable: {skipped} ({join_names(dataset.skipped)}).")
    notes += data.leak_warnings or [cautions.describe_few_leaks(data)]
    return notes


def describe_delivery(summary: ProjectSummary) -> str:
    """Say why the delivered study was picked. Empty if there is only one study."""
    name, best = summary.delivered_name, summary.best_on_validation
    if len(summary.studies) == 1:
        return ""
    if len(summary.chosen_among) > 1:
        return f"{name} is delivered, as the best of {len(summary.studies)} studies on validation."
    reason = f"{name} is delivered, as the first study in params.yaml."
    if best == name:
        return f"{reason} It is also the best on validation."
    return f"{reason} {best} is the best on validation, and deliver: best would pick it."


def list_assumptions(delivered: StudyAnalysis, chosen_on_validation: bool = False) -> list[str]:
    """Say what the intervals and tests assume."""
    dataset, rows = delivered.dataset, delivered.test_rows
    if dataset.groups is None:
        independence = (
            f"Intervals and tests assume that the {len(rows):,} test images are independent. "
            "Several images of one patient or scene would make them too narrow."
        )
    else:
        groups = count(len(np.unique(dataset.groups[rows])), "group")
        independence = (
            f"The {len(rows):,} test images come in {groups}, so intervals and tests resample "
            "whole groups."
        )
        if dataset.without_siblings:
            independence += " A set of siblings is a group, and so is an image with none."
    assumptions = [
        independence,
        "An interval covers the luck of the test images. It leaves out variation between seeds, "
        "which seeds: 5 in a study would show.",
        "Choices and advice read validation results only. Test results are drawn so that "
        "overfitting can be seen; tuning by them would make the claimed error too low.",
        "A difference is called measurable when a paired test gives p < 0.05. Where a winner was "
        "picked on the same images, or several studies are compared, p allows for their number.",
    ]
    if delivered.nested and chosen_on_validation:
        assumptions.append(
            "With no test set, the best study is chosen on the images that its claim rests on. "
            "That flatters the claim a little where another study is close."
        )
    return assumptions


# How a study was trained


def describe_recipe(analysis: StudyAnalysis) -> str:
    """List the main keys of the recipe, and any other unswept key that is not at its default."""
    recipe = (analysis.chosen or analysis.settings[0]).recipe
    settings = recipe.effective_settings()
    defaults = Recipe(model=recipe.model, optimizer=recipe.optimizer).model_dump(mode="json")
    keys = [key for key, value in settings.items() if key in MAIN_KEYS or value != defaults[key]]
    # A default can differ between settings, as the optimizer does between logistic and hinge.
    keys += [key for key in settings if key not in keys and len(analysis.values(key)) > 1]
    parts = []
    for key in keys:
        if key not in analysis.swept:
            values = " or ".join(formatting.value(value) for value in analysis.values(key))
            parts.append(f"{key} {values}")
    return ", ".join(parts) + "."


def describe_method(analysis: StudyAnalysis) -> list[str]:
    """Say how the winner was chosen, and how the delivered model was trained."""
    protocol, delivered = analysis.protocol, analysis.delivered
    if delivered is None:
        return []

    if protocol.folds:
        where = count(protocol.folds, "fold")
    elif protocol.random_splits:
        where = count(protocol.random_splits, "random split")
    else:
        where = "the validation images"
    if protocol.seeds > 1:
        where += f", averaged over {protocol.seeds} seeds"
    rule = SELECTION_RULES[protocol.select].format(metric=analysis.metric_name)
    notes = [f"Chosen on {where}: {rule}."]
    if protocol.select == "loss" and len(analysis.values("loss")) > 1:
        notes.append("Losses of different kinds do not compare, so there the stronger decay wins.")
    problem_keys = [key for key in analysis.swept if key in PROBLEM_KEYS]
    if problem_keys:
        notes.append(
            f"Each {' and '.join(problem_keys)} has its own winner; the one delivered has "
            f"{delivered.recipe.describe(problem_keys)}."
        )

    images = len(delivered.predictions("train")["row"])
    trial = delivered.trial
    how = "refitted on all" if trial.role == "refit" else f"seed {trial.seed} on"
    notes.append(
        f"The delivered model is {how} {images:,} training images, with "
        f"{count(delivered.parameters, 'parameter')}."
    )
    if any(result.diverged for result in analysis.in_role("refit")):
        notes.append("The refit diverged, so it is not the one delivered.")

    if analysis.nested and analysis.test_predictions:
        notes.append(
            f"There is no test set, so each of {len(analysis.evaluation.trials)} folds took a turn "
            "as one while the choice was made afresh on the others. The error is that of this "
            "whole procedure."
        )
    elif analysis.nested:
        notes.append("An outer fold diverged, so there is no error to claim.")
    if "adamw" in analysis.values("optimizer"):
        notes.append(
            "AdamW's decay is decoupled: it shrinks the weights but is no penalty, so it stands "
            "for no prior and its values do not compare with those of sgd or exact."
        )
    return notes


# How a study did on the test images


def describe_test_results(analysis: StudyAnalysis, study: StudySummary) -> list[str]:
    """Give the test errors, and what to compare them with."""
    notes = []
    performance = study.performance
    if performance:
        errors = (
            f"Error {format_estimate(performance.error)}; balanced error "
            f"{format_estimate(performance.balanced_error)}."
        )
        if performance.leaks and performance.leaks.left_out:
            errors = f"These figures count the leaked images too. {errors}"
        baselines = [f"{name} {percent(error)}" for name, error in analysis.baselines.items()]
        notes += [
            errors,
            "The gap, which is this error less the train error of "
            f"{percent(study.plain_train_error)}, is {formatting.signed(performance.gap)} points.",
            f"Baselines for the {study.metric_name}: {', '.join(baselines)}.",
        ]
        if performance.decay:
            notes.append(_describe_decay_on_test(performance.decay, study.metric_name))
        if performance.binary:
            binary = performance.binary
            notes.append(
                f"With {study.positive_class} as the positive class: sensitivity "
                f"{percent(binary.sensitivity)}, specificity {percent(binary.specificity)}, AUC "
                f"{formatting.number(binary.auc)}. data.positive names the class to detect."
            )
    other_errors = [
        cautions.describe_error_without_leaks(study),
        cautions.describe_error_ignoring_siblings(study),
        cautions.describe_corrections(study),
    ]
    return notes + [note for note in other_errors if note]


def _describe_decay_on_test(decay: DecayOnTest, metric: str) -> str:
    where = "On the test images"
    if decay.before_refit:
        where += ", before the refit,"
    if decay.trials > 1:
        where += f" and as a mean of {decay.trials} trials,"
    return (
        f"{where} the chosen decay has {percent(decay.chosen_error)} {metric} and the weakest, "
        f"{formatting.value(decay.weakest_decay)}, has {percent(decay.weakest_error)}: "
        f"{describe_paired_test(decay.test, 'the chosen one', 'the weakest')}."
    )


def describe_paired_test(test: PairedTest, first: str, second: str) -> str:
    if not test.significant:
        return f"no measurable difference ({p_value(test.p_value)})"
    better = first if test.first_is_better else second
    return f"{better} is better by {points(test.difference)} ({p_value(test.p_value)})"


def describe_confusion(analysis: StudyAnalysis) -> str:
    """Name the worst class, and the most frequent mistake."""
    worst = analysis.worst_confusion
    if worst is None:
        return "It makes no mistake."
    return (
        f"Its worst class is {worst.worst_class}, of which it gets "
        f"{percent(worst.worst_class_error)} wrong. Its commonest mistake is to take {worst.label} "
        f"for {worst.predicted}: {worst.count:,} of {count(worst.total_mistakes, 'mistake')}."
    )


def describe_detection(detection: Detection, positive_class: str) -> str:
    """Give the threshold for the wanted recall, and how it did on the test images."""
    text = (
        f"To find {detection.target_recall:.0%} of {positive_class} (data.recall), raise an alarm "
        f"when its probability is at least {format_threshold(detection.threshold)}. On the test "
        f"images that finds {format_estimate(detection.recall)}; of the alarms, "
        f"{format_estimate(detection.precision)} are right; and of the other images, "
        f"{format_estimate(detection.false_alarms)} raise one."
    )
    if detection.too_few_positives:
        text += (
            f" Only {detection.validation_positives} validation images are of {positive_class}, "
            "too few to promise that recall."
        )
    return text


def format_threshold(probability: float) -> str:
    """Round a probability down, keeping three digits of its distance from 0 or 1."""
    distance = max(1e-12, min(probability, 1 - probability))
    places = 2 - math.floor(math.log10(distance))
    return f"{math.floor(probability * 10**places) / 10**places:.{places}f}"
