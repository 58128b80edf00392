"""What is wrong and what to try next, by stated rules. docs/diagnosis.md lists them."""

import dataclasses
import math
from collections.abc import Callable, Iterator

from fitgap.analysis import remedies
from fitgap.analysis.cures import DECAY
from fitgap.analysis.evidence import Evidence, Finding, Point
from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.more_data import more_data
from fitgap.analysis.standing import NOTABLE_GAP, overfits, underfits
from fitgap.analysis.uncertainty import change, compare, interval, wilson
from fitgap.errors import join_names
from fitgap.utils import formatting
from fitgap.utils.formatting import percent, points

NOTABLE_LOSS_CHANGE = 0.05
LOSS_UPTURN = 0.10
WIDE_INTERVAL = 0.05
UNEVEN_RATIO = 3
SHIFT_STANDARD_ERRORS = 3
LOOKS_BETTER = 0.75

Findings = Iterator[Finding]


def _gap_in_words(evidence: Evidence, point: Point) -> str:
    """Never by that name, which the page and trials.csv keep for test less train error."""
    gap = evidence.gap(point)
    words = (
        f"{evidence.metric} is {percent(point.train_error)} on the training images"
        + " of an average split" * evidence.cross_validated
        + f" and {percent(point.validation.error)} on validation"
    )
    if point.recipe.label_noise:
        words += f", or {percent(point.train_error + gap)} were its labels as often wrong"
    return f"{words}: {points(gap)} more."


def _decay(point: Point) -> str:
    return point.recipe.describe(["weight_decay"])


def baseline(evidence: Evidence) -> Findings:
    point, majority = evidence.chosen, evidence.baseline
    chosen = point.validation
    test = compare(chosen, majority)
    if test.first_is_better:
        return
    text = (
        f"On {formatting.count(len(chosen.rows), 'validation image')}, {evidence.metric} is "
        f"{percent(chosen.error)}; always answering the most common class gives "
        f"{percent(majority.error)} ({formatting.p_value(test.p_value)})."
    )
    if chosen.error < LOOKS_BETTER * majority.error:
        cure = ("", "") if evidence.cross_validated else ("Validate on every image", "folds: 5")
        yield Finding("too_few_to_validate", "Too few validation images to tell", text, *cure)
        return
    if point.train_error < LOOKS_BETTER * majority.error:
        cure = remedies.more_restraint(evidence)
    elif point.recipe.model == "linear":
        cure = remedies.more_capacity(evidence)
    else:
        # A network that learns nothing has most often lost its units to too large a step.
        cure = remedies.smaller_steps(point.recipe.learning_rate)
    yield Finding("no_better_than_baseline", "No better than the baseline", text, *cure)


def fit(evidence: Evidence) -> Findings:
    chosen, weakest = evidence.chosen, evidence.weakest
    if underfits(evidence):
        floor = (
            "Unless the classes overlap that much, the model is too simple or too restrained."
            if evidence.bayes_error is None
            else f"The least possible is {percent(evidence.bayes_error)}."
        )
        true = ", by their true labels" if chosen.recipe.label_noise else ""
        yield Finding(
            "underfits",
            "Underfits",
            f"Its {evidence.metric} is {percent(chosen.train_error_clean)} even on the images that "
            f"it was trained on{true}. {floor}",
            *remedies.more_capacity(evidence),
        )
    if overfits(evidence, chosen):
        words = f"With {_decay(chosen)}, {_gap_in_words(evidence, chosen)}"
        # Underfitting is the larger fault, and a winner at the edge has advice of its own.
        at_edge = chosen.recipe.weight_decay == max(evidence.swept.get("weight_decay", [-1]))
        cure = ("", "") if underfits(evidence) or at_edge else remedies.more_restraint(evidence)
        yield Finding("overfits", "Overfits", words, *cure)
    elif weakest and overfits(evidence, weakest):
        yield Finding(
            "overfits_without_decay",
            "Overfits without enough decay",
            f"With {_decay(weakest)}, {_gap_in_words(evidence, weakest)} With {_decay(chosen)} "
            "no clear gap is left.",
        )


