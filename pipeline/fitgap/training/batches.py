"""A trial's data, read by whole batches: from the device, or from disk where they are too large."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fitgap.models.standardiser import Standardiser
from fitgap.training.augment import CHANGES, DRAWS_AN_IMAGE

SHIFT_PIXELS = 2
# Small batches stay in a CPU's cache; large ones keep a GPU busy.
VALUES_A_PASS = {"cpu": 2**17, "cuda": 2**22}
# Beyond this, a copy would only double what the system's file cache already holds.
ROOM_ON_A_CPU = 2**30


def room_for_data(device: torch.device) -> int:
    """In bytes. It never depends on what is free, so that a run repeats itself."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 4
    return ROOM_ON_A_CPU


class Streamed:
    """Some rows of a memory-mapped array, which stand in for a tensor."""

    def __init__(self, array: np.ndarray, rows: np.ndarray) -> None:
        self.array, self.rows = array, rows
        self.shape = torch.Size([len(rows), *array.shape[1:]])

    def __getitem__(self, which: slice | Tensor) -> Tensor:
        rows = self.rows[which if isinstance(which, slice) else which.numpy()]
        return torch.from_numpy(np.asarray(self.array[rows]))


class Examples(nn.Module):
    """One side of a split. It is a module so that Lightning moves its tensors to the device.

    `inputs` are bytes (n, height, width, channels) or floats (n, d). `labels` are those fitted or
    scored against; `clean_labels` is given where noise has changed some of them.
    """

    inputs: Tensor | Streamed
    labels: Tensor
    clean_labels: Tensor | None
    soft_labels: Tensor | None

    def __init__(
        self,
        inputs: Tensor | Streamed,
        labels: Tensor,
        clean_labels: Tensor | None = None,
        soft_labels: Tensor | None = None,
    ) -> None:
        super().__init__()
        if isinstance(inputs, Streamed):
            self.inputs = inputs
        else:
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

    def read(self, which: slice | Tensor) -> Tensor:
        """On the device. A tensor of rows must lie where the inputs do."""
        if isinstance(self.inputs, Tensor) and isinstance(which, Tensor):
            # It copies whole rows, where brackets would copy value by value.
            rows = self.inputs.index_select(0, which)
        else:
            rows = self.inputs[which]
        return rows.to(self.labels.device, non_blocking=True)

    def slices(self, rows: int | None = None) -> Iterator[slice]:
        values = VALUES_A_PASS.get(self.labels.device.type, VALUES_A_PASS["cpu"])
        rows = rows or max(8, values // self.inputs.shape[1:].numel())
        return (slice(start, start + rows) for start in range(0, len(self), rows))

    def passes(self, rows: int | None = None) -> Iterator[Tensor]:
        return map(self.read, self.slices(rows))


def derived_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


class Epoch:
    """An epoch's batches. The seed and the epoch's number decide them, on any device."""

    def __init__(
        self, examples: Examples, steps: int, augment: tuple[str, ...], seed: int, number: int
    ) -> None:
        self.examples, self.augment, self.number = examples, augment, number
        count, device = len(examples), examples.labels.device
        random = np.random.default_rng([seed, number])
        # Near-equal batches: a last batch of one image would break batch norm.
        order = torch.tensor(random.permutation(count))
        self.rows = order.to(device).tensor_split(steps)
        streamed = isinstance(examples.inputs, Streamed)
        self.stored_rows = order.tensor_split(steps) if streamed else self.rows
        reach = SHIFT_PIXELS if "shift" in augment else 0
        self.shifts = torch.tensor(random.integers(-reach, reach + 1, (count, 2))).to(device)
        # Mirroring each image every other epoch shows both views sooner than a coin would.
        mirrored = (np.random.default_rng(seed).integers(2, size=count) + number) % 2 == 1
        self.mirrored = torch.tensor(mirrored & ("flip" in augment)).to(device)
        self.draws = {
            change: torch.tensor(random.random((count, DRAWS_AN_IMAGE), np.float32)).to(device)
            for name, change in CHANGES.items()
            if name in augment
        }

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        """The step's rows, and their inputs."""
        rows, inputs = self.rows[step], self.examples.read(self.stored_rows[step])
        for change, draws in self.draws.items():
            inputs = change(inputs, draws[rows])
        if {"flip", "shift"}.isdisjoint(self.augment):
            return rows, inputs
        down, across = (
            (torch.arange(size, device=rows.device) + self.shifts[rows][:, axis, None]).clamp(
                0, size - 1
            )
            for axis, size in enumerate(inputs.shape[1:3])
        )
        across = torch.where(self.mirrored[rows][:, None], across.flip(1), across)
        images = torch.arange(len(rows), device=rows.device)
        return rows, inputs[images[:, None, None], down[:, :, None], across[:, None, :]]


def fit_standardiser(examples: Examples) -> Standardiser:
    inputs = examples.inputs

    def total(term: Callable[[Tensor], Tensor]) -> Tensor:
        # Down the rows first: a CPU is slow to sum a few channels by themselves.
        sums = (term(part.double()).sum(0) for part in examples.passes())
        return functools.reduce(torch.add, sums).reshape(-1, inputs.shape[-1]).sum(0)

    count = inputs.shape[:-1].numel()
    mean = total(lambda part: part) / count
    squares = total(lambda part: (part - mean).square_())
    scale = 255 if len(inputs.shape) == 4 else 1
    mean, deviation = mean / scale, (squares / count).sqrt() / scale
    constant = deviation <= 1e-7 * mean.abs()
    return Standardiser(mean.float(), deviation.masked_fill(constant, 1).float())
