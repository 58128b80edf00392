"""A folder of images: CLASS/, or the same under train/ with test/ and validation/."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fitgap.data.dataset import TEST, TRAIN, VALIDATION, Dataset, check_classes
from fitgap.data.identity import identity
from fitgap.data.sources import images
from fitgap.errors import UserError, listing
from fitgap.params import Data
from fitgap.progress import progress

SIDE_FOLDERS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
LARGEST_KEPT_SIDE = 64


class ImageFile(NamedTuple):
    name: str
    label: str
    side: int


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_clutter(path.name))


def _image_names(folder: Path, root: Path) -> list[str]:
    paths = (path.relative_to(root) for path in folder.rglob("*"))
    return sorted(
        path.as_posix()
        for path in paths
        if path.suffix.lower() in images.SUFFIXES and not any(map(_is_clutter, path.parts))
    )


def _side_folders(root: Path, wanted: Sequence[str] | None) -> dict[Path, int]:
    folders = _subfolders(root)
    sides = {path: SIDE_FOLDERS[path.name.lower()] for path in folders if _is_side(path)}
    # Among classes such as bus, car and train, train/ holds images where a side holds folders.
    if not any(side == TRAIN and _subfolders(path) for path, side in sides.items()):
        doubtful = [path.name for path in folders if not wanted and _looks_like_a_side(path)]
        if doubtful:
            raise UserError(
                f"data.source: {listing(doubtful)} in {root.name} could be a class or a side of a "
                "split. Lay sides out as train/CLASS/ and test/CLASS/, or name the classes in "
                "data.classes."
            )
        return {root: TRAIN}
    others = [path.name for path in folders if path not in sides and _image_names(path, root)]
    if others:
        raise UserError(
            f"data.source: beside train/, {root.name} holds images in {listing(others)}. "
            "Rename to test or validation, or move out."
        )
    return sides


def _is_side(folder: Path) -> bool:
    return folder.name.lower() in SIDE_FOLDERS


def _looks_like_a_side(folder: Path) -> bool:
    """Such as test/ beside cat/ and dog/, or seg_train/ with folders in it."""
    if _subfolders(folder):
        return not SIDE_FOLDERS.keys().isdisjoint(re.split("[^a-z]", folder.name.lower()))
    return _is_side(folder) and SIDE_FOLDERS[folder.name.lower()] != TRAIN


def scan(root: Path, wanted: Sequence[str] | None) -> list[ImageFile]:
    files, classes = [], set()
    for side_folder, side in _side_folders(root, wanted).items():
        found = []
        for folder in _subfolders(side_folder):
            classes.add(folder.name)
            if wanted is None or folder.name in wanted:
                found += [ImageFile(name, folder.name, side) for name in _image_names(folder, root)]
        if side != TRAIN and not any(_subfolders(side_folder)):
            raise UserError(
                f"data.source: {side_folder.name}/ has no class folders. Put its images in "
                f"{side_folder.name}/CLASS/, or move it out."
            )
        files += found
    check_classes(wanted or (), sorted(classes))
    if len(classes) < 2:
        raise UserError(
            f"data.source: {root.name} needs a folder for each of two classes or more, as in "
            f"train/cat/ and train/dog/. It has {listing(classes) or 'none'}."
        )
    empty = set(wanted or classes) - {file.label for file in files}
    if empty:
        raise UserError(
            f"data.source: there are no images of {listing(sorted(empty))}. "
            "Add some, or remove the folder."
        )
    return files


def _numbers_by_value(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def read(root: Path, data: Data) -> Dataset:
    files = scan(root, data.classes)
    classes = list(data.classes or sorted({file.label for file in files}, key=_numbers_by_value))
    numbers = {name: number for number, name in enumerate(classes)}
    inputs, identities = _decode_all(root, [file.name for file in files], data.image_size)
    return Dataset(
        title=root.name,
        classes=classes,
        inputs=inputs,
        labels=np.array([numbers[file.label] for file in files], np.int64),
        identities=identities,
        given=np.array([file.side for file in files], np.int8),
        names=[file.name for file in files],
    )


def _decode_all(root: Path, names: list[str], size: int | None) -> tuple[np.ndarray, np.ndarray]:
    side = size or LARGEST_KEPT_SIDE
    decoded, identities, unreadable = [], [], []
    with progress("Decoding", len(names), "images") as advance:
        for done, name in enumerate(names, 1):
            try:
                pixels = images.decode(root / name)
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
                unreadable.append(name)
                continue
            identities.append(identity(pixels))
            # Small images wait, since they keep their size if all turn out to share it.
            small = size is None and max(pixels.shape[:2]) <= side
            decoded.append(pixels if small else images.resize(pixels, side))
            advance(done)
    if unreadable:
        raise UserError(
            f"These files in {root.name} cannot be read as images. Mend or remove them:\n  "
            + "\n  ".join(unreadable)
        )
    if len({pixels.shape[:2] for pixels in decoded}) > 1:
        decoded = [images.resize(pixels, side) for pixels in decoded]
    # Grey images beside colour ones are repeated across the channels.
    shape = max(pixels.shape for pixels in decoded)
    inputs = np.stack([np.broadcast_to(pixels, shape) for pixels in decoded])
    return inputs, np.array(identities, np.uint64)
