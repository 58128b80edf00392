"""Resizing inside a network, as matrix products.

`fitgap.data.images` resizes images with Pillow before any network sees them. Two more resizes have
to be part of the network itself, so that they export to ONNX:

- A pretrained network scales the prepared image to its own input size: `interpolation_matrix`.
- An exported model takes an image of any size, so it repeats Pillow's work: `resize_like_pillow`.

Both compute `row_matrix @ image @ column_matrix.T`, where each matrix is (new length, old length).
ONNX's Resize operator is not used: it cannot crop by fractions of a pixel, and runtimes differ in
how they antialias. The two fill their matrices differently, and a stored model's predictions
depend on the exact arithmetic of each.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fitgap.config.params import Resize
from fitgap.data.images import KNEE, LUMA_WEIGHTS, PixelRange


def interpolation_matrix(old_length: int, new_length: int, mode: str) -> Tensor:
    """Returns the matrix that resizes one axis as PyTorch's antialiased `interpolate` does."""
    identity = torch.eye(old_length)[None, None]
    return F.interpolate(identity, (new_length, old_length), mode=mode, antialias=True)[0, 0]


def resize_like_pillow(pixels: Tensor, shape: tuple[int, ...], method: Resize) -> Tensor:
    """Resizes floats of 0 to 255, (..., height, width), as `data.images.resize` does.

    `shape` starts with the new height and width. The result is within one level of Pillow's.
    """
    # The old size is counted with tensors, so that it stays variable in an exported graph.
    plane = pixels[(0,) * (pixels.ndim - 2)]
    centres = [torch.ones_like(line).cumsum(0) - 0.5 for line in (plane[:, 0], plane[0])]
    old_size = torch.stack([axis_centres[-1] + 0.5 for axis_centres in centres])
    new_size = torch.tensor(shape[:2]).float()

    source_size, target_size = old_size, new_size
    if method == "crop":
        source_size = new_size / (new_size / old_size).amax(0)
    elif method == "pad":
        target_size = (old_size * (new_size / old_size).amin(0)).round().clamp(min=1)

    row_matrix, column_matrix = (
        _pillow_matrix(centres[axis], shape[axis], source_size[axis], target_size[axis])
        for axis in (0, 1)
    )
    # Pillow resizes the width first, and rounds after each axis.
    return _round_to_bytes(row_matrix @ _round_to_bytes(pixels @ column_matrix.T))


def scale_to_bytes(values: Tensor, pixel_range: PixelRange, linear_range: PixelRange) -> Tensor:
    """Maps deep values to floats of 0 to 255, as `data.images.to_uint8` does."""
    low, high = linear_range
    knee = KNEE * (high - low)

    def compress(values: Tensor) -> Tensor:
        inside = values.clamp(low, high)
        excess = values - inside
        return inside + excess.sign() * knee * (excess.abs() / knee).log1p()

    ends = compress(torch.tensor(pixel_range, dtype=values.dtype))
    return _round_to_bytes((compress(values) - ends[0]) * (255 / (ends[1] - ends[0])))


def to_grey(pixels: Tensor) -> Tensor:
    """Turns RGB floats of 0 to 255, (..., 3, height, width), into one channel, as Pillow does."""
    weights = torch.tensor(LUMA_WEIGHTS)[:, None, None]
    return _round_to_bytes((pixels * weights).sum(-3, keepdim=True))


def _pillow_matrix(
    old_centres: Tensor, new_length: int, source_length: Tensor, target_length: Tensor
) -> Tensor:
    """Returns the matrix that maps the middle `source_length` pixels to the middle `target_length`.

    The rows of the remaining new pixels are zero, which pads with black.
    """
    padding = ((new_length - target_length) / 2).floor()
    new_centres = torch.arange(new_length) - padding + 0.5
    scale = source_length / target_length
    cropped = (old_centres[-1] + 0.5 - source_length) / 2
    sample_points = cropped + new_centres * scale
    # When shrinking, the kernel widens by the scale. That is the antialiasing.
    distances = ((old_centres - sample_points[:, None]) / scale.clamp(min=1)).abs()
    is_inside = (new_centres > 0) & (new_centres < target_length)
    weights = _bicubic_kernel(distances) * is_inside[:, None]
    return weights / weights.sum(1, keepdim=True).clamp(min=1e-6)


def _bicubic_kernel(distances: Tensor) -> Tensor:
    """Returns the weights of Keys' cubic convolution, with a = -0.5."""
    near = (1.5 * distances - 2.5) * distances * distances + 1
    far = ((2.5 - 0.5 * distances) * distances - 4) * distances + 2
    return torch.where(distances < 1, near, far * (distances < 2))


def _round_to_bytes(pixels: Tensor) -> Tensor:
    return (pixels + 0.5).floor().clamp(0, 255)