def decay(evidence: Evidence) -> Findings:
    chosen, weakest = evidence.chosen, evidence.weakest
    if weakest is None:
        return
    if chosen.recipe.weight_decay == weakest.recipe.weight_decay:
        yield Finding(
            "decay_helps_nothing",
            "Decay makes no clear gain",
            f"The weakest, {_decay(weakest)}, is chosen, and its validation {evidence.metric} is "
            f"{percent(chosen.validation.error)}.",
        )
        return
    test = change(chosen.validation, weakest.validation, max(1, evidence.contenders - 1))
    # The same test as in the figure of cures, where it allows for their number too.
    test = next((one.change for one in evidence.effects if one.cure == DECAY), test)
    words = (
        f"From {_decay(weakest)} to {formatting.value(chosen.recipe.weight_decay)}, validation "
        f"{evidence.metric} goes from {percent(weakest.validation.error)} to "
        f"{percent(chosen.validation.error)} ({formatting.p_value(test.p_value)}) and loss from "
        f"{formatting.number(weakest.validation_loss)} to {formatting.number(chosen.validation_loss)}."
    )
    if test.verdict == "helps":
        yield Finding("decay_helps_error", "Decay lowers the error", words)
    elif chosen.validation_loss < (1 - NOTABLE_LOSS_CHANGE) * weakest.validation_loss:
        meaning = " Its mistakes are less confident, but not measurably fewer."
        yield Finding("decay_helps_loss", "Decay clearly lowers only the loss", words + meaning)
    else:
        yield Finding("decay_helps_nothing", "Decay makes no clear gain", words)


def edges(evidence: Evidence) -> Findings:
    if not evidence.chosen.validation.error:
        return
    for key, factor in (("weight_decay", 10), ("learning_rate", 3), ("width", 2)):
        values, chosen = evidence.swept.get(key, []), getattr(evidence.chosen.recipe, key)
        if (
            key in evidence.searched
            or len(values) < 2
            or chosen == 0
            or min(values) < chosen < max(values)
        ):
            continue
        end, step = ("largest", factor) if chosen == max(values) else ("smallest", 1 / factor)
        wider = sorted([*values, float(f"{chosen * step:.2g}")])
        yield Finding(
            "edge_of_range",
            "The winner is at the edge of the range",
            f"The chosen {key}, {formatting.value(chosen)}, is the {end} that was tried, so a better "
            "one may lie beyond it.",
            "Widen the sweep",
            f"sweep: {{{key}: {formatting.value(wider)}}}",
        )


def upturn(evidence: Evidence) -> Findings:
    for point in (evidence.chosen, evidence.weakest):
        if not point or not point.curve or point.recipe.early_stopping:
            continue
        best, last = min(point.curve, key=point.curve.__getitem__), max(point.curve)
        if point.curve[last] > (1 + LOSS_UPTURN) * point.curve[best]:
            advised = point is evidence.chosen and not evidence.treated
            cure = ("Stop there", "early_stopping: true") if advised else ("", "")
            yield Finding(
                "validation_loss_rose",
                f"Validation loss turned upward at epoch {best}",
                f"With {_decay(point)} it rose from {formatting.number(point.curve[best])} to "
                f"{formatting.number(point.curve[last])} by epoch {last}.",
                *cure,
            )
            return


