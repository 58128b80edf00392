"""Forecasts made from a quarter and from half of the training images, against what came true."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.studies import trained
from fitgap.analysis.forecast import forecasts as forecast
from fitgap.analysis.mistakes import Mistakes
from fitgap.config import paths
from fitgap.config.params import DataConfig, SplitConfig
from fitgap.config.recipe import USUAL_ENCODER
from fitgap.data import sources
from fitgap.data.splitting import holdout_split

PARTS = (32, 16, 8, 4, 2, 1)
# As many as `cures: true` measures, the study's own included.
POINTS = 4
LINEAR = {"input_size": 32, "tolerance": 1e-3, "sweep": {"weight_decay": [0.003, 0.03, 0.3, 3]}}
CONVNET = {"model": "convnet", "channels": [8, 16], "input_size": 32, "learning_rate": 0.03}
CONVNET |= {"epochs": 8, "evaluate_every": 8, "sweep": {"weight_decay": [0.001, 0.01]}}
PROBE = {"features": USUAL_ENCODER, "encoder_size": 112, "sweep": LINEAR["sweep"]}

# Its name, its sizes, the validation mistakes at each, and the test errors.
Curve = tuple[str, list[int], list[Mistakes], list[float]]


def curves(root: Path, clothing: Path, cifar: Path) -> Iterator[Curve]:
    usual = {"linear": LINEAR, "convnet": CONVNET}
    longer = {"convnet": CONVNET | {"epochs": 20, "evaluate_every": 20, "batch_size": 32}}
    for title, data, models in (
        (
            "Clothing",
            DataConfig(source=str(clothing), image_size=112),
            usual | longer | {"probe": PROBE},
        ),
        ("MNIST", DataConfig(source="mnist"), usual),
        ("Fashion-MNIST", DataConfig(source="fashion-mnist"), usual),
        ("CIFAR-10", DataConfig(source=str(cifar)), usual),
    ):
        with paths.use_project(root):
            dataset = sources.read(data)
        sizes = [len(holdout_split(dataset, SplitConfig()).train) // part for part in PARTS]
        for name, keys in models.items():
            sweep = keys["sweep"] | {"train_size": sizes}
            winners = trained(
                root, dataset, keys | {"sweep": sweep}, SplitConfig()
            ).winners.values()
            validation = [one.validation.mistakes for one in winners]
            yield f"{title}, {name}", sizes, validation, [one.mean("test_error") for one in winners]


def show(measured: Iterator[Curve]) -> None:
    """It forecasts the validation error. The test images add luck of their own, and any shift."""
    held: dict[str, list[bool]] = {"validation": [], "test": []}
    misses: dict[str, list[float]] = {"validation": [], "test": []}
    for name, sizes, validation, test in measured:
        truths, told = {"validation": [one.error for one in validation], "test": test}, []
        for end in (POINTS, POINTS + 1):
            ahead = forecast(sizes[end - POINTS : end], validation[end - POINTS : end])
            for at, one in enumerate(ahead[: len(sizes) - end], end):
                for side, errors in truths.items():
                    held[side].append(one.low <= errors[at] <= one.high)
                    misses[side] += [abs(one.error - errors[at])] * (one.factor == 2)
                true = " and ".join(f"{errors[at]:.1%}" for errors in truths.values())
                told.append(f"{one.error:.1%} ({one.low:.1%} to {one.high:.1%}) for {true}")
        print(f"- {name}: {'; '.join(told)}", flush=True)
    for side, own in held.items():
        print(
            f"- The range held the {side} error in **{sum(own)} of {len(own)}**, target 8 in 10. "
            f"The median miss at twice the data was **{100 * statistics.median(misses[side]):.2f} "
            "points**, target under 1.5."
        )


def forecasts(root: Path, clothing: Path, cifar: Path) -> None:
    show(curves(root, clothing, cifar))
