"""The training inputs in coordinates that are quick to solve in."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from fitgap.models.standardiser import Standardiser
from fitgap.training.batches import Examples, room_for_data
from fitgap.training.products import row_products

# Directions with less variance than this, relative to the greatest, hold only rounding error.
NO_VARIANCE = 1e-12
ROWS_A_BLOCK = 2048


def _inner_products(blocks: Iterable[Tensor]) -> Tensor:
    """The sum of block.T @ block in float64, without a float64 copy of them all."""
    total = None
    for block in map(Tensor.double, blocks):
        total = block.T @ block if total is None else total.addmm_(block.T, block)
    assert total is not None
    return total


class Coordinates:
    """The inputs (n, d) as blocks of a design matrix (n, coordinates + 1), and the way back.

    Inputs are centred, which only moves the unpenalised bias. L2 is blind to rotation, so it is
    solved along the principal axes, where the curvature is nearly diagonal. With d > n those come
    from the n-by-n matrix of inner products. L1 is not blind to rotation, and keeps the raw
    coordinates; its certificate needs float64.

    A design too large to hold is read again on each pass, and the point is rotated in its place.
    """

    def __init__(self, train: Examples, standardiser: Standardiser, rotate: bool) -> None:
        self._train, self._standardiser = train, standardiser
        count, width = len(train), train.inputs.shape[1:].numel()
        self._dtype = torch.float32 if rotate else torch.float64
        sums = torch.stack([block.double().sum(0) for block in self._standardised()])
        self.mean = (sums.sum(0) / count).float()
        self._way_back: list[Tensor] = []
        self._held: list[Tensor] | None = None
        self._rotation: Tensor | None = None
        fits = count * width * self._dtype.itemsize <= room_for_data(train.labels.device)
        design: Iterable[Tensor] = self._centred()
        if not rotate:
            variances = torch.stack([block.square().sum(0) for block in self._centred()]).sum(0)
        elif width > count:
            centred = torch.cat(list(design))
            variances, vectors = self._axes(centred.T.split(ROWS_A_BLOCK))
            design, fits = (vectors * variances.sqrt()).float().split(ROWS_A_BLOCK), True
            self._way_back = [(vectors * variances.rsqrt().where(variances > 0, 0)).T, centred]
        else:
            variances, vectors = self._axes(self._centred())
            axes = (vectors * (variances > 0)).float()
            design, self._way_back = (row_products(block, axes.T) for block in design), [axes.T]
            self._rotation = None if fits else torch.block_diag(axes, axes.new_ones(1, 1))
        self.variances = F.pad((variances / count).to(self._dtype), (0, 1), value=1)
        if fits:
            self._held = [F.pad(block, (0, 1), value=1) for block in design]

    @staticmethod
    def _axes(blocks: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        squares, vectors = torch.linalg.eigh(_inner_products(blocks))
        return squares.where(squares > NO_VARIANCE * squares[-1], 0), vectors

    def _standardised(self) -> Iterator[Tensor]:
        return (self._standardiser(part).flatten(1) for part in self._train.passes(ROWS_A_BLOCK))

    def _centred(self) -> Iterator[Tensor]:
        return (block.sub_(self.mean).to(self._dtype) for block in self._standardised())

    def blocks(self) -> Iterable[Tensor]:
        return self._held or (F.pad(block, (0, 1), value=1) for block in self._centred())

    def for_blocks(self, point: Tensor) -> Tensor:
        return point if self._rotation is None else point @ self._rotation.T

    def from_blocks(self, gradient: Tensor) -> Tensor:
        return gradient if self._rotation is None else gradient @ self._rotation

    def weights_and_biases(self, point: Tensor) -> tuple[Tensor, Tensor]:
        weights = point[..., :-1]
        for matrix in self._way_back:
            weights = weights.to(matrix.dtype) @ matrix
        return weights, point[..., -1] - weights @ self.mean.to(weights.dtype)
