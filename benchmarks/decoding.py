"""From photos to features: decoding, the encoder, and what a few more photos cost."""

import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import work
from benchmarks.timing import Timing, show, timed, timed_module
from fitgap.config import paths
from fitgap.config.params import DataConfig
from fitgap.config.recipe import USUAL_ENCODER
from fitgap.data import sources

PHOTOS, SIZE, SIDE = 48, (4000, 3000), 224
ENCODED, ENCODER_SIDE = 512, 112


def _clocked(job: Callable[..., Any], *arguments: Any) -> tuple[Timing, Any]:
    start = time.perf_counter()
    made = job(*arguments)
    return Timing(time.perf_counter() - start, 0), made


def jpegs(root: Path, clothing: Path) -> None:
    """Enlarged photos, with a sensor's noise so that the files weigh what a phone's do."""
    noise = np.random.default_rng(0).normal(0, 4, (*SIZE[::-1], 1)).astype(np.int16)
    for number, photo in enumerate(sorted(clothing.glob("test/*/*.jpg"))[:PHOTOS]):
        pixels = (np.asarray(Image.open(photo).resize(SIZE)) + noise).clip(0, 255).astype(np.uint8)
        (folder := root / f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.jpg", quality=90)
    files = {path.relative_to(root / "photos").as_posix(): path for path in root.rglob("*.jpg")}

    def plain() -> dict[str, np.ndarray]:
        return {at: np.asarray(Image.open(one).resize((SIDE, SIDE))) for at, one in files.items()}

    theirs, ours = [], []
    for number in range(3):
        theirs.append((peer := _clocked(plain))[0])
        (project := root / str(number)).mkdir()
        with paths.use_project(project):
            timing, dataset = _clocked(
                sources.read, DataConfig(source="../photos", image_size=SIDE)
            )
        ours.append(timing)
    megabytes = np.mean([path.stat().st_size for path in files.values()]) / 1e6
    show(f"{PHOTOS} JPEGs of {megabytes:.1f} MB", {"Pillow": theirs, "fitgap": ours}, "6x")
    apart = abs(dataset.inputs - np.array([peer[1][name] for name in dataset.names], float))
    print(f"  Pixels differ by {apart.mean():.2f} of 255 on average.")


def encoder(root: Path, clothing: Path) -> None:
    for number, photo in enumerate(sorted(clothing.glob("train/*/*.jpg"))[:ENCODED]):
        (root / f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, root / f"photos/{number % 2}")
    arguments, theirs, ours = ("photos", USUAL_ENCODER, ENCODER_SIDE), [], []
    for _ in range(2):
        theirs.append(timed_module("benchmarks.peers.features", *arguments, cwd=root))
        shutil.rmtree(root / ".fitgap", ignore_errors=True)
        ours.append(timed_module("benchmarks.ours.features", *arguments, cwd=root))
    show(f"Features of {ENCODED} photos", {"timm": theirs, "fitgap": ours}, "1.3x")
    apart = abs(np.load(root / "ours.npy") - np.load(root / "theirs.npy")).max()
    print(f"  Features differ by at most {apart:.1g}.")


def more_photos(root: Path, clothing: Path) -> None:
    photos = shutil.copytree(clothing, root / "photos")
    (later := root / "later").mkdir()
    held = {path: path.rename(later / path.name) for path in sorted(photos.rglob("*.jpg"))[::100]}
    project = work.make_project(root / "project", {})
    study = {"features": USUAL_ENCODER, "encoder_size": ENCODER_SIDE, "weight_decay": 10}
    params = {"data": {"source": str(photos)}, "studies": {"study": study}}
    (project / paths.PARAMS).write_text(json.dumps(params))

    def to_the_end_of_features() -> Timing:
        start = time.time()
        timed("dvc", "repro", "train@study", cwd=project)
        parts = (project / ".fitgap/features").iterdir()
        return Timing(max(path.stat().st_mtime for path in parts) - start, 0)

    first = to_the_end_of_features()
    for place, path in held.items():
        path.rename(place)
    splits = {"the first run": [first], f"{len(held)} more": [to_the_end_of_features()]}
    show("1% more photos", splits, "10x")
