"""Public data sets with published results, as sources for fitgap.

Each function takes the folder of the data set's repository and a folder to write into.
"""

import csv
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import work
from fitgap.utils.escaping import write_csv

COFFEE_CLASSES = ("healthy", "miner", "rust", "phoma", "cercospora")


def clothing(folder: Path, root: Path) -> Path:
    return folder


def tiles(folder: Path, root: Path) -> Path:
    return work.write_tile_manifest(folder, root / "tiles.csv")


def coffee(folder: Path, root: Path) -> Path:
    """The leaves with one predominant stress, as in the paper."""
    dataset = folder / "classification/dataset"
    with (dataset / "dataset.csv").open(newline="") as file:
        stresses = {row["id"]: int(row["predominant_stress"]) for row in csv.DictReader(file)}
    rows = [
        {"path": dataset / f"leaf/{name}.jpg", "label": COFFEE_CLASSES[stress]}
        for name, stress in stresses.items()
        if stress < len(COFFEE_CLASSES)
    ]
    write_csv(root / "coffee.csv", ["path", "label"], rows)
    return root / "coffee.csv"


def read_solar_cells(folder: Path) -> list[dict[str, str]]:
    """Returns the rows of the published table, in its order, with two classes."""
    table = next(folder.rglob("labels.csv"))
    return [
        {"path": str(table.parent / path), "label": "defective" if float(chance) > 0.5 else "ok"}
        for path, chance, _ in map(str.split, table.read_text().splitlines())
    ]


def solar(folder: Path, root: Path) -> Path:
    write_csv(root / "solar.csv", ["path", "label"], read_solar_cells(folder))
    return root / "solar.csv"


def sperm(folder: Path, root: Path) -> Path:
    """The 64-pixel images of all three published splits, labelled by the head's shape."""
    for split in ("train", "valid", "test"):
        images = np.load(folder / f"mhsma/x_64_{split}.npy")
        labels = np.load(folder / f"mhsma/y_head_{split}.npy")
        for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
            path = root / "sperm" / ("abnormal" if label else "normal") / f"{split[:2]}{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    return root / "sperm"


SOURCES: dict[str, Callable[[Path, Path], Path]] = {
    source.__name__: source for source in (clothing, tiles, coffee, solar, sperm)
}
