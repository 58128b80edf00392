"""The studies against each other on validation, which is where a choice among them belongs."""

import math
from collections.abc import Sequence

from fitgap.analysis.choice import Judge, Setting
from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.uncertainty import compare
from fitgap.data.dataset import Caution
from fitgap.errors import join_names
from fitgap.reporting.verdict import in_words, pairs_of
from fitgap.utils.formatting import percent

# Picking the luckier of two studies gains under half of their standard error: here, under a point.
NOTABLE_LUCK = 0.02
CHOSEN_ON_THE_CLAIMS_IMAGES = (
    "With no test set, the best study is chosen on the images that its claim rests on. That "
    "flatters the claim a little where another study is close."
)


def on_validation(views: Sequence[StudyAnalysis]) -> dict[str, Mistakes]:
    """Each winner's mistakes, on the same images and by the same metric."""
    chosen = {view: view.chosen for view in views if view.chosen}
    balanced = all(view.balanced for view in chosen)
    judge = Judge(views[0].dataset, "balanced_error" if balanced else "error")
    all_have_folds = all(view.protocol.folds for view in chosen)
    found = {}
    for view, winner in chosen.items():
        plain = [one for one in view.in_role("holdout") if one.trial.setting == winner.id]
        trials = winner.results if all_have_folds else plain
        if all(one.predictions("validation") for one in trials):
            found[view.name] = Setting(trials, judge).mistakes("validation")
    return found


def rows(views: Sequence[StudyAnalysis]) -> list[list[str]]:
    mistakes, contenders = on_validation(views), {view.name: view.contenders for view in views}
    pairs = pairs_of(list(mistakes))
    balanced = " (balanced)" * all(view.balanced for view in views if view.chosen)
    table = []
    for one, other in pairs:
        test = compare(mistakes[one], mistakes[other])
        # The better one won on these same images, and this pair is one of several.
        test = test.among(len(pairs) * contenders[one if test.difference < 0 else other])
        errors = f"{percent(mistakes[one].error)}, {percent(mistakes[other].error)}{balanced}"
        table.append([f"{one}, {other}", errors, in_words(test, one, other)])
    return table


def best(views: Sequence[StudyAnalysis]) -> StudyAnalysis:
    """The lowest validation error. A tie goes to the lower loss, then to the first."""
    mistakes = on_validation(views) if len(views) > 1 else {}

    def rank(view: StudyAnalysis) -> tuple[float, float]:
        if view.name not in mistakes or not view.chosen:
            return math.inf, math.inf
        return round(mistakes[view.name].error, 12), view.chosen.validation.loss

    return min(views, key=rank)


def which(views: Sequence[StudyAnalysis], lead: StudyAnalysis, by_validation: bool) -> str:
    """Why this study is the delivered one, and whether another is better."""
    if len(views) < 2:
        return ""
    if by_validation:
        return f"{lead.name} is delivered, as the best of {len(views)} studies on validation."
    told, winner = f"{lead.name} is delivered, as the first study in params.yaml.", best(views)
    if winner is lead:
        return f"{told} It is also the best on validation."
    return f"{told} {winner.name} is the best on validation, and deliver: best would pick it."


def cautions(among: Sequence[StudyAnalysis], lead: StudyAnalysis) -> list[Caution]:
    """With no test set, the best of close studies is partly the luckiest on the claim's images."""
    mistakes = on_validation(among) if lead.nested and len(among) > 1 else {}
    own = mistakes.pop(lead.name, None)
    close = [
        name
        for name, one in mistakes.items()
        if own
        and not compare(own, one).measurable
        and own.paired_standard_error(one) >= NOTABLE_LUCK
    ]
    text = (
        f"There is no test set, so {lead.name} was chosen over {join_names(close)} on the images that "
        "its claim rests on, and by no more than luck could give. The claim is a little flattered. "
        "To be sure of it, test on new images."
    )
    return [Caution("choice", text)] * bool(close)
