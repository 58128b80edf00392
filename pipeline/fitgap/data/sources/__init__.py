"""From `data` in params.yaml to a decoded data set."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fitgap.config import paths
from fitgap.config.params import DataConfig, Preprocessing
from fitgap.data import corrections, images
from fitgap.data.dataset import Dataset
from fitgap.data.sources import denoised, generated, own, public
from fitgap.errors import UserError, did_you_mean, join_names
from fitgap.utils.files import digest, file_digest

NAMED_SOURCES: dict[str, Callable[[DataConfig], Dataset]] = {
    "fashion-mnist-sample": public.fashion_mnist_sample,
    "mnist": public.mnist,
    "fashion-mnist": public.fashion_mnist,
    "cifar10": public.cifar10,
    "xor": generated.xor,
    "circle": generated.circle,
    "bands": generated.bands,
    "gaussians": generated.gaussians,
}
DATA_SUFFIXES = (*images.SUFFIXES, ".parquet", "ubyte", "ubyte.gz")
FIRST_KEYS = {
    "source",
    "classes",
    "image_size",
    "group",
    "skip_unreadable",
    "samples",
    "task",
    "noise",
}


def source_path(source: str, home: Path) -> Path:
    # Not resolved further: a link may bear the ending that says what kind of file it is.
    path = Path(os.path.normpath(home / Path(source).expanduser()))
    if not path.exists():
        raise UserError(
            f"data.source: {source} is neither a path nor a known data set. "
            + did_you_mean(source, NAMED_SOURCES)
        )
    if not path.is_dir() and not path.name.lower().endswith(own.FILE_SUFFIXES):
        raise UserError(
            f"data.source: {source} should be a folder, or end in {join_names(own.FILE_SUFFIXES)}."
        )
    for output in paths.STAGE_OUTPUTS:
        if path.resolve().is_relative_to(home / output):
            raise UserError(
                f"data.source: {source} lies in {output}, which DVC empties. Move it elsewhere."
            )
    if home.is_relative_to(path.resolve()):
        raise UserError(
            f"data.source: the project lies within {source}, which must not be written to. "
            "Keep the images in a folder of their own."
        )
    if (home / paths.DECODED).is_relative_to(path.resolve()):
        raise UserError(
            f"data.source: fitgap writes its own files to {source}. Move the images to a folder "
            "such as data/photos."
        )
    return path


def _located(data: DataConfig) -> Path:
    """In an experiment's own copy, if git or DVC has put the data there."""
    *copies, _ = paths.candidates(paths.project_root() / Path(data.source).expanduser())
    for path in copies:
        inside = (one.name.lower() for one in path.rglob("*"))
        if path.is_file() or any(one.endswith(DATA_SUFFIXES) for one in inside):
            return path
    return source_path(data.source, paths.project_root())


def _with_settings(data: DataConfig, *content: str) -> str:
    # Keys that later releases added count only when they are set.
    settings = data.model_dump(exclude_defaults=True) | data.model_dump(include=FIRST_KEYS)
    # Only the report reads these.
    settings = {key: at for key, at in settings.items() if key not in ("positive", "recall")}
    if data.encoder_side and data.source not in NAMED_SOURCES:
        settings["encoder_side"] = data.encoder_side
    if data.corrections:
        settings["corrections"] = file_digest(corrections.corrections_file(data.corrections))
    if data.source in NAMED_SOURCES:
        return digest(settings)
    return digest(settings | {"source": _located(data).name}, *content)


def fingerprint(data: DataConfig) -> str:
    """Changes when the decoded data would: a named source by its name, a path by its content."""
    if data.source in NAMED_SOURCES:
        return _with_settings(data)
    return _with_settings(data, own.fingerprint(_located(data), data))


def check(data: DataConfig) -> list[str]:
    """Refuses a layout that cannot be read, and returns what there is to say of one that can."""
    if data.source not in NAMED_SOURCES:
        return own.check(_located(data), data)
    require_no_paths(data, data.source)
    return []


def require_no_paths(data: DataConfig, title: str) -> None:
    for key in ("group", "label", "include", "exclude", "columns"):
        if getattr(data, key):
            raise UserError(f"data.{key} reads file paths, and {title} has none. Remove it.")


def read(data: DataConfig, into: Path | None = None) -> Dataset:
    """`into` is the folder in which the data set will be saved."""
    if data.source in NAMED_SOURCES:
        check(data)
        dataset = NAMED_SOURCES[data.source](data)
        dataset = dataclasses.replace(dataset, preparation=Preprocessing(resize=data.resize))
        if data.classes:
            dataset = dataset.with_classes(data.classes)
        if data.image_size:
            _require_images(dataset, "data.image_size")
            resized = images.resize_all(dataset.inputs, data.image_size)
            dataset = dataclasses.replace(dataset, inputs=resized)
    else:
        dataset = own.read(_located(data), data, into)
    dataset = dataclasses.replace(dataset, fingerprint=_with_settings(data, dataset.fingerprint))
    return for_task(dataset, data)


def for_task(dataset: Dataset, data: DataConfig) -> Dataset:
    dataset = corrections.corrected(dataset, data)
    if data.task == "denoised":
        _require_images(dataset, "data.task: denoised")
        dataset = denoised.real_or_denoised(dataset, data.noise)
    dataset.positive_class(data.positive)
    return dataset


@contextmanager
def originals(data: DataConfig) -> Iterator[Callable[..., np.ndarray]]:
    """Yields a function from an image's name to its pixels before any resizing.

    Its second argument, if any, is the `side` of `images.read`.
    """
    if data.source in NAMED_SOURCES or data.task == "denoised":
        # Denoised copies are made after resizing, so they have no other size.
        size = data.image_size if data.task == "denoised" else None
        whole = read(data.model_copy(update={"image_size": size}))
        by_name = dict(zip(whole.names, whole.inputs, strict=True))
        yield lambda name, side=None: by_name[name]
    else:
        with own.opened(_located(data), data) as collection:
            yield collection.reduced


def _require_images(dataset: Dataset, key: str) -> None:
    if not dataset.is_images:
        raise UserError(f"{key} needs a source of images, and {dataset.title} holds points.")
