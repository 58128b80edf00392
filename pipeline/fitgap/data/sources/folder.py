"""A folder of images: CLASS/, or the same under train/ with test/ and validation/."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fitgap.data import images
from fitgap.data.dataset import TRAIN
from fitgap.data.sources.collection import SIDE_WORDS, Collection, Entry, normal
from fitgap.errors import UserError, listing

CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in CLUTTER


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_clutter(path.name))


def _refuse(error: OSError) -> None:
    raise error


def _files(folder: Path) -> Iterator[str]:
    """Paths from this folder, as text: half a million Path objects would be slow."""
    for parent, _, names in os.walk(folder, onerror=_refuse, followlinks=True):
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        yield from (prefix + name for name in names)


def image_names(folder: Path) -> list[str]:
    suffixes = tuple(images.SUFFIXES)
    return sorted(
        name
        for name in _files(folder)
        if name.lower().endswith(suffixes) and not any(map(_is_clutter, name.split("/")))
    )


def _is_side(folder: Path) -> bool:
    return folder.name.lower() in SIDE_WORDS


def _looks_like_a_side(folder: Path) -> bool:
    """Such as test/ beside cat/ and dog/, or seg_train/ with folders in it."""
    if subfolders(folder):
        return not SIDE_WORDS.keys().isdisjoint(re.split("[^a-z]", folder.name.lower()))
    return _is_side(folder) and SIDE_WORDS[folder.name.lower()] != TRAIN


def _side_folders(root: Path, wanted: Sequence[str] | None) -> dict[Path, int]:
    folders = subfolders(root)
    sides = {path: SIDE_WORDS[path.name.lower()] for path in folders if _is_side(path)}
    # Among classes such as bus, car and train, train/ holds images where a side holds folders.
    if not any(side == TRAIN and subfolders(path) for path, side in sides.items()):
        doubtful = [path.name for path in folders if not wanted and _looks_like_a_side(path)]
        if doubtful:
            raise UserError(
                f"data.source: {listing(doubtful)} could be a class or a side of a split. Lay "
                "sides out as train/CLASS/ and test/CLASS/, or name the classes in data.classes."
            )
        return {root: TRAIN}
    others = [path.name for path in folders if path not in sides and image_names(path)]
    if others:
        raise UserError(
            f"data.source: beside train/ there are images in {listing(others)}. "
            "Rename to test or validation, or move out."
        )
    for path in sides:
        if not subfolders(path):
            raise UserError(
                f"data.source: {path.name}/ has no class folders. Put its images in "
                f"{path.name}/CLASS/, or move it out."
            )
    return sides


def collect(root: Path, wanted: Sequence[str] | None) -> Collection:
    entries, classes = [], set()
    for side_folder, side in _side_folders(root, wanted).items():
        for folder in subfolders(side_folder):
            label, prefix = normal(folder.name), folder.relative_to(root).as_posix()
            classes.add(label)
            entries += [Entry(f"{prefix}/{name}", label, side) for name in image_names(folder)]
    if not classes:
        raise UserError(
            "data.source: the folder needs a subfolder for each of two classes or more, as in "
            "cat/ and dog/. If a CSV file labels its images, name that file instead."
        )
    ignored = sum(1 for _ in _files(root)) - len(entries)
    return Collection(entries, lambda name: images.decode(root / name), frozenset(classes), ignored)
