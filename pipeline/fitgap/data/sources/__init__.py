"""From the `data` section of params.yaml to a decoded data set.

A source is either a name in NAMED_SOURCES (`builtin`) or a path to the user's images
(`user_images`), or a list of paths (`joined`). To add a named source, write a function in `builtin`
and list it here.
"""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np

from fitgap.config import paths
from fitgap.config.params import DataConfig, Preprocessing
from fitgap.data import images
from fitgap.data.dataset import Dataset
from fitgap.data.sources import builtin, corrections, joined, user_images
from fitgap.data.sources.collection import Collection
from fitgap.data.sources.user_images import Inspection
from fitgap.errors import UserError, did_you_mean, join_names
from fitgap.utils.files import digest, file_digest

NAMED_SOURCES: dict[str, Callable[[DataConfig], Dataset]] = {
    "fashion-mnist-sample": builtin.fashion_mnist_sample,
    "mnist": builtin.mnist,
    "fashion-mnist": builtin.fashion_mnist,
    "cifar10": builtin.cifar10,
    "xor": builtin.xor,
    "circle": builtin.circle,
    "bands": builtin.bands,
    "gaussians": builtin.gaussians,
}
# A folder with one of these holds the data themselves, and not just a manifest or a .dvc file.
_DATA_SUFFIXES = (*images.SUFFIXES, ".parquet", "ubyte", "ubyte.gz")
# Only the report reads these keys, so editing them must not decode the source again.
_REPORT_KEYS = {"positive", "recall"}
# Other keys count only when they are set, so that a new key leaves stored fingerprints valid.
_ALWAYS_HASHED_KEYS = {
    "source",
    "classes",
    "image_size",
    "group",
    "skip_unreadable",
    "samples",
    "task",
    "noise",
}


def read(data: DataConfig, into: Path | None = None) -> Dataset:
    """Read and decode the source, and apply the corrections and the task.

    `into` is the folder in which the data set will be saved. A user's images are decoded straight
    into it, so that they are written only once.
    """
    if len(data.sources) > 1:
        dataset = _read_joined(data, into)
    elif data.source in NAMED_SOURCES:
        dataset = _read_named(data)
    else:
        dataset = user_images.read(_locate(data.source), data, into)
    dataset = dataclasses.replace(dataset, fingerprint=_add_settings(data, dataset.fingerprint))
    return _apply_corrections_and_task(dataset, data)


def read_collection(
    collection: Collection, data: DataConfig, title: str, into: Path | None = None
) -> Dataset:
    """Like `read`, for images that are in memory."""
    _require_no_path_keys(data, "an array")
    return _apply_corrections_and_task(user_images.decode(collection, data, title, into), data)


def fingerprint(data: DataConfig) -> str:
    """Return a hash that changes when the decoded data would, without decoding anything."""
    if len(data.sources) > 1:
        with open_collection(data) as collection:
            return _add_settings(data, joined.fingerprint(collection))
    if data.source in NAMED_SOURCES:
        return _add_settings(data, "")
    return _add_settings(data, user_images.fingerprint(_locate(data.source), data))


def check(data: DataConfig) -> list[str]:
    """Refuse a layout that `read` would refuse. Return the notes on any other."""
    if data.source in NAMED_SOURCES:
        _require_no_path_keys(data, data.source)
        return []
    return user_images.check(_locate(data.source), data)


def inspect(data: DataConfig) -> Inspection:
    """Check a path as `check` does, and in the same listing find masks and sample image sizes."""
    return user_images.inspect(_locate(data.source), data)


@contextmanager
def open_originals(data: DataConfig) -> Iterator[Callable[..., np.ndarray]]:
    """Yield a function that returns an image's pixels before resizing, by the image's name.

    Its further arguments are `min_size` and `all_pages`, as in `images.read`.
    """
    if data.source in NAMED_SOURCES or data.task == "denoised":
        # Denoised copies are made after resizing, so they have no other size.
        image_size = data.image_size if data.task == "denoised" else None
        dataset = read(data.model_copy(update={"image_size": image_size}))
        pixels_by_name = dict(zip(dataset.names, dataset.inputs, strict=True))
        yield lambda name, *_: pixels_by_name[name]
    else:
        with open_collection(data) as collection:
            yield collection.read


