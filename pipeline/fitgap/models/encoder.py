"""A frozen network that turns images into features."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fitgap.config.recipe import ENCODER_SIDE
from fitgap.errors import UserError
from fitgap.models.pretrained import pretrained

MIDDLE_LAYERS = 4


class Feed(nn.Module):
    """Bytes (n, height, width, channels), as the network was fed in its own training."""

    mean: Tensor
    deviation: Tensor
    down: Tensor
    across: Tensor

    def __init__(self, config: dict[str, Any], shape: tuple[int, ...], side: int, way: str) -> None:
        super().__init__()
        for name, key in (("mean", "mean"), ("deviation", "std")):
            self.register_buffer(name, 255 * torch.tensor(config[key])[:, None, None])
        # As matrices, which export to ONNX just as they are.
        for name, own in zip(("down", "across"), shape, strict=False):
            scaled = F.interpolate(
                torch.eye(own)[None, None], (side, own), mode=way, antialias=True
            )
            self.register_buffer(name, scaled[0, 0])
        self.resizes = tuple(shape[:2]) != (side, side)

    def forward(self, images: Tensor) -> Tensor:
        batch = images.permute(0, 3, 1, 2).float()
        if self.resizes:
            batch = (self.down @ batch @ self.across.T).clamp(0, 255)
        return (batch - self.mean) / self.deviation


def fed_network(
    name: str, size: int | None, shape: tuple[int, ...], format_1: bool = False
) -> tuple[Feed, Any]:
    """For images of this shape. Format 1 scaled them bilinearly, to the network's own size."""
    import timm

    network = pretrained(name)
    config = timm.data.resolve_model_data_config(network)
    own = config["input_size"][1]
    adapts = hasattr(network, "set_input_size") or not network.pretrained_cfg["fixed_input_size"]
    side = size or (own if format_1 or not adapts else min(own, max(ENCODER_SIDE, *shape[:2])))
    if side != own and not adapts:
        raise UserError(f"encoder_size: {name} takes only {own} pixels. Remove the key.")
    if side != own and hasattr(network, "set_input_size"):
        # A transformer would not see the pixels beyond its last whole patch.
        patch = getattr(getattr(network, "patch_embed", None), "patch_size", (1,))[0]
        side = patch * max(1, round(side / patch))
        network.set_input_size(img_size=(side, side))
    way = "bicubic" if config["interpolation"] == "bicubic" and not format_1 else "bilinear"
    return Feed(config, shape, side, way), network.to(memory_format=torch.channels_last)


class Encoder(nn.Module):
    """Its pooled output. With `middle`, then each channel's peak at four depths."""

    def __init__(self, feed: Feed, network: Any, middle: bool) -> None:
        super().__init__()
        self.feed, self.network, self.depths = feed, network, list[int]()
        if middle and not hasattr(network, "forward_intermediates"):
            raise UserError("layers: timm does not give this encoder's middle layers. Write last.")
        if middle:
            count = len(network.feature_info)
            ends = (round(count * part / MIDDLE_LAYERS) for part in range(1, MIDDLE_LAYERS + 1))
            self.depths = sorted({max(0, end - 1) for end in ends})

    def forward(self, images: Tensor) -> Tensor:
        batch = self.feed(images)
        if not self.depths:
            return self.network(batch)
        last, maps = self.network.forward_intermediates(batch, indices=self.depths, norm=True)
        # A small defect hardly moves a mean, but it makes a peak.
        return torch.cat([self.network.forward_head(last), *(at.amax((2, 3)) for at in maps)], 1)
