"""How many foreign images a model flags as unknown, and what `fitgap predict` costs."""

import csv
import json
import resource
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import fitgap
from benchmarks.timing import Timing, time_command
from fitgap.config import paths
from fitgap.config.parsing import load_params
from fitgap.config.recipe import DEFAULT_ENCODER
from fitgap.data.partition import Partition
from fitgap.models.features import build_extractor
from fitgap.results import StudyResults
from fitgap.stages import download, split, train
from fitgap.utils.formatting import percent

ENCODER = {"features": DEFAULT_ENCODER, "encoder_size": 112, "weight_decay": 1, "refit": True}
PIXELS = {"input_size": 32, "weight_decay": 1, "refit": True}
IMAGES_PER_SET, TEST_SHARE = 400, 0.4
FOREIGN_IMAGES_PER_SET = 20
FEW_PHOTOS, MANY_PHOTOS = 400, 2000

# An image's file or pixels, and its label.
Example = tuple[Path | np.ndarray, object]


def unknown_images(
    root: Path, clothing: Path, tiles: Path, solar: Path, coffee: Path, sperm: Path, pacs: Path
) -> None:
    """Trains on each set, and asks about its test images, the other sets and empty frames."""
    cells, leaves = solar / "src/elpv_dataset/data", coffee / "classification/dataset"
    cell_rows = map(str.split, (cells / "labels.csv").read_text().splitlines())
    leaf_rows = csv.DictReader((leaves / "dataset.csv").read_text().splitlines())
    heads = (np.load(sperm / f"mhsma/{name}_train.npy") for name in ("x_64", "y_head"))
    sets: dict[str, list[Example]] = {
        "clothing": _in_class_folders(clothing, "train/*/*.jpg"),
        "tiles": _in_class_folders(tiles, "*/Imgs/*.jpg", depth=2),
        "solar": [(cells / path, float(defect) > 0.5) for path, defect, _ in cell_rows],
        "coffee": [
            (leaves / f"leaf/{row['id']}.jpg", row["predominant_stress"])
            for row in leaf_rows
            if int(row["predominant_stress"]) < 5
        ],
        "sperm": list(zip(*heads, strict=True)),
        "pacs": _in_class_folders(pacs, "PACS/photo/*/*"),
    }
    files = {
        name: _write_sample(examples, root / name / "photos") for name, examples in sets.items()
    }
    rng = np.random.default_rng(0)
    frames = [np.full((224, 224, 3), level, np.uint8) for level in (0, 64, 128, 192, 255)]
    frames += list(rng.integers(256, size=(5, 224, 224, 3), dtype=np.uint8))

    print(
        "| Trained on | Study | Own test images | Other sets | Frames |",
        "| --- " * 5 + "|",
        sep="\n",
    )
    for name in sets:
        project = root / name
        test = _train(project, {"encoder": ENCODER, "pixels": PIXELS})
        foreign = [path for other in sets if other != name for path in files[other]]
        for study in ("encoder", "pixels"):
            model = fitgap.load(project, study)
            flags = [model.predict(images).unknown for images in (test, foreign, frames)]
            counts = " | ".join(f"{flag.sum()} of {len(flag)}" for flag in flags)
            print(f"| {name} | {study} | {counts} |", flush=True)


def _in_class_folders(folder: Path, pattern: str, depth: int = 1) -> list[Example]:
    return [(path, path.parents[depth - 1].name) for path in sorted(folder.glob(pattern))]


def _write_sample(examples: list[Example], folder: Path) -> list[Path]:
    """Writes a random sample, in its order, into class folders. Returns a few of its files."""
    files = []
    for number in np.random.default_rng(0).permutation(len(examples))[:IMAGES_PER_SET]:
        image, label = examples[number]
        path = folder / str(label) / f"{number:05}{getattr(image, 'suffix', '.png')}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(image, Path):
            shutil.copy(image, path)
        else:
            Image.fromarray(image).save(path)
        files.append(path)
    return files[:FOREIGN_IMAGES_PER_SET]


def _train(project: Path, studies: dict[str, Any]) -> list[Path]:
    """Trains on the project's photos/, without a report, and returns the test images' files."""
    tree = {"data": {"source": "photos"}, "split": {"test": TEST_SHARE}, "studies": studies}
    (project / paths.PARAMS).write_text(json.dumps(tree))
    params = load_params(project / paths.PARAMS)
    with paths.use_project(project):
        download.run(params)
        split.run(params)
        for name in studies:
            train.run(params, name, tracked=False)
        partition = Partition.load()
    return [project / "photos" / partition.dataset.names[row] for row in partition.splits.test]


def predict_speed(root: Path, clothing: Path) -> None:
    """Compares the whole command with the encoder alone on decoded images, by CPU time."""
    examples = _in_class_folders(clothing, "train/*/*.jpg")
    _write_sample(examples[:: len(examples) // 60], root / "photos")
    _train(root, {"encoder": ENCODER})
    model = StudyResults.load(root / "models/encoder")
    trial = model.require_delivered().trial
    encode = build_extractor(trial.recipe, "cpu", bfloat16=trial.encoded_in_bfloat16)
    decoded = np.random.default_rng(0).integers(256, size=(FEW_PHOTOS, *model.input_shape))
    decoded = decoded.astype(np.uint8)
    # The first call loads the weights.
    encode(decoded[:8])
    start = time.process_time()
    encode(decoded)
    encoder_seconds = (time.process_time() - start) / FEW_PHOTOS

    few, many = (_time_predict(root, examples[:count]) for count in (FEW_PHOTOS, MANY_PHOTOS))
    per_photo = (many.seconds - few.seconds) / (MANY_PHOTOS - FEW_PHOTOS)
    print(
        f"- {MANY_PHOTOS:,} photos: **{percent(encoder_seconds * MANY_PHOTOS / many.seconds)}** of "
        f"the encoder's speed, or {percent(encoder_seconds / per_photo)} without the start. "
        f"{many.seconds:.1f} s of CPU, against {encoder_seconds * MANY_PHOTOS:.1f} s.\n"
        f"- Peak memory: {few.peak_bytes / 1e9:.2f} GB for {FEW_PHOTOS} photos, and "
        f"{many.peak_bytes / 1e9:.2f} GB for {MANY_PHOTOS:,}."
    )


def _time_predict(project: Path, examples: list[Example]) -> Timing:
    def cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start = cpu_seconds()
    timing = time_command("fitgap", "predict", *(path for path, _ in examples), cwd=project)
    return Timing(cpu_seconds() - start, timing.peak_bytes)
