"""How time and memory grow with ten times the images, and ten times the trials."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import work
from benchmarks.timing import Timing, cost, show, timed_module
from fitgap.config.params import DataConfig
from fitgap.data import sources

IMAGES, TRIALS = 4_500, 4
STUDIES = {
    "linear by SGD": work.LINEAR,
    "linear, solved": work.SOLVED,
    "convnet": work.CONVNET | {"epochs": 3},
}
FOLDER_SIZES = (50_000, 500_000)
FOLDER_STUDY = work.LINEAR | {"epochs": 2, "sweep": {"weight_decay": [1e-3, 0.1]}}


def sweeps(root: Path, repeats: int) -> None:
    folder = work.ready_to_train(root / "project", work.LINEAR, "fashion-mnist")
    data = dict(np.load(folder / "data.npz"))

    def run(study: work.Study, images: int, trials: int) -> list[Timing]:
        sweep = {"weight_decay": np.geomspace(1, 1e-2, trials).tolist()}
        (folder / "study.json").write_text(json.dumps(study | {"sweep": sweep}))
        np.savez(folder / "data.npz", **data | {"train": data["train"][:images]})
        return [timed_module("benchmarks.ours.stack", "train", cwd=folder) for _ in range(repeats)]

    for name, study in STUDIES.items():
        base = {f"{TRIALS} trials on {IMAGES:,}": run(study, IMAGES, TRIALS)}
        show(name, {"10x the images": run(study, 10 * IMAGES, TRIALS)} | base, "about 10x at most")
        show(name, {"10x the trials": run(study, IMAGES, 10 * TRIALS)} | base, "about 10x at most")


def _write_images(folder: Path, count: int) -> int:
    """Fashion-MNIST, moved sideways a pixel further on each pass. Returns the pixels' bytes."""
    fashion = sources.read(DataConfig(source="fashion-mnist"))
    for name in fashion.classes:
        (folder / name).mkdir(parents=True)
    for number in range(count):
        shift, row = divmod(number, len(fashion))
        image = Image.fromarray(np.roll(fashion.inputs[row, ..., 0], shift, axis=1))
        image.save(
            folder / fashion.classes[fashion.labels[row]] / f"{number}.png", compress_level=1
        )
    return count * fashion.inputs[0].nbytes


def folders(root: Path, _: int) -> None:
    """Every stage once, on a folder of PNG files."""
    for count in FOLDER_SIZES:
        images = root / f"images-{count}"
        packed = _write_images(images, count)
        folder = work.make_project(root / f"project-{count}", FOLDER_STUDY, str(images))
        print(f"- {count:,} images, {packed / 1e9:.2f} GB of pixels")
        for name in ("source", "download", "split", "train", "report", "track"):
            print(f"  - {name}: {cost([work.stage(name, folder)])}", flush=True)