def open_collection(data: DataConfig) -> AbstractContextManager[Collection]:
    """List the user's images, from one source or several."""
    if len(data.sources) == 1:
        return user_images.open_source(_locate(data.source), data)
    if named := [source for source in data.sources if source in NAMED_SOURCES]:
        raise UserError(
            f"data.source: a list joins your own images, and {named[0]} is a built-in data set. "
            f"For a folder of that name, write ./{named[0]}."
        )
    return joined.open_joined({source: _locate(source) for source in data.sources}, data)


def source_path(source: str, project: Path) -> Path:
    """Return the absolute path of a source, or refuse one that this project cannot use."""
    # Links are not resolved: a link's own suffix may be what says which kind of file it is.
    path = Path(os.path.normpath(project / Path(source).expanduser()))
    if not path.exists():
        raise UserError(
            f"data.source: {source} is neither a path nor a known data set. "
            + did_you_mean(source, NAMED_SOURCES)
        )
    if not path.is_dir() and not path.name.lower().endswith(user_images.FILE_SUFFIXES):
        suffixes = join_names(user_images.FILE_SUFFIXES)
        raise UserError(f"data.source: {source} should be a folder, or end in {suffixes}.")
    for output in paths.STAGE_OUTPUTS:
        if path.resolve().is_relative_to(project / output):
            raise UserError(
                f"data.source: {source} lies in {output}, which DVC empties. Move it elsewhere."
            )
    if project.is_relative_to(path.resolve()):
        raise UserError(
            f"data.source: the project lies within {source}, which must not be written to. "
            "Keep the images in a folder of their own."
        )
    if (project / paths.DECODED).is_relative_to(path.resolve()):
        raise UserError(
            f"data.source: fitgap writes its own files to {source}. Move the images to a folder "
            "such as data/photos."
        )
    return path


def _locate(source: str) -> Path:
    """Return the source's path, in an experiment's copy if git or DVC has put the data there."""
    for path in paths.candidates(paths.project_root() / Path(source).expanduser())[:-1]:
        names = (child.name.lower() for child in path.rglob("*"))
        if path.is_file() or any(name.endswith(_DATA_SUFFIXES) for name in names):
            return path
    return source_path(source, paths.project_root())


def _add_settings(data: DataConfig, content_fingerprint: str) -> str:
    """Combine the fingerprint of a source's content with the settings that affect its decoding."""
    settings = data.model_dump(exclude_defaults=True, exclude=_REPORT_KEYS)
    settings |= data.model_dump(include=_ALWAYS_HASHED_KEYS)
    if data.corrections:
        settings["corrections"] = file_digest(corrections.find_corrections_file(data.corrections))
    if data.source in NAMED_SOURCES:
        return digest(settings)
    # Without its folders, so that moving the project changes nothing.
    settings["source"] = _locate(data.source).name
    if data.encoder_size:
        settings["encoder_side"] = data.encoder_size
    return digest(settings, content_fingerprint)


def _read_joined(data: DataConfig, into: Path | None) -> Dataset:
    with open_collection(data) as collection:
        title = f"{user_images.title_of(_locate(data.source))} and {len(data.sources) - 1} more"
        # Each source has had its own names searched for groups.
        dataset = user_images.decode(
            collection, data.model_copy(update={"group": None}), title, into
        )
        return dataclasses.replace(dataset, fingerprint=joined.fingerprint(collection))


def _read_named(data: DataConfig) -> Dataset:
    _require_no_path_keys(data, data.source)
    dataset = NAMED_SOURCES[data.source](data)
    dataset = dataclasses.replace(dataset, preprocessing=Preprocessing(resize=data.resize))
    if data.classes:
        dataset = dataset.with_classes(data.classes)
    if data.image_size:
        _require_images(dataset, "data.image_size")
        inputs = images.resize_all(dataset.inputs, data.image_size)
        dataset = dataclasses.replace(dataset, inputs=inputs)
    return dataset


def _apply_corrections_and_task(dataset: Dataset, data: DataConfig) -> Dataset:
    dataset = corrections.apply_corrections(dataset, data)
    if data.task == "denoised":
        _require_images(dataset, "data.task: denoised")
        dataset = builtin.real_or_denoised(dataset, data.noise)
    # Refuses a wrong data.positive before any training.
    dataset.positive_class(data.positive)
    return dataset


def _require_no_path_keys(data: DataConfig, title: str) -> None:
    for key in ("group", "label", "include", "exclude", "columns"):
        if getattr(data, key):
            raise UserError(f"data.{key} reads file paths, and {title} has none. Remove it.")


def _require_images(dataset: Dataset, key: str) -> None:
    if not dataset.is_images:
        raise UserError(f"{key} needs a source of images, and {dataset.title} holds points.")
