"""A convnet's scores, computed another way where that is quicker: on a CPU, with few channels.

There, PyTorch's first convolution and its pooling take half of the time, since one input channel
and eight outputs leave most of each vector instruction idle. The first block is instead one matrix
product with the batch's patches, which all members of a stack share.
"""

import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Beyond these the patches outgrow the cache, or the usual convolution fills its vectors.
MOST_VALUES, MOST_CHANNELS = 400_000, 32


def _patches(batch: Tensor) -> Tensor:
    """(corner of a pooling window, value of a 3 x 3 patch, window)."""
    images, channels, height, width = batch.shape
    padded = F.pad(batch, (1, 1, 1, 1))
    # Even and odd pixels apart first, so that the large copy reads whole rows.
    parted = padded.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(3, 5, 1, 0, 2, 4)
    parted, half = parted.contiguous(), (height // 2, width // 2)
    planes = batch.new_empty(4, 4, channels, images, *half)
    for down in range(4):
        rows = parted[down % 2, ..., down // 2 : down // 2 + half[0], :]
        planes[down, :2], planes[down, 2:] = rows[..., :-1], rows[..., 1:]
    patches = planes.flatten(3).unfold(0, 3, 1).unfold(1, 3, 1).permute(0, 1, 2, 4, 5, 3)
    return patches.reshape(4, 9 * channels, -1)


def _shared_patches(batch: Tensor) -> Tensor:
    """Kept with the batch, by the first of the members' threads that asks."""
    kept = vars(batch)
    with kept.setdefault("lock", threading.Lock()):
        if "patches" not in kept:
            kept["patches"] = _patches(batch)
    return kept["patches"]


def _transposed(matrix: Tensor) -> Tensor:
    """matrix.T.contiguous(). Shuffling one pixel's channels is the same move, but vectorised."""
    pixel = matrix.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixel, len(matrix)).view(matrix.T.shape)


class PooledProducts(torch.autograd.Function):
    """The greatest of each window's four products. Equal ones share the gradient."""

    @staticmethod
    def forward(context: Any, weights: Tensor, bias: Tensor | None, patches: Tensor) -> Tensor:
        products = torch.bmm(weights.expand(4, -1, -1), patches)
        context.kept = patches, products, (greatest := products.amax(0))
        return _transposed(greatest if bias is None else greatest + bias[:, None])

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (patches, products, greatest), slopes = context.kept, _transposed(slopes)
        won = torch.eq(products, greatest, out=products)
        won *= slopes / (won[0] + won[1] + won[2] + won[3])
        of_bias = slopes.sum(1) if context.needs_input_grad[1] else None
        return torch.bmm(patches, won.mT).sum(0).T, of_bias, None


def _halves(layer: nn.Module, batch: Tensor) -> bool:
    return isinstance(layer, nn.MaxPool2d) and not batch.shape[2] % 2 and not batch.shape[3] % 2


def _first_block(convolution: Any, batch: Tensor) -> Tensor:
    weights = convolution.weight.flatten(1)
    pooled = PooledProducts.apply(weights, convolution.bias, _shared_patches(batch))
    return pooled.view(len(batch), batch.shape[2] // 2, batch.shape[3] // 2, -1).permute(0, 3, 1, 2)


def convnet_scores(network: Any, batch: Tensor) -> Tensor:
    if not batch.is_cpu or torch.is_autocast_enabled("cpu"):
        return network(batch)
    layers = list(network)
    small = batch.numel() <= MOST_VALUES and layers[0].out_channels <= MOST_CHANNELS
    if small and _halves(layers[1], batch):
        batch, layers = _first_block(layers[0], batch), layers[2:]
    for layer in layers:
        if _halves(layer, batch) and not batch.requires_grad:
            # PyTorch would also note where each greatest value lay.
            rows = torch.maximum(batch[:, :, ::2], batch[:, :, 1::2])
            batch = torch.maximum(rows[..., ::2], rows[..., 1::2])
        elif isinstance(layer, nn.ReLU) and not batch.requires_grad:
            batch.relu_()
        else:
            batch = layer(batch)
    return batch
