"""A tuned forward pass for small convnets on a CPU. It is tested against the network's own.

With one input channel and eight outputs, PyTorch's first convolution and its pooling leave most
of each vector instruction idle, and take half of the time. Here that block is one matrix product
with the batch's 3 x 3 patches (im2col), which are cut once for all members of a stack.
"""

import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Beyond this the patches outgrow the CPU's cache.
MAX_INPUT_VALUES = 400_000
# Beyond this the usual convolution fills its vector instructions.
MAX_CHANNELS = 32


class SharedInputs:
    """A standardised batch that several members read, perhaps from several threads."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._patches: Tensor | None = None
        self._lock = threading.Lock()

    def patches(self) -> Tensor:
        """Returns the batch's patches, which the first caller cuts."""
        with self._lock:
            if self._patches is None:
                self._patches = cut_patches(self.tensor)
        return self._patches


def cut_patches(images: Tensor) -> Tensor:
    """Returns (4 positions in a 2 x 2 pooling window, 9 * channels values of a patch, windows)."""
    count, channels, height, width = images.shape
    half_height, half_width = height // 2, width // 2
    padded = F.pad(images, (1, 1, 1, 1))
    # Even and odd pixels are parted first, so that the large copy below reads whole rows.
    by_parity = padded.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(3, 5, 1, 0, 2, 4)
    by_parity = by_parity.contiguous()
    # The 4 x 4 pixels that a pooling window's four patches cover.
    pixels = images.new_empty(4, 4, channels, count, half_height, half_width)
    for row in range(4):
        rows = by_parity[row % 2, ..., row // 2 : row // 2 + half_height, :]
        pixels[row, :2], pixels[row, 2:] = rows[..., :-1], rows[..., 1:]
    patches = pixels.flatten(3).unfold(0, 3, 1).unfold(1, 3, 1).permute(0, 1, 2, 4, 5, 3)
    return patches.reshape(4, 9 * channels, -1)


def _transpose(matrix: Tensor) -> Tensor:
    """Returns matrix.T.contiguous(). A channel shuffle is the same move, but is vectorised."""
    pixel = matrix.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixel, len(matrix)).view(matrix.T.shape)


class ConvAndMaxPool(torch.autograd.Function):
    """A 3 x 3 convolution and 2 x 2 max pooling, from patches. Tied maxima share the gradient."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, bias: Tensor | None, patches: Tensor) -> Tensor:
        convolved = torch.bmm(weights.expand(4, -1, -1), patches)
        pooled = convolved.amax(0)
        ctx.patches, ctx.convolved, ctx.pooled = patches, convolved, pooled
        return _transpose(pooled if bias is None else pooled + bias[:, None])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        gradient = _transpose(gradient)
        is_max = torch.eq(ctx.convolved, ctx.pooled, out=ctx.convolved)
        ties = is_max[0] + is_max[1] + is_max[2] + is_max[3]
        convolved_gradient = is_max.mul_(gradient / ties)
        weight_gradient = torch.bmm(ctx.patches, convolved_gradient.mT).sum(0).T
        bias_gradient = gradient.sum(1) if ctx.needs_input_grad[1] else None
        return weight_gradient, bias_gradient, None


def _pools_evenly(layer: nn.Module, x: Tensor) -> bool:
    return isinstance(layer, nn.MaxPool2d) and x.shape[2] % 2 == 0 and x.shape[3] % 2 == 0


def convnet_logits(network: Any, inputs: SharedInputs) -> Tensor:
    """Returns what `network(inputs.tensor)` does, for the built-in convnet."""
    x = inputs.tensor
    if not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return network(x)

    layers = list(network)
    first = layers[0]
    is_small = x.numel() <= MAX_INPUT_VALUES and first.out_channels <= MAX_CHANNELS
    if is_small and _pools_evenly(layers[1], x):
        pooled = ConvAndMaxPool.apply(first.weight.flatten(1), first.bias, inputs.patches())
        x = pooled.view(len(x), x.shape[2] // 2, x.shape[3] // 2, -1).permute(0, 3, 1, 2)
        layers = layers[2:]

    for layer in layers:
        if not x.requires_grad and _pools_evenly(layer, x):
            # MaxPool2d would also record where each maximum lay, which only a gradient needs.
            rows = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
            x = torch.maximum(rows[..., ::2], rows[..., 1::2])
        elif not x.requires_grad and isinstance(layer, nn.ReLU):
            x.relu_()
        else:
            x = layer(x)
    return x
