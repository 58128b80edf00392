"""The input normalisation that is stored with a model."""

import torch
from torch import Tensor, nn


class Standardiser(nn.Module):
    """One mean and deviation a channel of images (scaled to [0, 1]), or a coordinate of vectors."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != torch.uint8:
            return (inputs - self.mean) / self.deviation
        # Spelt out along a row of pixels: a CPU is slow to repeat three numbers by itself.
        width = inputs.shape[2]
        mean, deviation = (255 * one.expand(width, -1) for one in (self.mean, self.deviation))
        return (
            inputs.float().sub_(mean.contiguous()).div_(deviation.contiguous()).permute(0, 3, 1, 2)
        )
