"""Fixed features of images: HOG, a frozen encoder, or the user's own function."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from fitgap.config import user_code
from fitgap.config.recipe import Recipe
from fitgap.errors import UserError
from fitgap.models.devices import disable_tf32, thread_pool
from fitgap.models.encoder import Encoder, fed_network
from fitgap.models.hog import histograms

IMAGES_A_CALL = 32
# Few enough to stay in a core's cache.
IMAGES_A_THREAD = 8
HOG_CELLS_A_SIDE = 7

Extractor = Callable[[np.ndarray], np.ndarray]


def hog(images: np.ndarray) -> np.ndarray:
    """Nine orientations, in blocks of 2 x 2 cells. Cells grow with the image, from 4 pixels."""
    if min(images.shape[1:3]) < 8:
        raise UserError("features: hog needs images of at least 8 pixels a side.")
    return histograms(images, max(4, min(images.shape[1:3]) // HOG_CELLS_A_SIDE))


def encoder(
    name: str, size: int | None, device: str, layers: str = "last", format_1: bool = False
) -> Extractor:
    """A pretrained network's pooled layers."""
    disable_tf32(device)

    @functools.cache
    def for_shape(shape: tuple[int, ...]) -> Encoder:
        return Encoder(*fed_network(name, size, shape, format_1), layers == "middle").to(device)

    def extract(images: np.ndarray) -> np.ndarray:
        network = for_shape(images.shape[1:])

        @torch.inference_mode()
        def encoded(part: torch.Tensor) -> np.ndarray:
            return network(part.to(device)).cpu().numpy()

        # Always so many, since a network's rounding depends on the size of its batch.
        parts = torch.tensor(images).split(IMAGES_A_THREAD if device == "cpu" else len(images))
        with thread_pool(len(parts), device) as threads:
            return np.concatenate(list(threads.map(encoded, parts)))

    return extract


def extractor(recipe: Recipe, device: str, format_1: bool = False) -> Extractor:
    """Gives floats (n, d). A row depends on its own image alone, so nothing leaks between sides."""
    name = recipe.features
    if recipe.uses_encoder:
        extract = encoder(name, recipe.encoder_size, device, recipe.layers, format_1)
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
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{called} raised {error!r}.") from error
    if features.shape[:1] != batch.shape[:1] or not features.size:
        raise UserError(f"{called} gave the shape {features.shape}. It must give one row each.")
    if not np.isfinite(features).all():
        raise UserError(f"{called} gave NaN or infinity. It must give finite numbers.")
    return features.reshape(len(batch), -1)
