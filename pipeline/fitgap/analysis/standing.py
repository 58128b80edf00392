"""What a study's gap means: a cost with a cure, no harm, or nothing that these images can tell."""

from fitgap.analysis.cures import DECAY
from fitgap.analysis.evidence import Evidence, Finding, Point
from fitgap.errors import join_names
from fitgap.utils.formatting import count, points

NOTABLE_GAP = 0.03
HIGH_TRAIN_ERROR = 0.10
# A gap is harmless if closing half of it can win back no more than a quarter, nor 3 points.
CLOSED, WON_BACK = 1 / 2, 1 / 4


def overfits(evidence: Evidence, point: Point) -> bool:
    noise = point.validation.standard_error_of(point.validation.wrong)
    return evidence.gap(point) >= max(NOTABLE_GAP, 2 * noise)


def underfits(evidence: Evidence) -> bool:
    """Not if a weaker decay fits: then the train error is the price of decay, paid knowingly."""
    fitted = evidence.weakest.train_error if evidence.weakest else 1.0
    excess = min(evidence.chosen.train_error_clean, fitted) - (evidence.bayes_error or 0)
    return excess >= HIGH_TRAIN_ERROR and excess > evidence.gap(evidence.chosen)


def cost_of_the_gap(evidence: Evidence) -> Finding:
    """For a study that overfits, with the chosen decay or the weakest."""
    restraints = [one for one in evidence.effects if one.regularises]
    if helping := [one for one in restraints if one.change.verdict == "helps"]:
        best = min(helping, key=lambda one: (one.cure != DECAY, one.change.size))
        cure = best.cure if best.cure == DECAY else "a cure"
        text = f"So overfitting costs at least {points(best.change.high)}, which {cure} wins back."
        return Finding("curable", f"Overfits, and {cure} helps", text)
    unknown = "Overfits; cannot tell at what cost"
    if not restraints:
        return Finding("cannot_tell", unknown, "No cure was tried, so none can show a cost.")
    tried = [evidence.chosen, evidence.weakest, evidence.strongest]
    gaps = [evidence.gap(one) for one in (*tried, *(one.after for one in restraints)) if one]
    widest = max(evidence.gap(one) for one in tried[:2] if one)
    names, most = (
        join_names(one.cure for one in restraints),
        -min(one.change.low for one in restraints),
    )
    if min(gaps) > CLOSED * widest:
        text = f"Nothing that was tried ({names}) comes near closing the gap."
        return Finding("cannot_tell", unknown, text)
    if most <= min(NOTABLE_GAP, WON_BACK * widest):
        text = (
            f"What was tried ({names}) can close most of the gap, but wins back "
            f"{points(max(0, most))} of error at most."
        )
        return Finding("harmless", "Overfits, but harmlessly", text)
    images = count(len(evidence.chosen.validation.rows), "validation image")
    text = f"No cure measurably helps, but {images} cannot rule out a gain of {points(most)}."
    return Finding("cannot_tell", unknown, text)
