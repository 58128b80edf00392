"""Whether more labelled images would pay, in one statement."""

from collections.abc import Iterator, Sequence

import numpy as np

from fitgap.analysis import remedies
from fitgap.analysis.evidence import Evidence, Finding, Point
from fitgap.analysis.forecast import Forecast, forecasts, neediest
from fitgap.analysis.standing import overfits, underfits
from fitgap.analysis.uncertainty import compare
from fitgap.errors import join_names
from fitgap.utils import formatting
from fitgap.utils.formatting import percent

# Even four times the images would hardly help if they can win back no more than this.
SMALL_GAIN = 0.01
UNTRIED = "More data is untried"
TIMES = {2: "twice", 4: "four times"}


def learning_curve(evidence: Evidence) -> list[Point]:
    """Up to the chosen setting. Empty if nothing was trained on fewer images."""
    smaller = evidence.learning_curve or filter(None, [evidence.less_data])
    curve = [*smaller, evidence.chosen]
    return curve if len(curve) > 1 else []


def ahead(curve: Sequence[Point]) -> list[Forecast]:
    return forecasts([one.train_images for one in curve], [one.validation for one in curve])


def _classes_first(evidence: Evidence) -> str:
    names = list(evidence.class_mistakes)
    mistakes = np.array(list(evidence.class_mistakes.values()))
    images = np.array([evidence.class_counts[name] for name in names])
    first = neediest(mistakes, images) if mistakes.any() else []
    if not first:
        return ""
    return (
        f" Label {join_names(names[at] for at in first)} first (untried): "
        f"{mistakes[first].sum() / mistakes.sum():.0%} of the error lies there, and "
        f"{images[first].sum() / images.sum():.0%} of the training images."
    )


def _measured(evidence: Evidence, curve: Sequence[Point]) -> Finding:
    first, chosen = curve[0], curve[-1]
    test = compare(chosen.validation, first.validation).among(evidence.contenders)
    text = (
        f"From {first.train_images:,} to {chosen.train_images:,} training images"
        + " a split" * evidence.cross_validated
        + f", validation {evidence.metric} went from {percent(first.validation.error)} to "
        f"{percent(chosen.validation.error)} ({formatting.p_value(test.p_value)})."
    )
    expected = ahead(curve)
    told = (
        f"{percent(one.error)} ({percent(one.low)} to {percent(one.high)}) with "
        f"{TIMES[one.factor]} as many"
        for one in expected
    )
    text += f" Expect {', and '.join(told)}."
    if expected[-1].greatest_gain <= SMALL_GAIN:
        return Finding("more_data_would_not_help", "More data would hardly help", text)
    if not test.first_is_better:
        return Finding("more_data_unknown", "Cannot tell whether more data would help", text)
    rest = ("Use all there are, or add more", "train_size: null")
    cure = rest if chosen.recipe.train_size else ("", "")
    text += _classes_first(evidence)
    return Finding("more_data_would_help", "More data would help", text, *cure)


def more_data(evidence: Evidence) -> Iterator[Finding]:
    chosen = evidence.chosen
    if evidence.refit_images:
        yield Finding(
            "refit_outgrew_train_size",
            "The verdict is about a smaller training set than the claim",
            f"Validation results and these findings are for {chosen.train_images:,} training "
            f"images. The delivered model was refitted on all {evidence.refit_images:,}.",
            "Judge the model that is delivered",
            "train_size: null",
        )
    elif curve := learning_curve(evidence):
        yield _measured(evidence, curve)
    elif (gap := overfits(evidence, chosen)) or underfits(evidence):
        images = f"{chosen.train_images:,} training images"
        guess = (
            ("more_data_would_help", f"It has {images}, and more usually narrow such a gap.")
            if gap
            else ("more_data_would_not_help", f"It cannot yet fit the {images} that it has.")
        )
        cure = ("", "") if evidence.treated else remedies.MEASURE
        yield Finding(guess[0], UNTRIED, guess[1], *cure)
