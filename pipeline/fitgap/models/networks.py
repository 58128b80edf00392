"""The networks that trials train: linear, MLP, convnet, the user's own, and fine-tuned ones.

A model has two parts. The first is fixed, so all trials of a stack share it. The second trains,
and `build_network` makes it.

    images or features  -> Standardiser   -> linear, mlp, convnet or the user's  -> logits
    an encoder's tokens -> Standardiser   -> AttentionHead                       -> logits
    images              -> FrozenBackbone -> FineTunedBlocks or FineTunedNetwork -> logits

To add a network, write a builder like `mlp`, enter it in `NETWORKS`, and add its name to
`BUILT_IN_MODELS` in `fitgap.config.recipe`.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fitgap.config import user_code
from fitgap.config.recipe import Recipe
from fitgap.errors import UserError
from fitgap.models.attention import AttentionHead
from fitgap.models.objective import penalised_weights
from fitgap.models.pretrained import (
    ARCHITECTURE_ERRORS,
    TimmNetwork,
    has_fixed_size,
    load_pretrained,
    load_with_preprocessor,
    pooled_width,
)

Shape = tuple[int, ...]

# What timm's architectures call the modules that hold their blocks, and those that begin the head.
BLOCK_CONTAINER_NAME = re.compile(r"blocks|stages|layer\d|s\d")
HEAD_NAMES = ("attn_pool", "fc_norm", "global_pool", "head")


def build_network(recipe: Recipe, shape: Shape, outputs: int, seed: int) -> nn.Module:
    """Builds the recipe's network for inputs of this shape: (channels, height, width) or (d,).

    The seed alone decides the initial weights, so a sweep's trials start from the same point.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if recipe.fine_tunes_all:
            return FineTunedNetwork(recipe, outputs)
        if recipe.fine_tunes:
            return FineTunedBlocks(recipe, outputs)
        if recipe.head == "attention":
            return AttentionHead(shape[0], outputs, recipe.dropout)
        return NETWORKS.get(recipe.model, user_network)(recipe, shape, outputs)


