"""Draw the two figures of docs/objective.md with fitgap's own losses and solver."""

import tempfile
from pathlib import Path

import torch
from fitgap.training.runner import Runner
from matplotlib.figure import Figure

from fitgap.config.params import DataConfig, SplitConfig
from fitgap.config.parsing import parse_study
from fitgap.data import sources, splitting
from fitgap.models.objective import LOSSES
from fitgap.reporting.figures import style
from fitgap.reporting.figures.weights import OTHER_LINES
from fitgap.training.plan import Planner

IMAGES = Path(__file__).parents[1] / "docs/images"
TEST_IMAGE = 4


def losses() -> Figure:
    figure, axes = style.chart("Losses against the margin", (6.4, 3.6))
    margins = torch.linspace(-2, 3, 201)
    axes.fill_between([-2, 0], 1, color="#E4E4E4", label="0-1 error")
    names = ("logistic", "hinge", "squared_hinge", "squared")
    for name, (colour, _), dashes in zip(names, OTHER_LINES, ("-", "--", "-.", ":"), strict=True):
        heights = LOSSES[name](margins[:, None], torch.ones(1))
        axes.plot(margins, heights, dashes, color=colour, label=name)
    axes.set(xlabel="margin: label × score", ylabel="loss", xlim=(-2, 3), ylim=(-0.05, 3.5))
    style.legend(figure, axes, columns=5)
    return figure


def one_image() -> Figure:
    dataset = sources.read(DataConfig(source="fashion-mnist-sample"))
    splits = splitting.holdout_split(dataset, SplitConfig())
    planner = Planner(parse_study("linear", {"weight_decay": 0.03}), dataset, splits, SplitConfig())
    with tempfile.TemporaryDirectory() as folder:
        stored = Runner(planner, Path(folder), "cpu").run().results[0].weights()
    row = splits.test[TEST_IMAGE]
    pixels, label = dataset.inputs[row], dataset.labels[row]
    mean, deviation = stored["standardiser.mean"], stored["standardiser.deviation"]
    x = (pixels.flatten() / 255 - mean) / deviation
    scores = torch.tensor(stored["network.1.weight"] @ x + stored["network.1.bias"])
    shares = scores.softmax(0)
    print(f"mean {mean[0]:.3f}, deviation {deviation[0]:.3f}, label {dataset.classes[label]}")
    for name, score, share in zip(dataset.classes, scores, shares, strict=True):
        print(f"{name:>10}: score {score:5.2f}, probability {share:.3f}, loss {-share.log():.3f}")

    figure = Figure((style.WIDE, 2.9), layout="constrained")
    picture, left, right = figure.subplots(1, 3, width_ratios=(2, 3, 3))
    picture.imshow(pixels[..., 0], cmap="gray")
    picture.set_title(f"A {dataset.classes[label]}")
    picture.set_axis_off()
    colours = [style.INK if at == label else "#BBBBBB" for at in range(len(scores))]
    for axes, values, title in ((left, scores, "Scores"), (right, shares, "Probabilities")):
        bars = axes.barh(dataset.classes, values, color=colours)
        axes.bar_label(bars, fmt="%.2f", size=8, padding=2)
        axes.set_title(title)
        axes.margins(x=0.22)
        axes.invert_yaxis()
    return figure


if __name__ == "__main__":
    IMAGES.mkdir(exist_ok=True)
    with style.house_style():
        for name, draw in (("losses", losses), ("one-image", one_image)):
            draw().savefig(IMAGES / f"{name}.svg", metadata={"Date": None, "Creator": None})
