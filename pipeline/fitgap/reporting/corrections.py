"""Correcting only the test labels that a model disputes flatters it, so both errors are given."""

import numpy as np

from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.study import StudyAnalysis
from fitgap.config.params import SplitConfig
from fitgap.data.dataset import DROPPED, TEST, TRAIN, Caution
from fitgap.data.identity import draws
from fitgap.utils.formatting import count, percent


def _dropped_from_test(view: StudyAnalysis, split: SplitConfig) -> np.ndarray:
    dataset, drawn_by = view.dataset, view.copies.drawn_by
    assert dataset.uncorrected is not None
    given = dataset.uncorrected[:, 1]
    chance = draws(dataset.split_keys if drawn_by is None else drawn_by, "test", split.seed)
    tested = given == TEST if TEST in given else (given == TRAIN) & (chance < split.test)
    return np.flatnonzero((dataset.given == DROPPED) & (tested | view.nested))


def uncorrected(view: StudyAnalysis, split: SplitConfig) -> dict[str, float]:
    """Empty unless a test image was corrected. One that was dropped counts as a mistake."""
    test, before = view.claimed_predictions, view.dataset.uncorrected
    if before is None or not test:
        return {}
    labels, dropped = before[test["row"], 0], _dropped_from_test(view, split)
    changed = int((labels != test["label"]).sum())
    if not changed and not len(dropped):
        return {}
    said = np.r_[test["predicted"], np.full(len(dropped), -1)]
    mistakes = Mistakes.of(np.r_[labels, before[dropped, 0]], said, balanced=view.balanced)
    return {
        "corrected_test_labels": changed,
        "dropped_test_images": len(dropped),
        "error_without_corrections": round(mistakes.error, 12),
    }


def in_words(view: StudyAnalysis, figures: dict[str, float]) -> list[str]:
    if "error_without_corrections" not in figures:
        return []
    changed, dropped = int(figures["corrected_test_labels"]), int(figures["dropped_test_images"])
    return [
        f"data.corrections changed {count(changed, 'test label')}"
        + f" and dropped {count(dropped, 'test image')}" * bool(dropped)
        + f". The {view.metric_words} of {view.name} is {percent(view.metrics['claimed_error'])} "
        f"with the corrections, and {percent(figures['error_without_corrections'])} by the "
        f"source's own labels{', counting a dropped image as a mistake' * bool(dropped)}."
    ]


def cautions(view: StudyAnalysis, figures: dict[str, float]) -> list[Caution]:
    cure = (
        "Correcting only what a model disputes flatters it. Check the other test labels as "
        "closely, or give both figures."
    )
    return [Caution("labels", f"{told} {cure}") for told in in_words(view, figures)]
