"""What the report says of the cures: their numbers, and the one to paste into params.yaml."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fitgap.analysis.cures import CURES, DECAY, DOUBTFUL, ENCODER, cured
from fitgap.analysis.evidence import Effect, Evidence, Finding
from fitgap.analysis.study import StudyAnalysis
from fitgap.config.recipe import ENCODER_SIDE, Recipe
from fitgap.errors import join_names
from fitgap.utils import formatting
from fitgap.utils.formatting import count, percent, points

CHOSEN_ON_THE_CLAIMS_IMAGES = (
    " With no test set, the claim rests on these same images, so the next one will be a little "
    "flattered. New images would settle it."
)
COLUMNS = (
    *("study", "cure", "change", "change_low", "change_high", "verdict"),
    *("error_before", "error_after", "weight_decay", "p_value"),
)


def rows(view: StudyAnalysis, evidence: Evidence | None) -> Iterator[dict[str, Any]]:
    for one in evidence.effects if evidence and evidence.treated else ():
        change, errors = one.change, (one.before.validation.error, one.after.validation.error)
        sizes = (round(at, 12) for at in (change.size, change.low, change.high))
        cells = (view.name, one.cure, *sizes, change.verdict, *errors)
        more = (one.after.recipe.weight_decay, change.p_value)
        yield dict(zip(COLUMNS, (*cells, *more), strict=True))


def _as_yaml(value: Any) -> str:
    plain = not isinstance(value, str) or re.fullmatch(r"[\w.:-]+", value)
    return formatting.value(value) if plain else json.dumps(value, ensure_ascii=False)


def study_lines(view: StudyAnalysis, recipe: Recipe, decays: Sequence[float]) -> str:
    """All that stands under a study's name, for this recipe with these decays."""
    assert view.chosen
    if not recipe.early_stopping:
        recipe = recipe.model_copy(update={"evaluate_every": view.chosen.recipe.evaluate_every})
    keys = recipe.to_params() | view.protocol.model_dump(exclude_defaults=True)
    lines = [f"{key}: {_as_yaml(at)}" for key, at in keys.items() if key != "weight_decay"]
    return "\n".join([*lines, "sweep:", f"  weight_decay: {formatting.value(sorted(decays))}"])


def doubtful_file(view: StudyAnalysis) -> str:
    return f"doubtful-{view.name}.csv"


def left_out(view: StudyAnalysis) -> np.ndarray:
    """The rows that the cure dropped from most of the training sets that held them."""
    assert view.chosen
    held, kept = (
        np.bincount(
            np.concatenate([one.predictions("train")["row"] for one in setting.results]),
            minlength=len(view.dataset),
        )
        for setting in (view.chosen, view.cured[DOUBTFUL])
    )
    return np.flatnonzero(2 * kept < held)


def _prescription(view: StudyAnalysis, best: Effect) -> Finding:
    change = best.change
    text = (
        f"Validation {view.metric_words} goes from {percent(best.before.validation.error)} to "
        f"{percent(best.after.validation.error)}: {points(change.size)} lower "
        f"({100 * -change.high:.1f} to {100 * -change.low:.1f})."
    )
    text += CHOSEN_ON_THE_CLAIMS_IMAGES * view.nested
    headline = f"What helps most: {best.cure}"
    if best.cure == DOUBTFUL:
        file, dropped = doubtful_file(view), count(len(left_out(view)), "image")
        advice = (
            f"Look at the {dropped} that reports/{file} drops. It has your earlier corrections "
            "too. Copy it beside params.yaml, and there set under data"
        )
        return Finding("cure", headline, text, advice, f"corrections: {file}", untried=False)
    if others := [key for key in view.swept if key != "weight_decay"]:
        text += f" The lines keep only the chosen {join_names(others)}, and no longer sweep that."
    decays = [one.recipe.weight_decay for one in view.cure_settings(best.cure)]
    advice = f"In params.yaml, replace the lines under studies.{view.name} with these"
    lines = study_lines(view, best.after.recipe, decays)
    return Finding("cure", headline, text, advice, lines, untried=False, replaces=True)


def next_step(view: StudyAnalysis, evidence: Evidence) -> Finding:
    """For a study with `cures: true`. A decay that its own sweep chose is in use already."""
    tried = [one for one in evidence.effects if one.cure in view.cured]
    if helping := [one for one in tried if one.change.verdict == "helps"]:
        return _prescription(view, min(helping, key=lambda one: one.change.size))
    text = "None applies, or fits the budget."
    if tried:
        images = count(len(evidence.chosen.validation.rows), "validation image")
        text = f"{count(len(tried), 'cure')} {'was' if len(tried) == 1 else 'were'} tried."
        if (most := -min(one.change.low for one in tried)) > 0:
            text += f" On {images}, a gain of up to {points(most)} could go unseen."
    return Finding("no_cure", "No further cure measurably helps", text)


def untried(view: StudyAnalysis, has_an_encoder: bool) -> list[str]:
    """A sentence each. `has_an_encoder` says that some study of the project has tried one."""
    assert view.chosen
    winner, dataset, reasons = view.chosen.recipe, view.dataset, dict(view.stored.untried)
    shape, swept = dataset.inputs.shape[1:], [one.recipe for one in view.settings]
    failed = {one.trial.cure for one in view.stored.cures if one.trial.cure} - view.cured.keys()
    reasons |= dict.fromkeys(sorted(failed), "its training diverged")
    if not view.protocol.cures:
        names = (name for name in CURES if name not in (DECAY, DOUBTFUL))
        applying = (name for name in names if cured(name, winner, shape, swept))
        reasons = dict.fromkeys(applying, "the study does not have cures: true")
    if has_an_encoder:
        reasons.pop(ENCODER, None)
    told = [
        f"Untried, since {reason}: {join_names(name for name in reasons if reasons[name] == reason)}."
        for reason in dict.fromkeys(reasons.values())
    ]
    if ENCODER in reasons:
        told.append("On photos a pretrained encoder often matters most, and fitgap fit tries one.")
    larger = dataset.originals is not None and np.median(dataset.originals[:, 0]) >= ENCODER_SIDE
    if winner.encoder and larger and (winner.encoder_size or ENCODER_SIDE) < ENCODER_SIDE:
        told.append(
            "Untried, since the images would be decoded again: more detail, with "
            f"{ENCODER_SIDE} for both data.image_size and the study's encoder_size."
        )
    return told