class Standardiser(nn.Module):
    """Subtracts the training set's mean and divides by its standard deviation.

    Vectors (n, d) and tokens (n, tokens, d) have statistics for each of the d coordinates. Images
    have them for each channel, on a scale of 0 to 1, and go from bytes (n, height, width, channels)
    to (n, channels, height, width).
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.dtype == torch.float16:
            # In place, since a batch of tokens is large.
            return inputs.float().sub_(self.mean).div_(self.deviation)
        if inputs.dtype != torch.uint8:
            return (inputs - self.mean) / self.deviation
        # Repeated along a whole row of pixels: a CPU is slow to broadcast only three numbers.
        width = inputs.shape[2]
        mean = (255 * self.mean.expand(width, -1)).contiguous()
        deviation = (255 * self.deviation.expand(width, -1)).contiguous()
        return inputs.float().sub_(mean).div_(deviation).permute(0, 3, 1, 2)


# Networks that train from scratch.


def linear(recipe: Recipe, shape: Shape, outputs: int) -> nn.Module:
    network = nn.Sequential(*_dense_layers(recipe, math.prod(shape), (), outputs))
    # The problem is convex, so there is no symmetry for random weights to break.
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    return network


def mlp(recipe: Recipe, shape: Shape, outputs: int) -> nn.Module:
    return nn.Sequential(*_dense_layers(recipe, math.prod(shape), recipe.hidden, outputs))


def convnet(recipe: Recipe, shape: Shape, outputs: int) -> nn.Module:
    """Builds a convolutional block for each entry of `channels`, followed by dense layers."""
    in_channels, height, width = shape
    depths = recipe.convolutions
    if len(depths) == 1:
        depths = depths * len(recipe.channels)
    layers: list[nn.Module] = []
    for channels, depth in zip(recipe.channels, depths, strict=True):
        out_channels = _apply_width(recipe, channels)
        layers += _conv_block(recipe, in_channels, out_channels, depth)
        in_channels, height, width = out_channels, math.ceil(height / 2), math.ceil(width / 2)
    layers += _dense_layers(recipe, in_channels * height * width, recipe.hidden, outputs)
    # Batches arrive in this layout, in which convolutions run about twice as fast.
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


NETWORKS: dict[str, Callable[[Recipe, Shape, int], nn.Module]] = {
    "linear": linear,
    "mlp": mlp,
    "convnet": convnet,
}


def _conv_block(recipe: Recipe, in_channels: int, out_channels: int, depth: int) -> list[nn.Module]:
    """Returns `depth` convolutions. The first halves the image, so the rest cost a quarter."""
    layers: list[nn.Module] = []
    for position in range(depth):
        halves = position == 0
        stride = 2 if halves and recipe.pooling == "stride" else 1
        layers.append(
            nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=not recipe.batch_norm)
        )
        if halves and recipe.pooling == "max":
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        elif halves and recipe.pooling == "average":
            layers.append(nn.AvgPool2d(2, ceil_mode=True))
        if recipe.batch_norm:
            layers.append(nn.BatchNorm2d(out_channels))
        layers.append(nn.ReLU())
        in_channels = out_channels
    return layers


def _dense_layers(recipe: Recipe, inputs: int, hidden: Shape, outputs: int) -> list[nn.Module]:
    """Returns the layers of an MLP. With no hidden layer, dropout acts on its inputs."""
    layers: list[nn.Module] = [nn.Flatten()]
    for size in hidden:
        units = _apply_width(recipe, size)
        layers.append(nn.Linear(inputs, units, bias=not recipe.batch_norm))
        if recipe.batch_norm:
            layers.append(nn.BatchNorm1d(units))
        layers.append(nn.ReLU())
        if recipe.dropout:
            layers.append(nn.Dropout(recipe.dropout))
        inputs = units
    if recipe.dropout and not hidden:
        layers.append(nn.Dropout(recipe.dropout))
    layers.append(nn.Linear(inputs, outputs))
    return layers


def _apply_width(recipe: Recipe, size: int) -> int:
    return max(1, round(size * recipe.width))


def user_network(recipe: Recipe, shape: Shape, outputs: int) -> nn.Module:
    """Builds the network of `model: module:function`, and checks it on a batch of two."""
    build = user_code.load_function(recipe.model)
    contract = (
        f"model: {recipe.model} is called with the input's shape {shape} and the number of "
        f"outputs, {outputs}, and must return a torch.nn.Module that gives that many scores"
    )
    try:
        network = build(shape, outputs)
        frozen_layers = _find_frozen_layers(network)
        network.eval()
        with torch.no_grad():
            logits_shape = tuple(network(torch.zeros(2, *shape)).shape)
    except Exception as error:
        raise UserError(f"{contract}. It raised {error!r}.") from error
    if logits_shape != (2, outputs):
        raise UserError(f"{contract}. For two images it gave the shape {logits_shape}.")
    if not penalised_weights(network):
        raise UserError(f"{contract}. It has no weights to train.")

    def before_forward(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        # Each call of train() puts the frozen layers back in training mode.
        for layer in frozen_layers:
            layer.training = False
        # Batches are channels-last, on which the common x.view(len(x), -1) fails.
        return inputs[0].clone(memory_format=torch.contiguous_format)

    network.register_forward_pre_hook(before_forward)
    return network.train()


def _find_frozen_layers(network: nn.Module) -> list[nn.Module]:
    """Returns the layers that the user left in eval mode, and batch norms that do not train."""
    frozen = []
    for layer in network.modules():
        trains = [parameter.requires_grad for parameter in layer.parameters(recurse=False)]
        is_frozen_norm = getattr(layer, "track_running_stats", False) and trains and not any(trains)
        if is_frozen_norm or (network.training and not layer.training):
            frozen.append(layer)
    return frozen


# A pretrained network, cut in two for fine-tuning.


class FrozenBackbone(nn.Module):
    """The layers of a pretrained network that come before its last `fine_tune` blocks.

    With `fine_tune: all` there are none, and it only resizes and normalises the images.
    """

    def __init__(self, recipe: Recipe, image_shape: Shape) -> None:
        super().__init__()
        self.preprocessor, self.network = load_with_preprocessor(
            recipe.model, recipe.encoder_size, image_shape
        )
        if recipe.fine_tunes_all:
            self.network = None
            return
        sample = torch.arange(math.prod(image_shape)).view(1, *image_shape).to(torch.uint8)
        uncut_features = self.network(self.preprocessor(sample))
        _, trained_names = _divide_layers(self.network, recipe)
        for name in trained_names:
            self.network.set_submodule(name, nn.Identity())

        # The cut goes by layer names, so check that the two parts still compute the whole.
        try:
            features = FineTunedBlocks(recipe, outputs=1).features(self(sample))
            is_same = torch.allclose(features, uncut_features, atol=1e-3)
        except ARCHITECTURE_ERRORS:
            is_same = False
        if not is_same:
            raise UserError(
                f"model: fitgap cannot part {recipe.model} into frozen and trained blocks. Use it "
                f"frozen, as features: {recipe.model}, or fine-tune a ViT, ResNet or ConvNeXt."
            )

    def forward(self, inputs: Tensor) -> Tensor:
        """Maps bytes (n, height, width, channels) to activations. Activations pass unchanged."""
        if inputs.dtype != torch.uint8:
            return inputs
        batch = self.preprocessor(inputs)
        return batch if self.network is None else self.network.forward_features(batch)

    def train(self, mode: bool = True) -> Self:
        """Stays in eval mode."""
        return super().train(False)

    def state_dict(self, *_: Any, **__: Any) -> Any:
        """Returns no weights: a trial stores only the checksum of the published ones."""
        return {}


class FineTunedBlocks(nn.Module):
    """A pretrained network's last `fine_tune` blocks and its pooling, with a new linear head.

    Every parameter is an offset from a starting value: the pretrained weight or, in the head, the
    linear probe's. So weight decay pulls toward the start (L2-SP), and a trial stores only what it
    changed.
    """

    def __init__(self, recipe: Recipe, outputs: int) -> None:
        super().__init__()
        network, width = load_pretrained(recipe.model), pooled_width(recipe.model)
        frozen_names, trained_names = _divide_layers(network, recipe)
        self.blocks = nn.Sequential(*map(network.get_submodule, trained_names))

        # Without its layers and embeddings, the network is only its `forward_head`.
        for name in frozen_names + trained_names:
            network.set_submodule(name, nn.Identity())
        for name, _ in list(network.named_parameters(recurse=False)):
            setattr(network, name, None)
        self.pooling: TimmNetwork = network

        self.standardiser = Standardiser(torch.zeros(width), torch.ones(width))
        self.head = nn.Linear(width, outputs)
        _parametrise_as_offsets(self.blocks, store_start=False)
        _parametrise_as_offsets(self.pooling, store_start=False)
        _parametrise_as_offsets(self.head, store_start=True)
        self.eval()

    def features(self, activations: Tensor) -> Tensor:
        """Maps the output of `FrozenBackbone` to pooled features (n, width)."""
        return self.pooling.forward_head(self.blocks(activations))

    def classify(self, features: Tensor) -> Tensor:
        return self.head(self.standardiser(features))

    def forward(self, activations: Tensor) -> Tensor:
        return self.classify(self.features(activations))

    def train(self, mode: bool = True) -> Self:
        """Stays in eval mode. If batch norm's statistics moved, no decay could undo the change."""
        return super().train(False)

    @torch.no_grad()
    def load_probe(self, probe: dict[str, Tensor]) -> None:
        """Starts the head from the stored weights of a linear trial on `features`."""
        for name, buffer in self.standardiser.named_buffers():
            buffer.copy_(probe[f"standardiser.{name}"])
        offsets: Any = self.head.parametrizations
        for name in ("weight", "bias"):
            offsets[name][0].start.copy_(probe[f"network.1.{name}"])


