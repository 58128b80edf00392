"""The report's figures. Each function yields those of its kind that a study's results allow."""

from collections.abc import Callable, Iterator

from fitgap.analysis.study import StudyAnalysis
from fitgap.reporting.figures import curves, decay, predictions, sweeps, weights
from fitgap.reporting.figures.style import CaptionedFigure

Kind = Callable[[StudyAnalysis], Iterator[CaptionedFigure]]

SWEEP, TEST = "Across the settings", "On the test images"
SECTIONS: dict[str, tuple[Kind, ...]] = {
    SWEEP: (decay.against_decay, sweeps.against_other_keys, sweeps.heat_map),
    "During training": (curves.against_epoch,),
    "What the model learned": (
        predictions.boundaries,
        weights.sizes,
        weights.margins,
        weights.filters,
        weights.class_pictures,
    ),
    TEST: (predictions.confusion, predictions.calibration),
}


def kinds(view: StudyAnalysis) -> Iterator[tuple[str, Kind]]:
    for section, own in SECTIONS.items():
        if view.chosen and (view.test_predictions or section != TEST):
            yield from ((section, kind) for kind in own)


def study_figures(view: StudyAnalysis) -> Iterator[tuple[str, CaptionedFigure]]:
    """Each figure with the title of its section."""
    return ((section, drawing) for section, kind in kinds(view) for drawing in kind(view))
