"""Draws the two figures of docs/methods/objective.md, and prints the numbers that it quotes."""

import tempfile
from pathlib import Path

import torch
from matplotlib.figure import Figure

import fitgap
from fitgap.config import paths
from fitgap.data.partition import Partition
from fitgap.models.objective import LOSSES
from fitgap.reporting.figures import style
from fitgap.results import StudyResults

IMAGES = Path(__file__).parents[1] / "docs/images"
LINE_STYLES = {"logistic": "-", "hinge": "--", "squared_hinge": "-.", "squared": ":"}
TEST_IMAGE = 4


def plot_losses() -> Figure:
    figure, axes = style.new_figure("Losses against the margin", width=6.4, height=3.6)
    margins = torch.linspace(-2, 3, 201)
    axes.fill_between([-2, 0], 1, color="#E4E4E4", label="0-1 error")
    for name, line_style in zip(LINE_STYLES, style.OTHER_STYLES, strict=True):
        # With a label of +1, the score is the margin.
        losses = LOSSES[name](margins[:, None], torch.ones(1))
        axes.plot(margins, losses, LINE_STYLES[name], color=line_style["color"], label=name)
    axes.set(xlabel="margin: label × score", ylabel="loss", xlim=(-2, 3), ylim=(-0.05, 3.5))
    style.add_legend(figure, axes, columns=5)
    return figure


def plot_one_image(project: Path) -> Figure:
    """Plots a test image with the logits and probabilities of the project's linear model."""
    with paths.use_project(project):
        partition = Partition.load()
        weights = StudyResults.load(paths.study_folder("study")).require_delivered().weights()
    dataset, row = partition.dataset, partition.splits.test[TEST_IMAGE]
    pixels, label = dataset.inputs[row], dataset.labels[row]

    mean, deviation = weights["standardiser.mean"], weights["standardiser.deviation"]
    x = (pixels.flatten() / 255 - mean) / deviation
    logits = torch.tensor(weights["network.1.weight"] @ x + weights["network.1.bias"])
    probabilities = logits.softmax(0)
    print(f"mean {mean[0]:.3f}, deviation {deviation[0]:.3f}, label {dataset.classes[label]}")
    for name, logit, probability in zip(dataset.classes, logits, probabilities, strict=True):
        loss = -probability.log()
        print(f"{name:>10}: score {logit:5.2f}, probability {probability:.3f}, loss {loss:.3f}")

    figure = Figure((style.MAX_WIDTH, 2.9), layout="constrained")
    left, middle, right = figure.subplots(1, 3, width_ratios=(2, 3, 3))
    left.imshow(pixels[..., 0], cmap="gray")
    left.set_title(f"A {dataset.classes[label]}")
    left.set_axis_off()
    colours = [style.BLACK if index == label else "#BBBBBB" for index in range(len(logits))]
    panels = [(middle, "Scores", logits), (right, "Probabilities", probabilities)]
    for axes, title, values in panels:
        bars = axes.barh(dataset.classes, values, color=colours)
        axes.bar_label(bars, fmt="%.2f", size=8, padding=2)
        axes.set_title(title)
        axes.margins(x=0.22)
        axes.invert_yaxis()
    return figure


def main() -> None:
    IMAGES.mkdir(exist_ok=True)
    metadata = {"Date": None, "Creator": None}
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder) / "project"
        fitgap.study("fashion-mnist-sample", folder=project, weight_decay=0.03)
        with style.figure_style():
            plot_losses().savefig(IMAGES / "losses.svg", metadata=metadata)
            plot_one_image(project).savefig(IMAGES / "one-image.svg", metadata=metadata)


if __name__ == "__main__":
    main()