def convergence(evidence: Evidence) -> Findings:
    chosen, recipe = evidence.chosen, evidence.chosen.recipe
    unconverged = (
        [] if chosen.converged else [f"the chosen {_decay(chosen)}"]
    ) + evidence.unconverged
    if unconverged:
        undecayed = not recipe.weight_decay or 0 in evidence.swept.get("weight_decay", [])
        reason = " With no decay, data that a line separates have no optimum." if undecayed else ""
        yield Finding(
            "not_converged",
            "Not converged",
            f"The solver stopped short of its tolerance for {'; '.join(unconverged[:4])}"
            f"{' and others' if len(unconverged) > 4 else ''}.{reason}",
            *(
                ("Use a small decay in place of 0", "weight_decay: 1e-5")
                if undecayed
                else ("Allow more iterations", f"max_iterations: {5 * recipe.iteration_budget}")
            ),
        )
    if len(chosen.curve) < 2 or overfits(evidence, chosen) or not chosen.validation.error:
        return
    last = max(chosen.curve)
    earlier = max((at for at in chosen.curve if at <= 2 * last / 3), default=min(chosen.curve))
    before, after = chosen.curve[earlier], chosen.curve[last]
    if after == min(chosen.curve.values()) and after < (1 - NOTABLE_LOSS_CHANGE) * before:
        yield Finding(
            "not_converged",
            "Not converged",
            f"Validation loss was still falling: from {formatting.number(before)} at epoch {earlier} "
            f"to {formatting.number(after)} at epoch {last}, the last.",
            "Train longer",
            f"epochs: {2 * recipe.epochs}",
        )


def divergence(evidence: Evidence) -> Findings:
    if evidence.diverged:
        finding = diverged(evidence.diverged, evidence.chosen.recipe.learning_rate)
        # A sweep of rates has already found one that works.
        tried = "learning_rate" in evidence.swept
        yield dataclasses.replace(finding, advice="", change="") if tried else finding


def diverged(settings: list[str], learning_rate: float) -> Finding:
    return Finding(
        "diverged",
        f"{formatting.count(len(settings), 'setting')} diverged",
        f"Training blew up with {join_names([f'({name})' for name in settings], 4)}. "
        "Such a setting is shown, and never chosen.",
        *remedies.smaller_steps(learning_rate),
    )


def uneven_classes(evidence: Evidence) -> Findings:
    counts = evidence.class_counts
    rare, common = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    if counts[common] >= UNEVEN_RATIO * counts[rare] and not evidence.balanced:
        yield Finding(
            "uneven_classes",
            "The classes are uneven",
            f"There are {counts[common]:,} training images of {common} and {counts[rare]:,} of "
            f"{rare}, so a model can ignore the rare class and still have a low error.",
            "Count each class equally",
            "metric: balanced_error\nclass_weight: balanced",
        )


def small_test_set(evidence: Evidence) -> Findings:
    validation, nested = evidence.chosen.validation, evidence.nested
    # With no test set, the claim rests on the very images that validate.
    low, high = interval(validation) if nested else wilson(validation.error, evidence.test_units)
    if (high - low) / 2 > WIDE_INTERVAL:
        advice = "Add images or, unless the source has its own test set, test on each in turn"
        unit = "test " * (not nested) + ("image" if validation.groups is None else "group")
        yield Finding(
            "test_set_too_small",
            "Too few images for a close claim" if nested else "The test set is too small to tell",
            f"With {formatting.count(evidence.test_units, unit)}, an error near "
            f"{percent(validation.error)} can be uncertain by {points((high - low) / 2)} "
            "either way.",
            *(("", "") if nested else (advice, "split: {test: 0}\nfolds: 5")),
        )


RULES: tuple[Callable[[Evidence], Findings], ...] = (
    baseline,
    fit,
    decay,
    edges,
    upturn,
    convergence,
    divergence,
    more_data,
    uneven_classes,
    small_test_set,
)


def diagnose(evidence: Evidence) -> list[Finding]:
    return [finding for rule in RULES for finding in rule(evidence)]


def shift(validation: Mistakes, test: Mistakes, metric: str) -> Findings:
    """The one rule that reads test results, so it advises no setting."""
    difference = test.error - validation.error
    # Each standard error is read off the interval, which holds up even with no mistakes.
    spread = math.hypot(*((high - low) / 4 for low, high in map(interval, (validation, test))))
    if abs(difference) >= max(NOTABLE_GAP, SHIFT_STANDARD_ERRORS * spread):
        yield Finding(
            "test_unlike_training",
            "The test images look unlike the training images",
            f"Test {metric} is {percent(test.error)} against {percent(validation.error)} on "
            "validation, which is more than chance explains. Check how the two sets were "
            "gathered, and look for related images within the training folder. Tuning cannot "
            "mend this.",
        )
