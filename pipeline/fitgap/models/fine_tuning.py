"""A pretrained network in two: a trunk that stays frozen, and a tail that trains.

The tail's parameters are offsets from the pretrained weights, and start at zero. So the usual
penalty pulls toward those weights, and a stored trial holds only what it has changed.
"""

import re
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fitgap.config.recipe import Recipe
from fitgap.errors import UserError
from fitgap.models.encoder import fed_network
from fitgap.models.pretrained import pooled_width, pretrained
from fitgap.models.standardiser import Standardiser

# As timm's families of networks name their parts.
HOLDS_BLOCKS = re.compile(r"blocks|stages|layer\d|s\d")
STARTS_THE_HEAD = ("attn_pool", "fc_norm", "global_pool", "head")


def _steps(module: nn.Module, path: str = "") -> Iterator[tuple[str, bool]]:
    """The names of the layers before the head, in order, and whether each is a block."""
    for name, child in module.named_children():
        if not path and name in STARTS_THE_HEAD:
            return
        is_stage = isinstance(child, nn.Sequential) or hasattr(child, "blocks")
        if HOLDS_BLOCKS.fullmatch(name) or (path and name.isdigit() and is_stage):
            yield from _steps(child, f"{path}{name}.")
        else:
            yield path + name, bool(path) and name != "downsample"


def _parted(network: nn.Module, recipe: Recipe) -> tuple[list[str], list[str]]:
    steps = list(_steps(network))
    blocks = [at for at, (_, is_block) in enumerate(steps) if is_block]
    if recipe.fine_tune > len(blocks):
        raise UserError(
            f"fine_tune: {recipe.model} has {len(blocks)} blocks that fitgap can train. Lower it, "
            f"or use the network frozen, as features: {recipe.model}."
        )
    names, first = [name for name, _ in steps], blocks[-recipe.fine_tune]
    return names[:first], names[first:]


class Offset(nn.Module):
    start: Tensor

    def __init__(self, start: Tensor, stored: bool) -> None:
        super().__init__()
        self.register_buffer("start", start.detach().clone(), persistent=stored)

    def forward(self, offset: Tensor) -> Tensor:
        return self.start + offset.view(self.start.shape)

    def right_inverse(self, weight: Tensor) -> Tensor:
        # As a matrix, since vectors such as biases are not penalised, and here all must be.
        return (weight - self.start).reshape(1, -1)


def _as_offsets(network: nn.Module, stored: bool) -> None:
    for layer in list(network.requires_grad_(True).modules()):
        for name, parameter in list(layer.named_parameters(recurse=False)):
            parametrize.register_parametrization(layer, name, Offset(parameter, stored))


class Tail(nn.Module):
    """The last `fine_tune` blocks, the pooling, and a linear head on standardised features."""

    def __init__(self, recipe: Recipe, outputs: int) -> None:
        super().__init__()
        network, width = pretrained(recipe.model), pooled_width(recipe.model)
        frozen, trained = _parted(network, recipe)
        self.blocks = nn.Sequential(*map(network.get_submodule, trained))
        for name in (*frozen, *trained):
            network.set_submodule(name, nn.Identity())
        for name, _ in list(network.named_parameters(recurse=False)):
            setattr(network, name, None)
        self.pooling: Any = network
        self.standardiser = Standardiser(torch.zeros(width), torch.ones(width))
        self.head = nn.Linear(width, outputs)
        for part in (self.blocks, self.pooling, self.head):
            _as_offsets(part, stored=part is self.head)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Batch norm keeps its statistics, or no decay could lead back to the probe."""
        return super().train(False)

    def features(self, batch: Tensor) -> Tensor:
        return self.pooling.forward_head(self.blocks(batch))

    def forward(self, batch: Tensor) -> Tensor:
        return self.head(self.standardiser(self.features(batch)))

    @torch.no_grad()
    def start_from(self, probe: dict[str, Tensor]) -> None:
        """The stored weights of a linear trial on `features`."""
        for name, buffer in self.standardiser.named_buffers():
            buffer.copy_(probe[f"standardiser.{name}"])
        offsets: Any = self.head.parametrizations
        for name in ("weight", "bias"):
            offsets[name][0].start.copy_(probe[f"network.1.{name}"])


class Trunk(nn.Module):
    """Stands where other networks have their standardiser, so a whole stack shares its work."""

    def __init__(self, recipe: Recipe, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.feed, self.network = fed_network(recipe.model, recipe.encoder_size, shape)
        sample = torch.arange(torch.Size(shape).numel()).view(1, *shape).to(torch.uint8)
        whole = self.network(self.feed(sample))
        for name in _parted(self.network, recipe)[1]:
            self.network.set_submodule(name, nn.Identity())
        try:
            same = torch.allclose(Tail(recipe, 1).features(self(sample)), whole, atol=1e-3)
        except (RuntimeError, TypeError, ValueError):
            same = False
        if not same:
            raise UserError(
                f"model: fitgap cannot part {recipe.model} into frozen and trained blocks. Use it "
                f"frozen, as features: {recipe.model}, or fine-tune a ViT, ResNet or ConvNeXt."
            )

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def state_dict(self, *_: Any, **__: Any) -> Any:
        """Nothing: a trial names the published weights by their checksum."""
        return {}

    def forward(self, inputs: Tensor) -> Tensor:
        """What has been through it already passes as it is."""
        if inputs.dtype != torch.uint8:
            return inputs
        return self.network.forward_features(self.feed(inputs))
