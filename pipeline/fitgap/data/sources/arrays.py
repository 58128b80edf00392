"""Images that come as arrays: an .npz file, or a folder of IDX files."""

import gzip
import math
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from fitgap.data import images
from fitgap.data.dataset import SPLITS, TEST, TRAIN
from fitgap.data.images import channels_last
from fitgap.data.sources import archive
from fitgap.data.sources.collection import SIDE_WORDS, Collection, Entry, normal
from fitgap.errors import UserError, join_names

IDX_NAME = re.compile(r"[^.].*[-._]idx\d[-._]ubyte(\.gz)?", re.IGNORECASE)
PART_WORDS = {"x": "images", "images": "images", "y": "labels", "labels": "labels"}

# The name and content of each side's images and labels.
Parts = dict[tuple[int, str], tuple[str, np.ndarray]]


def _place(name: str) -> tuple[int, str] | None:
    """Reads names such as x_train, val_labels and t10k-images-idx3-ubyte."""
    words = re.split(r"[-._]", name.lower())
    side = next((SIDE_WORDS[word] for word in words if word in SIDE_WORDS), TRAIN)
    part = next((PART_WORDS[word] for word in words if word in PART_WORDS), None)
    return (TEST if "t10k" in words else side, part) if part else None


def idx_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if IDX_NAME.fullmatch(path.name))


def read_idx(path: Path) -> np.ndarray:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            *kind, dimensions = file.read(4)
            shape = np.frombuffer(file.read(4 * dimensions), ">u4").tolist()
            if kind != [0, 0, 8] or math.prod(shape) > archive.MOST_BYTES:
                raise ValueError
            return np.frombuffer(file.read(), np.uint8).reshape(shape)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error):
        raise UserError(f"data.source: {path.name} is not a whole IDX file of bytes.") from None


def collect_idx(folder: Path) -> Collection:
    return collect({path.name: read_idx(path) for path in idx_files(folder)})


def collect_npz(path: Path) -> Collection:
    try:
        with zipfile.ZipFile(path) as zipped:
            infos = zipped.infolist()
        archive.check_size(path, len(infos), sum(info.file_size for info in infos))
        with np.load(path, allow_pickle=False) as stored:
            return collect({key: stored[key] if _place(key) else np.empty(0) for key in stored})
    except (*archive.DAMAGE, ValueError) as error:
        raise UserError(
            f"data.source: {path.name} cannot be read as arrays of numbers: {error}. "
            "Save it again with numpy.savez."
        ) from None


def _parts(arrays: dict[str, np.ndarray]) -> Parts:
    parts: Parts = {}
    for name, array in arrays.items():
        if place := _place(name):
            other, content = parts.setdefault(place, (name, array))
            # An IDX file often lies beside its own .gz.
            if content is not array and not np.array_equal(content, array):
                raise UserError(
                    f"data.source: {other} and {name} could be the same part. Keep one."
                )
    for side in sorted({TRAIN, *(side for side, _ in parts)}):
        for part in ("images", "labels"):
            if (side, part) not in parts:
                raise UserError(
                    f"data.source: there are no {SPLITS[side]} {part} among {join_names(arrays)}. Use "
                    "names such as x_train and y_train, or train_images and train_labels."
                )
    return parts


def stack_of(name: str, array: np.ndarray) -> np.ndarray:
    if (stack := channels_last(array)) is None:
        raise UserError(
            f"data.source: {name} holds {array.dtype} of shape {array.shape}. It should hold "
            "numbers shaped (images, height, width), with or without 1, 3 or 4 channels."
        )
    return stack


def label_names(name: str, array: np.ndarray, count: int) -> list[str]:
    one_hot = array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all()
    if one_hot and (array.sum(1) == 1).all():
        array = array.argmax(1)
    if array.shape not in ((count,), (count, 1)):
        raise UserError(
            f"data.source: {name} has the shape {array.shape}. It should give exactly one class "
            f"for each of {count:,} images."
        )
    if array.dtype.kind == "f":
        if not (np.isfinite(array) & (array == array.round())).all():
            raise UserError(f"data.source: {name} should hold whole numbers or names.")
        array = array.astype(np.int64)
    return [normal(label) for label in array.ravel().astype(str).tolist()]


def collect(arrays: dict[str, np.ndarray]) -> Collection:
    parts = _parts(arrays)
    splits = sorted({side for side, _ in parts})
    stacks = {SPLITS[side]: stack_of(*parts[side, "images"]) for side in splits}

    def pixels(name: str) -> np.ndarray:
        side, row = name.split()
        return images.from_array(stacks[side][int(row)])

    entries = [
        Entry(f"{SPLITS[side]} {row}", label, side)
        for side in splits
        for row, label in enumerate(label_names(*parts[side, "labels"], len(stacks[SPLITS[side]])))
    ]
    return Collection(entries, pixels)