class FineTunedNetwork(nn.Module):
    """A whole pretrained convnet, with a new linear head. Its batch norms train too.

    As in `FineTunedBlocks`, the pretrained weights train as offsets.
    """

    def __init__(self, recipe: Recipe, outputs: int) -> None:
        super().__init__()
        self.network = load_pretrained(recipe.model).to(memory_format=torch.channels_last)
        if has_fixed_size(self.network) or hasattr(self.network, "set_input_size"):
            raise UserError(
                f"fine_tune: all is for convolutional networks. For {recipe.model}, write how many "
                "of its last blocks to train."
            )
        _parametrise_as_offsets(self.network, store_start=False)
        self.head = nn.Linear(pooled_width(recipe.model), outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.train()

    def features(self, images: Tensor) -> Tensor:
        """Maps normalised images (n, 3, size, size) to pooled features (n, width)."""
        return self.network(images.contiguous(memory_format=torch.channels_last))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


class Offset(nn.Module):
    """A parametrisation: the weight is a fixed `start` plus a trained offset, at first zero."""

    start: Tensor

    def __init__(self, start: Tensor, store_start: bool) -> None:
        super().__init__()
        self.register_buffer("start", start.detach().clone(), persistent=store_start)

    def forward(self, offset: Tensor) -> Tensor:
        return self.start + offset.view(self.start.shape)

    def right_inverse(self, weight: Tensor) -> Tensor:
        # A matrix, because `penalised_weights` skips vectors and every offset must be penalised.
        return (weight - self.start).reshape(1, -1)


def _parametrise_as_offsets(module: nn.Module, store_start: bool) -> None:
    module.requires_grad_(True)
    for layer in list(module.modules()):
        for name, parameter in list(layer.named_parameters(recurse=False)):
            parametrize.register_parametrization(layer, name, Offset(parameter, store_start))


def _divide_layers(network: TimmNetwork, recipe: Recipe) -> tuple[list[str], list[str]]:
    """Returns the names of the layers that stay frozen, and of those that train."""
    is_block = dict(_walk_layers(network))
    names = list(is_block)
    blocks = [name for name in names if is_block[name]]
    count = len(blocks) if recipe.fine_tune == "all" else recipe.fine_tune
    if count > len(blocks):
        raise UserError(
            f"fine_tune: {recipe.model} has {len(blocks)} blocks that fitgap can train. Lower it, "
            f"or use the network frozen, as features: {recipe.model}."
        )
    cut = names.index(blocks[-count])
    return names[:cut], names[cut:]


def _walk_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """Yields the name of each layer before the head, in order, and whether it is a block."""
    is_nested = bool(prefix)
    for name, child in module.named_children():
        if not is_nested and name in HEAD_NAMES:
            return
        holds_layers = isinstance(child, nn.Sequential) or hasattr(child, "blocks")
        is_stage = is_nested and name.isdigit() and holds_layers
        if is_stage or BLOCK_CONTAINER_NAME.fullmatch(name):
            yield from _walk_layers(child, f"{prefix}{name}.")
        else:
            yield prefix + name, is_nested and name != "downsample"


# A network's size, for estimates of time and memory.


class LayerOutput(NamedTuple):
    """A layer, and how many numbers it outputs for one example."""

    layer: nn.Module
    size: int


def layer_outputs(network: nn.Module, input_shape: Shape) -> list[LayerOutput]:
    """Runs the network once in eval mode, and lists the output of every module that it calls.

    `input_shape` is as the data set holds it: (height, width, channels), (tokens, d) or (d,).
    """
    batch = torch.zeros(2, *input_shape)
    if batch.ndim == 4:
        batch = batch.movedim(-1, 1).contiguous()
    outputs = []

    def record(layer: nn.Module, _: Any, output: Any) -> None:
        if torch.is_tensor(output):
            outputs.append(LayerOutput(layer, output.numel() // len(batch)))

    with ExitStack() as hooks, torch.no_grad():
        for layer in network.modules():
            hooks.enter_context(layer.register_forward_hook(record))
        network.eval()(batch)
    return outputs
