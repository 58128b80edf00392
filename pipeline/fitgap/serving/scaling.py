"""Pillow's bicubic scaling, as `data.images.resize` calls it, in tensor operations.

ONNX's own Resize cannot crop by parts of a pixel, and runtimes differ in how they smooth.
"""

import torch
from torch import Tensor

from fitgap.config.params import Resize
from fitgap.data.images import BRIGHTNESS_OF_RGB


def _as_bytes(levels: Tensor) -> Tensor:
    return (levels + 0.5).floor().clamp(0, 255)


def grey(pixels: Tensor) -> Tensor:
    return _as_bytes((pixels * torch.tensor(BRIGHTNESS_OF_RGB)[:, None, None]).sum(0, keepdim=True))


def _weights(centres: Tensor, side: int, taken: Tensor, filled: Tensor, start: Tensor) -> Tensor:
    """(side, own): the middle `taken` pixels become `filled` ones, from `start` on."""
    places, step = torch.arange(side) - start + 0.5, taken / filled
    sources = (centres[-1] + 0.5 - taken) / 2 + places * step
    far = ((centres - sources[:, None]) / step.clamp(min=1)).abs()
    inner, outer = (1.5 * far - 2.5) * far * far + 1, ((2.5 - 0.5 * far) * far - 4) * far + 2
    weights = torch.where(far < 1, inner, outer * (far < 2))
    weights = weights * ((places > 0) & (places < filled))[:, None]
    return weights / weights.sum(1, keepdim=True).clamp(min=1e-6)


def scaled(pixels: Tensor, shape: tuple[int, ...], way: Resize) -> Tensor:
    """Levels (channels, height, width), of any size."""
    # Sizes as tensors, so that they stay free in the exported graph.
    centres = [torch.ones_like(line).cumsum(0) - 0.5 for line in (pixels[0, :, 0], pixels[0, 0])]
    own, frame = torch.stack([at[-1] + 0.5 for at in centres]), torch.tensor(shape[:2]).float()
    taken = frame / (frame / own).amax(0) if way == "crop" else own
    filled = (own * (frame / own).amin(0)).round().clamp(min=1) if way == "pad" else frame
    start = ((frame - filled) / 2).floor()
    down, across = (
        _weights(centres[at], shape[at], taken[at], filled[at], start[at]) for at in (0, 1)
    )
    return _as_bytes(down @ _as_bytes(pixels @ across.T))
