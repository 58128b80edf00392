"""A trial's data, held on the device and read by whole batches."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

SHIFT_PIXELS = 2
# Small batches stay in a CPU's cache; large ones keep a GPU busy.
VALUES_A_PASS = {"cpu": 2**17, "cuda": 2**22}


class Examples(nn.Module):
    """One side of a split. It is a module so that Lightning moves its tensors to the device.

    `inputs` are bytes (n, height, width, channels) or floats (n, d). `labels` are those fitted or
    scored against; `clean_labels` is given where noise has changed some of them.
    """

    inputs: Tensor
    labels: Tensor
    clean_labels: Tensor | None
    soft_labels: Tensor | None

    def __init__(
        self,
        inputs: Tensor,
        labels: Tensor,
        clean_labels: Tensor | None = None,
        soft_labels: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("inputs", inputs)
        self.register_buffer("labels", labels)
        self.register_buffer("clean_labels", clean_labels)
        self.register_buffer("soft_labels", soft_labels)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> tuple[int, ...]:
        """One example as a network takes it: channels first."""
        *image, channels = self.inputs.shape[1:]
        return (channels, *image)


def in_passes(inputs: Tensor) -> Iterator[Tensor]:
    values = VALUES_A_PASS.get(inputs.device.type, VALUES_A_PASS["cpu"])
    return iter(inputs.split(max(8, values // inputs.shape[1:].numel())))


class Standardiser(nn.Module):
    """One mean and deviation a channel of images (scaled to [0, 1]), or a coordinate of vectors."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)

    @classmethod
    def fitted_to(cls, inputs: Tensor) -> "Standardiser":
        def rows() -> Iterator[Tensor]:
            return (part.reshape(-1, inputs.shape[-1]).double() for part in in_passes(inputs))

        count = inputs.shape[:-1].numel()
        mean = torch.stack([part.sum(0) for part in rows()]).sum(0) / count
        squares = torch.stack([(part - mean).square().sum(0) for part in rows()]).sum(0)
        scale = 255 if inputs.dtype == torch.uint8 else 1
        mean, deviation = mean / scale, (squares / count).sqrt() / scale
        constant = deviation <= 1e-7 * mean.abs()
        return cls(mean.float(), deviation.masked_fill(constant, 1).float())

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != torch.uint8:
            return (inputs - self.mean) / self.deviation
        return inputs.float().div_(255).sub_(self.mean).div_(self.deviation).permute(0, 3, 1, 2)


def derived_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


class Epoch:
    """An epoch's batches. The seed and the epoch's number decide them, on any device."""

    def __init__(
        self, examples: Examples, steps: int, augment: tuple[str, ...], seed: int, number: int
    ) -> None:
        self.inputs, self.augment = examples.inputs, augment
        count, device = len(examples), examples.inputs.device
        random = np.random.default_rng([seed, number])
        # Near-equal batches: a last batch of one image would break batch norm.
        self.rows = torch.tensor(random.permutation(count)).to(device).tensor_split(steps)
        reach = SHIFT_PIXELS if "shift" in augment else 0
        self.shifts = torch.tensor(random.integers(-reach, reach + 1, (count, 2))).to(device)
        # Mirroring each image every other epoch shows both views sooner than a coin would.
        mirrored = (np.random.default_rng(seed).integers(2, size=count) + number) % 2 == 1
        self.mirrored = torch.tensor(mirrored & ("flip" in augment)).to(device)

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        """The step's rows, and their inputs."""
        rows = self.rows[step]
        if not self.augment:
            return rows, self.inputs[rows]
        down, across = (
            (torch.arange(size, device=rows.device) + self.shifts[rows][:, axis, None]).clamp(
                0, size - 1
            )
            for axis, size in enumerate(self.inputs.shape[1:3])
        )
        across = torch.where(self.mirrored[rows][:, None], across.flip(1), across)
        return rows, self.inputs[rows[:, None, None], down[:, :, None], across[:, None, :]]
