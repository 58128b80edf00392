"""Whether heatmaps point at the defects of the magnetic tiles, whose masks are published."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.summary import ProjectAnalysis
from fitgap.config import paths
from fitgap.config.parsing import load_params
from fitgap.data import frames
from fitgap.data.partition import Partition
from fitgap.results import load_studies
from fitgap.serving.classifier import Classifier
from fitgap.serving.explain import Explainer
from fitgap.utils.formatting import percent


@dataclass(frozen=True)
class Pointing:
    """How often a heatmap's peak finds the defect, and how often a random pixel would."""

    images: int
    # The peak's pixel is on the mask.
    strict: float
    strict_chance: float
    # The peak's cell of the model's grid, such as one patch, holds part of the mask.
    in_cell: float
    in_cell_chance: float


def peaks_on_masks(root: Path, tiles: Path, project: Path) -> None:
    """Prints `measure_pointing` for the delivered study of a project on the tiles."""
    with paths.use_project(project):
        params = load_params(project / paths.PARAMS)
        analysis = ProjectAnalysis(load_studies(params), Partition.load(), params).delivered
    found = measure_pointing(analysis, tiles)
    print(
        f"- {analysis.name}, on {found.images} held-out defects that it names rightly: the peak is "
        f"on the mask for **{percent(found.strict)}** (chance: {percent(found.strict_chance)}), "
        f"and in a cell that holds part of it for **{percent(found.in_cell)}** "
        f"(chance: {percent(found.in_cell_chance)})."
    )


def measure_pointing(analysis: StudyAnalysis, tiles: Path) -> Pointing:
    """Explains each rightly named defect with the model that did not train on it."""
    dataset, scores = analysis.dataset, []
    mask_files = {file.stem: file for file in tiles.glob("*/Imgs/*.png")}
    for model in analysis.tested_models:
        explainer, test = (
            Explainer(Classifier(model)),
            model.require_delivered().predictions("test"),
        )
        counts = (test["predicted"] == test["label"]) & np.isin(test["row"], analysis.test_rows)
        for row in test["row"][counts]:
            with Image.open(mask_files[Path(dataset.names[row]).stem]) as file:
                mask = np.asarray(file.convert("L")) > 127
            if mask.any():
                (grid,) = explainer.grids(dataset.inputs[[row]], dataset.labels[[row]])
                scores.append(_score(grid, mask, model.input_shape, model.preparation.resize))
    return Pointing(len(scores), *np.mean(scores, 0))


def _score(grid: np.ndarray, mask: np.ndarray, shape: tuple[int, ...], mode: str) -> list[float]:
    if mode != "stretch":
        raise SystemExit("This needs a project with data.resize: stretch, the default.")
    peak = frames.to_original(grid, mask.shape, shape, "stretch").argmax()
    rows, columns = (
        np.arange(length) * cells // length
        for length, cells in zip(mask.shape, grid.shape, strict=True)
    )
    cell_of_pixel = rows[:, None] * grid.shape[1] + columns
    near_mask = np.isin(cell_of_pixel, cell_of_pixel[mask])
    return [mask.flat[peak], mask.mean(), near_mask.flat[peak], near_mask.mean()]
