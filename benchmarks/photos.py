"""Speed and accuracy on real photos: decoding, the encoder, and `fitgap fit` beside fastai."""

import json
import shutil
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import work
from benchmarks.timing import Timing, format_cost, print_comparison, time_command, time_module
from fitgap.config import paths
from fitgap.config.params import DataConfig
from fitgap.config.recipe import DEFAULT_ENCODER
from fitgap.data import sources
from fitgap.utils.files import read_json
from fitgap.utils.formatting import percent

NUM_JPEGS = 48
JPEG_WIDTH, JPEG_HEIGHT = 4000, 3000
DECODED_SIZE = 224
NUM_ENCODED = 512
FEW_PHOTOS_PER_CLASS = 30
FASTAI_NETWORK = "resnet18.tv_in1k"


def jpegs(root: Path, clothing: Path) -> None:
    """Compares the decoding of large JPEGs with Pillow's open and resize."""
    files = _write_large_jpegs(clothing, root / "photos")
    peer, ours = [], []
    for repeat in range(3):
        start = time.perf_counter()
        peer_pixels = {
            name: np.asarray(Image.open(path).resize((DECODED_SIZE, DECODED_SIZE)))
            for name, path in files.items()
        }
        peer.append(Timing(time.perf_counter() - start))

        # A new project has no cache of decoded images.
        project = root / str(repeat)
        project.mkdir()
        with paths.use_project(project):
            start = time.perf_counter()
            dataset = sources.read(DataConfig(source="../photos", image_size=DECODED_SIZE))
            ours.append(Timing(time.perf_counter() - start))

    megabytes = np.mean([path.stat().st_size for path in files.values()]) / 1e6
    print_comparison(f"{NUM_JPEGS} JPEGs of {megabytes:.1f} MB", {"Pillow": peer, "fitgap": ours})
    expected = np.array([peer_pixels[name] for name in dataset.names], float)
    print(f"  Pixels differ by {abs(dataset.inputs - expected).mean():.2f} of 255 on average.")


def _write_large_jpegs(clothing: Path, folder: Path) -> dict[str, Path]:
    """Writes enlarged photos in two classes, and returns their paths by name."""
    # Sensor noise makes the files as large as a phone's.
    noise = np.random.default_rng(0).normal(0, 4, (JPEG_HEIGHT, JPEG_WIDTH, 1)).astype(np.int16)
    files = {}
    for number, photo in enumerate(sorted(clothing.glob("test/*/*.jpg"))[:NUM_JPEGS]):
        enlarged = np.asarray(Image.open(photo).resize((JPEG_WIDTH, JPEG_HEIGHT)))
        name = f"{number % 2}/{number}.jpg"
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((enlarged + noise).clip(0, 255).astype(np.uint8)).save(path, quality=90)
        files[name] = path
    return files


def encoder(root: Path, clothing: Path) -> None:
    """Compares the way from files to an encoder's features with timm and a DataLoader."""
    for number, photo in enumerate(sorted(clothing.glob("train/*/*.jpg"))[:NUM_ENCODED]):
        class_folder = root / f"photos/{number % 2}"
        class_folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, class_folder)
    arguments = ("photos", DEFAULT_ENCODER, work.ENCODER_SIZE)
    peer, ours = [], []
    for _ in range(2):
        peer.append(time_module("benchmarks.peers.features", *arguments, cwd=root))
        shutil.rmtree(root / ".fitgap", ignore_errors=True)
        ours.append(time_module("benchmarks.ours.features", *arguments, cwd=root))
    print_comparison(f"Features of {NUM_ENCODED} photos", {"timm": peer, "fitgap": ours})
    difference = abs(np.load(root / "ours.npy") - np.load(root / "peer.npy")).max()
    print(f"  Features differ by at most {difference:.1g}.")


def more_photos(root: Path, clothing: Path) -> None:
    """Compares a first run with one after 1% more photos, until the features are computed."""
    photos = shutil.copytree(clothing, root / "photos")
    later = root / "later"
    later.mkdir()
    held_back = sorted(photos.rglob("*.jpg"))[::100]
    for path in held_back:
        path.rename(later / path.name)
    project = work.make_project(root / "project", {})
    study = {"features": DEFAULT_ENCODER, "encoder_size": work.ENCODER_SIZE, "weight_decay": 10}
    params = {"data": {"source": str(photos)}, "studies": {"study": study}}
    (project / paths.PARAMS).write_text(json.dumps(params))

    first = _time_until_features(project)
    for path in held_back:
        (later / path.name).rename(path)
    second = _time_until_features(project)
    print_comparison(
        "1% more photos", {"the first run": [first], f"{len(held_back)} more": [second]}
    )


def _time_until_features(project: Path) -> Timing:
    """Trains the study, and returns the time until the feature cache was last written."""
    start = time.time()
    time_command("dvc", "repro", "train@study", cwd=project)
    last_write = max(path.stat().st_mtime for path in (project / ".fitgap/features").iterdir())
    return Timing(last_write - start)


def fit_clothing(root: Path, clothing: Path) -> None:
    """Compares `fitgap fit` with fastai's tutorial."""
    ours = _time_fit("Clothing", clothing, root / "clothing")
    peer = time_module("benchmarks.peers.fastai_recipe", clothing, FASTAI_NETWORK, cwd=root)
    title = f"fastai, with a test error of {percent(peer.output['error'])}, over fit"
    print_comparison(title, {"fastai": [peer], "fit": [ours]})


def fit_tiles(root: Path, tiles: Path) -> None:
    """Runs `fitgap fit` on the magnetic tiles, without and with their groups."""
    _time_fit("Tiles, as published", tiles, root / "tiles")
    # The images are the same, so their features need not be computed again.
    shutil.copytree(root / "tiles/.fitgap/features", root / "grouped/.fitgap/features")
    manifest = work.write_tile_manifest(tiles, root / "tiles.csv")
    _time_fit("Tiles, with the 214 groups", manifest, root / "grouped")


def estimate(root: Path, clothing: Path) -> None:
    """Compares the time that `fitgap fit` expects to take with the time that it then takes."""
    few = root / "few"
    for folder in (clothing / "train").iterdir():
        (few / folder.name).mkdir(parents=True)
        for path in sorted(folder.iterdir())[:FEW_PHOTOS_PER_CLASS]:
            shutil.copy(path, few / folder.name)
    for title, source in (("A few photos, in nested folds", few), ("All the photos", clothing)):
        project = root / f"{source.name}-study"
        timing = time_module("benchmarks.ours.fit", source, project, cwd=root)
        expected = timing.output["expected_seconds"]
        print(
            f"- {title}: **{expected / timing.seconds:.2f}** times the real time. "
            f"{expected:.0f} s expected, {timing.seconds:.0f} s taken",
            flush=True,
        )


def _time_fit(title: str, source: Path, project: Path) -> Timing:
    """Runs `fitgap fit` with no options, and prints the results that a user would read."""
    timing = time_command("fitgap", "fit", source, "--into", project, cwd=project.parent)
    summary = read_json(project / "reports/summary.json")
    metrics = read_json(project / "reports/metrics.json")
    best = metrics[summary["study"]]
    claims = ", ".join(f"{name} {percent(row['claimed_error'])}" for name, row in metrics.items())
    print(
        f"- {title}: {summary['metric']} **{percent(summary['error'])}** "
        f"({percent(summary['error_low'])} to {percent(summary['error_high'])}). "
        f"{claims}. Calibration error {best['calibration_error']:.3f}, from "
        f"{best['calibration_error_before']:.3f}. {format_cost([timing])}",
        flush=True,
    )
    return timing
