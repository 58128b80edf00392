"""Fixed features of images: HOG, a frozen encoder, or the user's own function."""

import difflib
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from fitgap.errors import UserError
from fitgap.settings import user_code
from fitgap.settings.recipe import Recipe

IMAGES_A_CALL = 32
HOG_CELLS_A_SIDE = 7

Extractor = Callable[[np.ndarray], np.ndarray]


def hog(images: np.ndarray) -> np.ndarray:
    """Nine orientations, in blocks of 2 x 2 cells. Cells grow with the image, from 4 pixels."""
    from skimage.feature import hog as describe

    cell = max(4, min(images.shape[1:3]) // HOG_CELLS_A_SIDE)
    return np.stack([describe(one, 9, (cell, cell), (2, 2), channel_axis=-1) for one in images])


def check_encoder(name: str) -> None:
    import timm

    if not timm.is_model(name):
        nearest = difflib.get_close_matches(name, timm.list_pretrained(), n=1)
        raise UserError(
            f"features: {name} is not pixels, hog, module:function or an encoder that timm knows. "
            + (f"Did you mean {nearest[0]}?" if nearest else "Try resnet18.a1_in1k.")
        )


def _pretrained(name: str) -> Any:
    import timm

    try:
        return timm.create_model(name, pretrained=True, num_classes=0)
    except Exception as error:
        raise UserError(
            f"features: the weights of {name} could not be loaded from huggingface.co or its "
            f"local cache. Check the name and the network. ({type(error).__name__}: {error})"
        ) from error


def encoder_checksum(name: str) -> str:
    """Of its weights: a publisher can change what a name stands for."""
    hasher = hashlib.sha256()
    for key, tensor in sorted(_pretrained(name).state_dict().items()):
        hasher.update(key.encode() + tensor.numpy().tobytes())
    return hasher.hexdigest()


def encoder(name: str, size: int | None, device: str) -> Extractor:
    """The pooled output of a pretrained network, fed as it was in its own training."""
    import timm

    network = _pretrained(name)
    network.eval().to(device, memory_format=torch.channels_last)
    config = timm.data.resolve_model_data_config(network)
    shape = (size, size) if size else config["input_size"][1:]
    mean, deviation = (
        torch.tensor(config[key]).to(device)[:, None, None] for key in ("mean", "std")
    )

    @torch.no_grad()
    def extract(images: np.ndarray) -> np.ndarray:
        batch = torch.tensor(images).to(device).permute(0, 3, 1, 2) / 255
        batch = F.interpolate(batch, shape, mode="bilinear", antialias=True)
        return network((batch - mean) / deviation).cpu().numpy()

    return extract


def extractor(recipe: Recipe, device: str) -> Extractor:
    """Gives floats (n, d). A row depends on its own image alone, so nothing leaks between sides."""
    name = recipe.features
    if recipe.uses_encoder:
        extract = encoder(name, recipe.encoder_size, device)
    else:
        extract = hog if name == "hog" else user_code.load_function(name)

    def in_batches(inputs: np.ndarray) -> np.ndarray:
        batches = (inputs[at : at + IMAGES_A_CALL] for at in range(0, len(inputs), IMAGES_A_CALL))
        parts = [_checked(name, extract, np.array(batch)) for batch in batches]
        check_widths(name, {part.shape[1] for part in parts})
        return np.concatenate(parts)

    return in_batches


def check_widths(name: str, widths: set[int]) -> None:
    if len(widths) > 1:
        raise UserError(f"features: {name} must give equally many numbers for every image.")


def _checked(name: str, extract: Extractor, batch: np.ndarray) -> np.ndarray:
    called = f"features: {name} was given an array of shape {batch.shape} and"
    try:
        features = np.asarray(extract(batch), np.float32)
    except Exception as error:
        raise UserError(f"{called} raised {error!r}.") from error
    if features.shape[:1] != batch.shape[:1] or not features.size:
        raise UserError(f"{called} gave the shape {features.shape}. It must give one row each.")
    if not np.isfinite(features).all():
        raise UserError(f"{called} gave NaN or infinity. It must give finite numbers.")
    return features.reshape(len(batch), -1)
