"""The split stage, with its search for siblings, against that of the first release."""

from pathlib import Path

import numpy as np

from benchmarks import work
from benchmarks.commands import FIRST_RELEASE, released
from benchmarks.timing import Timing, show, timed
from fitgap.data import images, sources
from fitgap.settings.params import Data

# Images, and their side.
SIZES = ((50_000, 28), (50_000, 64), (500_000, 28))


def _write(path: Path, count: int, side: int) -> None:
    """Fashion-MNIST, moved sideways a pixel further on each pass."""
    fashion = sources.read(Data(source="fashion-mnist"))
    passes = range(-(-count // len(fashion)))
    pixels = np.concatenate([np.roll(fashion.inputs, shift, axis=2) for shift in passes])[:count]
    labels = np.resize(fashion.labels, count)
    np.savez(path, x_train=images.resize_all(pixels, side), y_train=labels)


def splits(root: Path, repeats: int) -> None:
    packages = {"now": Path(__file__).parents[1] / "pipeline", FIRST_RELEASE: released(root)}

    def stage(name: str, version: str, folder: Path) -> Timing:
        return timed("env", f"PYTHONPATH={packages[version]}", "fitgap", "stage", name, cwd=folder)

    for count, side in SIZES:
        _write(source := root / f"{count}-{side}.npz", count, side)
        folders = {name: root / f"{source.stem}-{name}" for name in packages}
        for name, folder in folders.items():
            stage("download", name, work.make_project(folder, {}, str(source)))
        rounds = [[stage("split", *one) for one in folders.items()] for _ in range(repeats)]
        sides = dict(zip(folders, zip(*rounds, strict=True), strict=True))
        show(f"split, {count:,} images of {side} pixels", sides, "2x at most")
