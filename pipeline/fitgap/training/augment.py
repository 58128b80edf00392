"""Changes to training images that leave their class as it is, made to a whole batch at once."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

SMALLEST_CROP = 0.7
MOST_BRIGHTENING = 1.4
DRAWS_AN_IMAGE = 4

# Each takes bytes (n, height, width, channels), and numbers in [0, 1) for each image.
Change = Callable[[Tensor, Tensor], Tensor]


def _where(chosen: Tensor, changed: Tensor, images: Tensor) -> Tensor:
    return torch.where(chosen[:, None, None, None], changed, images)


def vertical_flip(images: Tensor, draws: Tensor) -> Tensor:
    return _where(draws[:, 0] < 0.5, images.flip(1), images)


def turn(images: Tensor, draws: Tensor) -> Tensor:
    """By right angles, or only by half turns where the image is no square."""
    if images.shape[1] == images.shape[2]:
        images = _where(draws[:, 0] < 0.5, images.rot90(1, (1, 2)), images)
    return _where(draws[:, 1] < 0.5, images.flip(1, 2), images)


def crop(images: Tensor, draws: Tensor) -> Tensor:
    """A part of each side, anywhere within the image, stretched to the whole."""
    sizes = SMALLEST_CROP + (1 - SMALLEST_CROP) * draws[:, :2]
    centres = (1 - sizes) * (2 * draws[:, 2:] - 1)
    batch = images.permute(0, 3, 1, 2).float()
    frames = torch.cat([sizes.diag_embed(), centres[..., None]], 2)
    grid = F.affine_grid(frames, list(batch.shape), align_corners=False)
    cropped = F.grid_sample(batch, grid, padding_mode="border", align_corners=False)
    return cropped.round_().byte().permute(0, 2, 3, 1).contiguous()


def brightness(images: Tensor, draws: Tensor) -> Tensor:
    gains = MOST_BRIGHTENING ** (2 * draws[:, 0] - 1)
    return (images * gains[:, None, None, None]).round_().clamp_(max=255).byte()


# `flip` and `shift` only pick pixels, so an epoch does both as it reads a batch.
CHANGES: dict[str, Change] = {
    "crop": crop,
    "brightness": brightness,
    "vertical_flip": vertical_flip,
    "turn": turn,
}
