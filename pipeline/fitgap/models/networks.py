"""Networks. Each maps a standardised batch, (n, channels, height, width) or (n, d), to scores."""

import math
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import nn

from fitgap.config import user_code
from fitgap.config.recipe import Recipe
from fitgap.errors import UserError
from fitgap.models.fine_tuning import Tail
from fitgap.models.objective import penalised_weights

Shape = tuple[int, ...]


def _widened(size: int, recipe: Recipe) -> int:
    return max(1, round(size * recipe.width))


def _dense_layers(recipe: Recipe, inputs: int, hidden: Shape, outputs: int) -> list[nn.Module]:
    dropout = [nn.Dropout(recipe.dropout)] if recipe.dropout else []
    layers: list[nn.Module] = [nn.Flatten()]
    for size in (_widened(size, recipe) for size in hidden):
        layers.append(nn.Linear(inputs, size, bias=not recipe.batch_norm))
        layers += [nn.BatchNorm1d(size)] if recipe.batch_norm else []
        layers += [nn.ReLU(), *dropout]
        inputs = size
    return [*layers, *([] if hidden else dropout), nn.Linear(inputs, outputs)]


def linear(recipe: Recipe, shape: Shape, outputs: int) -> nn.Module:
    network = nn.Sequential(*_dense_layers(recipe, math.prod(shape), (), outputs))
    # The problem is convex, so there is no symmetry for random weights to break.
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    return network


def mlp(recipe: Recipe, shape: Shape, outputs: int) -> nn.Module:
    return nn.Sequential(*_dense_layers(recipe, math.prod(shape), recipe.hidden, outputs))


def convnet(recipe: Recipe, shape: Shape, outputs: int) -> nn.Module:
    """Each block halves the image at its first convolution, so what follows costs a quarter."""
    inputs, height, width = shape
    repeats = recipe.convolutions * (len(recipe.channels) // len(recipe.convolutions))
    layers: list[nn.Module] = []
    for block_channels, convolutions in zip(recipe.channels, repeats, strict=True):
        channels = _widened(block_channels, recipe)
        for position in range(convolutions):
            stride = 2 if position == 0 and recipe.pooling == "stride" else 1
            layers.append(nn.Conv2d(inputs, channels, 3, stride, 1, bias=not recipe.batch_norm))
            if position == 0 and recipe.pooling != "stride":
                pool = nn.MaxPool2d if recipe.pooling == "max" else nn.AvgPool2d
                layers.append(pool(2, ceil_mode=True))
            layers += [nn.BatchNorm2d(channels)] if recipe.batch_norm else []
            layers.append(nn.ReLU())
            inputs = channels
        height, width = math.ceil(height / 2), math.ceil(width / 2)
    layers += _dense_layers(recipe, inputs * height * width, recipe.hidden, outputs)
    # Batches arrive in this layout, in which convolutions run about twice as fast.
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def _frozen_layers(network: nn.Module) -> list[nn.Module]:
    """Those that its author left in eval mode, and norms whose parameters do not train."""

    def is_frozen(layer: nn.Module) -> bool:
        own = list(layer.parameters(recurse=False))
        fixed = own and not any(parameter.requires_grad for parameter in own)
        keeps_statistics = getattr(layer, "track_running_stats", False)
        return bool(keeps_statistics and fixed) or (network.training and not layer.training)

    return list(filter(is_frozen, network.modules()))


def users_network(recipe: Recipe, shape: Shape, outputs: int) -> nn.Module:
    build = user_code.load_function(recipe.model)
    contract = (
        f"model: {recipe.model} is called with the input's shape {shape} and the number of "
        f"outputs, {outputs}, and must return a torch.nn.Module that gives that many scores"
    )
    try:
        network = build(shape, outputs)
        frozen = _frozen_layers(network)
        network.eval()
        with torch.no_grad():
            scores = tuple(network(torch.zeros(2, *shape)).shape)
    except Exception as error:
        raise UserError(f"{contract}. It raised {error!r}.") from error
    if scores != (2, outputs):
        raise UserError(f"{contract}. For two images it gave the shape {scores}.")
    if not penalised_weights(network):
        raise UserError(f"{contract}. It has no weights to train.")
    # Batches are channels-last, on which the common x.view(len(x), -1) fails.
    network.register_forward_pre_hook(
        lambda _, inputs: inputs[0].clone(memory_format=torch.contiguous_format)
    )

    def keep_frozen(*_: object) -> None:
        for layer in frozen:
            layer.training = False

    # Every call of train() wakes them again.
    network.register_forward_pre_hook(keep_frozen)
    return network.train()


NETWORKS: dict[str, Callable[[Recipe, Shape, int], nn.Module]] = {
    "linear": linear,
    "mlp": mlp,
    "convnet": convnet,
}


def build_network(recipe: Recipe, shape: Shape, outputs: int, seed: int) -> nn.Module:
    """The seed alone decides the first weights, so a sweep's trials start from the same point."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if recipe.fine_tunes:
            return Tail(recipe, outputs)
        return NETWORKS.get(recipe.model, users_network)(recipe, shape, outputs)


def layer_outputs(network: nn.Module, shape: tuple[int, ...]) -> list[tuple[nn.Module, int]]:
    """Each layer with how many numbers it gives for one input."""
    made = []
    with ExitStack() as hooks, torch.no_grad():
        for layer in network.modules():
            hooks.enter_context(layer.register_forward_hook(lambda *seen: made.append(seen[::2])))
        network.eval()(torch.zeros(2, shape[-1], *shape[:-1]))
    return [(own, output.numel() // 2) for own, output in made if torch.is_tensor(output)]
