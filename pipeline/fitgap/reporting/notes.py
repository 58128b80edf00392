"""The sentences around the numbers: what was trained, how it was chosen, and what is assumed."""

import numpy as np

from fitgap.analysis.study import StudyAnalysis
from fitgap.config.recipe import PROBLEM_KEYS, Recipe
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import Splits
from fitgap.reporting.verdict import against_weakest
from fitgap.utils import formatting
from fitgap.utils.formatting import count, percent

NO_SHORTCUT = "No image's size, file format, brightness or border gives its label away."
RULES = {
    "loss": "the lowest loss among the settings within one paired standard error of the lowest {}",
    "error": "the lowest {}",
    "one_standard_error": "the strongest decay within one paired standard error of the lowest {}",
}


def data(dataset: Dataset, splits: Splits, all_have_folds: bool = False) -> str:
    shape = dataset.inputs.shape[1:]
    form = (
        f"{'grey' if shape[2] == 1 else 'colour'} images of {shape[1]} × {shape[0]} pixels"
        if dataset.is_images
        else f"points in {count(shape[0], 'dimension')}"
    )
    parts = splits.by_name()
    if all_have_folds:
        parts = {"shared among the folds": splits.non_test, "test": splits.test}
    sizes = (f"{len(rows):,} {side}" for side, rows in parts.items() if len(rows))
    return f"{count(len(dataset.classes), 'class')}, {form}: {', '.join(sizes)}."


def recipe(view: StudyAnalysis) -> str:
    """The keys that say what was trained: the main ones, and any that differ from the default."""
    first = (view.chosen or view.settings[0]).recipe
    usual = Recipe(model=first.model, optimizer=first.optimizer).model_dump(mode="json")
    always = ("model", "channels", "hidden", "loss", "optimizer", "epochs")
    keys = [
        key for key, at in first.effective_settings().items() if key in always or at != usual[key]
    ]
    # A default can differ between settings, as the optimizer does between logistic and hinge.
    varied = [key for key in first.effective_settings() if len(view.values(key)) > 1]
    shown = (key for key in dict.fromkeys(keys + varied) if key not in view.swept)
    return (
        ", ".join(f"{key} {' or '.join(map(formatting.value, view.values(key)))}" for key in shown)
        + "."
    )


def method(view: StudyAnalysis) -> list[str]:
    protocol, delivered = view.protocol, view.delivered
    if delivered is None:
        return []
    where = "the validation images"
    if protocol.cross_validates:
        where = count(
            protocol.folds or protocol.random_splits or 0,
            "fold" if protocol.folds else "random split",
        )
    seeds = f", averaged over {protocol.seeds} seeds" if protocol.seeds > 1 else ""
    notes = [f"Chosen on {where}{seeds}: {RULES[protocol.select].format(view.metric_words)}."]
    if protocol.select == "loss" and len(view.values("loss")) > 1:
        notes.append("Losses of different kinds do not compare, so there the stronger decay wins.")
    if problems := [key for key in view.swept if key in PROBLEM_KEYS]:
        notes.append(
            f"Each {' and '.join(problems)} has its own winner; the one delivered has "
            f"{delivered.recipe.describe(problems)}."
        )
    trained = len(delivered.predictions("train")["row"])
    kind = (
        "refitted on all" if delivered.trial.role == "refit" else f"seed {delivered.trial.seed} on"
    )
    notes.append(
        f"The delivered model is {kind} {trained:,} training images, with "
        f"{count(delivered.parameters, 'parameter')}."
    )
    if any(result.diverged for result in view.in_role("refit")):
        notes.append("The refit diverged, so it is not the one delivered.")
    if view.nested:
        notes.append(
            f"There is no test set, so each of {len(view.tested)} folds took a turn as one while "
            "the choice was made afresh on the others. The error is that of this whole procedure."
            if view.test_predictions
            else "An outer fold diverged, so there is no error to claim."
        )
    if "adamw" in view.values("optimizer"):
        notes.append(
            "AdamW's decay is decoupled: it shrinks the weights but is no penalty, so it stands "
            "for no prior and its values do not compare with those of sgd or exact."
        )
    return notes


def test_results(view: StudyAnalysis) -> list[str]:
    if not view.test_predictions:
        return []
    metrics = view.metrics

    def with_interval(name: str) -> str:
        low, high = percent(metrics[f"{name}_low"]), percent(metrics[f"{name}_high"])
        return f"{percent(metrics[name])} ({low} to {high})"

    baselines = ", ".join(f"{name} {percent(level)}" for name, level in view.baselines.items())
    notes = [
        "These figures count the leaked images too. "
        * bool(view.left_out)
        + f"Error {with_interval('test_error')}; balanced error "
        f"{with_interval('test_balanced_error')}.",
        f"The gap, which is this error less the train error of {percent(metrics['train_error'])}, "
        f"is {formatting.signed(metrics['gap'])} points.",
        f"Baselines for the {view.metric_words}: {baselines}.",
        against_weakest(view),
    ]
    if "auc" in metrics:
        notes.append(
            f"With {view.dataset.classes[view.positive]} as the positive class: sensitivity "
            f"{percent(metrics['sensitivity'])}, specificity {percent(metrics['specificity'])}, "
            f"AUC {formatting.number(metrics['auc'])}. data.positive names the class to detect."
        )
    return [note for note in notes if note]


def assumptions(dataset: Dataset, splits: Splits) -> list[str]:
    rows = splits.test if len(splits.test) else splits.non_test
    if dataset.groups is None:
        independence = (
            f"Intervals and tests assume that the {len(rows):,} test images are independent. "
            "Several images of one patient or scene would make them too narrow."
        )
    else:
        independence = (
            f"The {len(rows):,} test images come in "
            f"{count(len(np.unique(dataset.groups[rows])), 'group')}, so intervals and tests "
            "resample whole groups."
            + " A set of siblings is a group, and so is an image with none."
            * bool(dataset.apart)
        )
    return [
        independence,
        "An interval covers the luck of the test images. It leaves out variation between seeds, "
        "which seeds: 5 in a study would show.",
        "Choices and advice read validation results only. Test results are drawn so that "
        "overfitting can be seen; tuning by them would make the claimed error too low.",
        "A difference is called measurable when a paired test gives p < 0.05. Where a winner was "
        "picked on the same images, or several studies are compared, p allows for their number.",
    ]
