"""The report's figures: which there are, and where they are saved.

Each `plot_*` function in `SECTIONS` is a generator, and yields nothing when a study's results do
not allow its figure. Call everything here inside `style.figure_style()`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fitgap.analysis.evidence import Evidence
from fitgap.analysis.study import StudyAnalysis
from fitgap.reporting.figures import decay, overview, predictions, sweeps, training, weights
from fitgap.reporting.figures.style import CaptionedFigure
from fitgap.reporting.findings import FindingText

FOLDER = "figures"
SWEEP_SECTION = "Across the settings"
TEST_SECTION = "On the test images"

PlotFunction = Callable[[StudyAnalysis], Iterator[CaptionedFigure]]

SECTIONS: dict[str, tuple[PlotFunction, ...]] = {
    SWEEP_SECTION: (
        decay.plot_error_by_decay,
        sweeps.plot_error_by_other_keys,
        sweeps.plot_heat_map,
        sweeps.plot_loss_by_decay,
    ),
    "During training": (training.plot_training_curves,),
    "What the model learned": (
        predictions.plot_decision_boundaries,
        weights.plot_weight_norm,
        weights.plot_sparsity,
        weights.plot_margins,
        weights.plot_class_weights,
    ),
    TEST_SECTION: (predictions.plot_confusion_matrix, predictions.plot_calibration),
}


@dataclass(frozen=True)
class SavedFigure:
    """What a page needs to show a figure. `path` is the SVG's, relative to the reports."""

    path: str
    title: str
    conclusion: str
    explanation: list[str]
    # In inches, so that a page can show all figures at one scale.
    width: float

    @property
    def name(self) -> str:
        return Path(self.path).stem


@dataclass(frozen=True)
class ProjectFigures:
    """The figures that belong to no single study."""

    comparison: SavedFigure
    # Empty if the data are points and not images.
    samples: list[SavedFigure]


def study_figures(analysis: StudyAnalysis) -> Iterator[tuple[str, CaptionedFigure]]:
    """Draws a study's figures, and yields each with the title of its section."""
    if not analysis.chosen:
        return
    for section, plot_functions in SECTIONS.items():
        if section == TEST_SECTION and not analysis.test_predictions:
            continue
        for plot in plot_functions:
            for figure in plot(analysis):
                yield section, figure


def save_project_figures(analyses: Sequence[StudyAnalysis], reports: Path) -> ProjectFigures:
    samples = overview.plot_sample_images(analyses[0].dataset, analyses[0].splits)
    _save(overview.plot_overview(analyses), reports)
    return ProjectFigures(
        comparison=_save(overview.plot_claims(analyses), reports),
        samples=[_save(figure, reports) for figure in samples],
    )


def save_study_figures(analysis: StudyAnalysis, reports: Path) -> dict[str, list[SavedFigure]]:
    """Saves a study's figures, and returns them by section."""
    by_section: dict[str, list[SavedFigure]] = {section: [] for section in SECTIONS}
    for section, figure in study_figures(analysis):
        by_section[section].append(_save(figure, reports, analysis.name))
    return by_section


def save_cure_figures(evidence: Evidence, study: str, reports: Path) -> list[SavedFigure]:
    return [_save(figure, reports, study) for figure in training.plot_cure_effects(evidence)]


def save_learning_curve(
    evidence: Evidence, finding: FindingText, study: str, reports: Path
) -> list[SavedFigure]:
    curves = training.plot_learning_curve(evidence, finding)
    return [_save(figure, reports, study) for figure in curves]


def _save(captioned: CaptionedFigure, reports: Path, study: str | None = None) -> SavedFigure:
    folder = f"{FOLDER}/{study}" if study else FOLDER
    captioned.save(reports / folder)
    return SavedFigure(
        path=f"{folder}/{captioned.name}.svg",
        title=captioned.title or captioned.figure.get_suptitle(),
        conclusion=captioned.conclusion,
        explanation=[paragraph for paragraph in captioned.explanation if paragraph],
        width=captioned.figure.get_figwidth(),
    )
