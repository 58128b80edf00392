"""From `data` in params.yaml to a decoded data set."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from fitgap import project
from fitgap.data.dataset import Dataset
from fitgap.data.sources import denoised, folder, generated, images, public
from fitgap.errors import UserError, suggestion
from fitgap.files import digest, file_digest
from fitgap.params import Data

NAMED_SOURCES: dict[str, Callable[[Data], Dataset]] = {
    "fashion-mnist-sample": public.fashion_mnist_sample,
    "mnist": public.mnist,
    "fashion-mnist": public.fashion_mnist,
    "cifar10": public.cifar10,
    "xor": generated.xor,
    "circle": generated.circle,
    "bands": generated.bands,
    "gaussians": generated.gaussians,
}


def source_folder(source: str, home: Path) -> Path:
    path = (home / Path(source).expanduser()).resolve()
    if not path.is_dir():
        raise UserError(
            f"data.source: {source} is neither a folder nor a known data set. "
            + suggestion(source, NAMED_SOURCES)
        )
    for output in project.STAGE_OUTPUTS:
        if path.is_relative_to(home / output):
            raise UserError(
                f"data.source: {source} lies in {output}, which DVC empties. Move it elsewhere."
            )
    return path


def fingerprint(data: Data) -> str:
    """Changes when the decoded data would: a named source by its name, a folder by its content."""
    if data.source in NAMED_SOURCES:
        return digest(data.model_dump())
    root = source_folder(data.source, project.home())
    files = [(file.name, file_digest(root / file.name)) for file in folder.scan(root, data.classes)]
    return digest(data.model_dump() | {"source": root.name}, files)


def read(data: Data) -> Dataset:
    if data.source in NAMED_SOURCES:
        dataset = NAMED_SOURCES[data.source](data)
        if data.classes:
            dataset = dataset.with_classes(data.classes)
        if data.image_size:
            _require_images(dataset, "data.image_size")
            resized = images.resize_all(dataset.inputs, data.image_size)
            dataset = dataclasses.replace(dataset, inputs=resized)
    else:
        dataset = folder.read(source_folder(data.source, project.home()), data)
    if data.task == "denoised":
        _require_images(dataset, "data.task: denoised")
        dataset = denoised.real_or_denoised(dataset, data.noise)
    return dataset


def _require_images(dataset: Dataset, key: str) -> None:
    if not dataset.is_images:
        raise UserError(f"{key} needs a source of images, and {dataset.title} holds points.")
