"""Pretrained networks from timm: loading them, feeding them images, and reading their features.

timm is imported inside functions. It is slow to import, and a served model that has no pretrained
network does not install it.
"""

import copy
import difflib
import functools
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from fitgap.config.recipe import DEFAULT_ENCODER_SIZE
from fitgap.errors import NO_SPACE_ERRNOS, UserError
from fitgap.models.resizing import interpolation_matrix

WEIGHTS_FILE = "model.safetensors"
# The same weights as their authors publish them, for hub mirrors and caches that lack timm's.
AUTHORS_REPOSITORIES = {"timm/vit_small_patch14_dinov2.lvd142m": "facebook/dinov2-small"}
# From the authors' names of parameters, as regular expressions, to timm's.
TIMM_PARAMETER_NAMES = {
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.": "",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention\.query": "attn.qkv",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"layernorm": "norm",
}
# `layers: middle` reads the network at this many evenly spaced depths.
MIDDLE_DEPTHS = 4

# timm's networks are Modules with further methods, which no common base class declares.
TimmNetwork = Any


def check_encoder(name: str, key: str = "features") -> None:
    """Refuses a name for which timm has no weights. `key` is the study's key that holds it."""
    import timm

    try:
        known = timm.is_model(name) and getattr(timm.get_pretrained_cfg(name), "has_weights", True)
    except RuntimeError:
        # A known architecture with an unknown tag.
        known = False
    if known:
        return
    built_in = "pixels, hog" if key == "features" else "linear, mlp, convnet"
    nearest = difflib.get_close_matches(name, timm.list_pretrained(), n=1)
    advice = f"Did you mean {nearest[0]}?" if nearest else "Try resnet18.a1_in1k."
    raise UserError(
        f"{key}: {name} is not {built_in}, module:function or an encoder that timm knows. {advice}"
    )


def load_pretrained(name: str) -> TimmNetwork:
    """Returns a frozen copy of the network, without its classifier. The caller may change it."""
    return copy.deepcopy(_load_once(name)).requires_grad_(False)


def encoder_checksum(name: str) -> str:
    """Returns a hash of the weights. Trials store it, since a publisher can replace them."""
    hasher = hashlib.sha256()
    for key, tensor in sorted(_load_once(name).state_dict().items()):
        hasher.update(key.encode() + tensor.numpy().tobytes())
    return hasher.hexdigest()


def pooled_width(name: str) -> int:
    """Returns the number of features in the network's pooled output."""
    network = _load_once(name)
    return int(getattr(network, "head_hidden_size", network.num_features))


@functools.lru_cache(2)
def _load_once(name: str) -> TimmNetwork:
    """Returns the network that all callers share, from the local cache or else huggingface.co."""
    import timm

    check_encoder(name)
    repository = getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None)
    try:
        # Building a network draws random weights, which must not move the caller's generator.
        with _quiet_hub(), torch.random.fork_rng(devices=[]):
            overlay = _weights_overlay(repository) if repository else {}
            network = timm.create_model(
                name, pretrained=True, num_classes=0, pretrained_cfg_overlay=overlay
            )
    # Each HTTP client and file format has its own exceptions.
    except Exception as error:
        advice = _explain_load_error(error)
        raise UserError(f"The weights of {name} could not be loaded. {advice}") from error
    return network.eval()


@contextmanager
def _quiet_hub() -> Iterator[None]:
    """Hides the hub's warnings. `utils.console` would need rich, which a served model lacks."""
    from huggingface_hub import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _weights_overlay(repository: str) -> dict[str, Any]:
    """Returns the options that point timm to cached weights, or none if it has to download them.

    Left alone, timm asks the host even about a cached file, and keeps retrying with no network.
    """
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError

    path = hub.try_to_load_from_cache(repository, WEIGHTS_FILE)
    if isinstance(path, str):
        _check_weights_file(path)
        return {"file": path, "custom_load": False}
    # This request fails at once with no network. If only the file is missing, timm finds another.
    try:
        with suppress(EntryNotFoundError):
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, WEIGHTS_FILE))
    except Exception:
        if repository not in AUTHORS_REPOSITORIES:
            raise
        return {"state_dict": _load_authors_weights(AUTHORS_REPOSITORIES[repository])}
    return {}


def _load_authors_weights(repository: str) -> dict[str, Tensor]:
    """Returns DINOv2's weights from its authors' repository, under timm's names."""
    from huggingface_hub import hf_hub_download

    path = _weights_overlay(repository).get("file") or hf_hub_download(repository, WEIGHTS_FILE)
    weights, renamed = load_file(path), {}
    for name, tensor in weights.items():
        if re.search(r"mask_token|\.key\.|\.value\.", name):
            continue
        if ".query." in name:
            # timm holds the three projections as one matrix.
            parts = (name.replace("query", part) for part in ("query", "key", "value"))
            tensor = torch.cat([weights[part] for part in parts])
        for pattern, replacement in TIMM_PARAMETER_NAMES.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed


def _check_weights_file(path: str) -> None:
    try:
        safe_open(path, "pt")
    except SafetensorError:
        # The cache's path is a link, and deleting only the link would leave the damage.
        raise UserError(
            f"{Path(path).resolve()} is damaged. Delete that file, and it is downloaded again."
        ) from None


def _explain_load_error(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and (error.filename or error.errno in NO_SPACE_ERRNOS):
        return f"Free some space or allow access, or set HF_HOME to another folder. ({error})"
    first_sentence = str(error).partition(". ")[0]
    cause = f"{type(error).__name__}: {first_sentence}"
    return f"They come from huggingface.co, so check the network. ({cause})"


class Preprocessor(nn.Module):
    """Resizes and normalises images as in a network's pretraining.

    It maps bytes (n, height, width, channels) to floats (n, 3, size, size).
    """

    mean: Tensor
    std: Tensor
    row_matrix: Tensor
    column_matrix: Tensor

    def __init__(
        self, data_config: dict[str, Any], image_shape: tuple[int, ...], size: int, mode: str
    ) -> None:
        super().__init__()
        height, width = image_shape[:2]
        self.resizes = (height, width) != (size, size)
        self.register_buffer("mean", 255 * torch.tensor(data_config["mean"])[:, None, None])
        self.register_buffer("std", 255 * torch.tensor(data_config["std"])[:, None, None])
        self.register_buffer("row_matrix", interpolation_matrix(height, size, mode))
        self.register_buffer("column_matrix", interpolation_matrix(width, size, mode))

    def forward(self, images: Tensor) -> Tensor:
        batch = images.permute(0, 3, 1, 2).float()
        if self.resizes:
            batch = (self.row_matrix @ batch @ self.column_matrix.T).clamp(0, 255)
        # Broadcasting turns a grey image into three channels.
        return (batch - self.mean) / self.std


def load_with_preprocessor(
    name: str, size: int | None, image_shape: tuple[int, ...], format_1: bool = False
) -> tuple[Preprocessor, TimmNetwork]:
    """Returns a preprocessor for images of this shape, and the frozen network that it feeds.

    `size` is the recipe's `encoder_size`. Models stored in format 1 were trained on images that
    were scaled bilinearly, and by default to the network's native size.
    """
    import timm

    network = load_pretrained(name)
    data_config = timm.data.resolve_model_data_config(network)
    native_size = data_config["input_size"][1]
    can_set_size = hasattr(network, "set_input_size")
    takes_any_size = can_set_size or not network.pretrained_cfg["fixed_input_size"]

    if size is None:
        size = native_size
        if takes_any_size and not format_1:
            size = min(native_size, max(DEFAULT_ENCODER_SIZE, *image_shape[:2]))
    if size != native_size and not takes_any_size:
        raise UserError(f"encoder_size: {name} takes only {native_size} pixels. Remove the key.")
    if size != native_size and can_set_size:
        # Round to whole patches: a transformer ignores the pixels beyond its last one.
        patch_size = getattr(getattr(network, "patch_embed", None), "patch_size", (1,))[0]
        size = patch_size * max(1, round(size / patch_size))
        network.set_input_size(img_size=(size, size))

    mode = "bicubic" if data_config["interpolation"] == "bicubic" and not format_1 else "bilinear"
    preprocessor = Preprocessor(data_config, image_shape, size, mode)
    return preprocessor, network.to(memory_format=torch.channels_last)


class Encoder(nn.Module):
    """A frozen network that maps bytes (n, height, width, channels) to features (n, d).

    The features are its pooled output. With `middle`, each channel's maximum at several depths
    follows: a small defect hardly moves a mean, but it makes a peak.
    """

    def __init__(self, preprocessor: Preprocessor, network: TimmNetwork, middle: bool) -> None:
        super().__init__()
        self.preprocessor = preprocessor
        self.network = network
        self.middle_layers = _choose_middle_layers(network) if middle else []

    @classmethod
    def load(
        cls, name: str, size: int | None, image_shape: tuple[int, ...], layers: str, format_1: bool
    ) -> Self:
        """Builds the encoder for a recipe's `features`, `encoder_size` and `layers`."""
        preprocessor, network = load_with_preprocessor(name, size, image_shape, format_1)
        return cls(preprocessor, network, middle=layers == "middle")

    def forward(self, images: Tensor) -> Tensor:
        batch = self.preprocessor(images)
        if not self.middle_layers:
            return self.network(batch)
        last, feature_maps = self.network.forward_intermediates(
            batch, indices=self.middle_layers, norm=True
        )
        peaks = [feature_map.amax((2, 3)) for feature_map in feature_maps]
        return torch.cat([self.network.forward_head(last), *peaks], 1)


def _choose_middle_layers(network: TimmNetwork) -> list[int]:
    """Returns the index of the last layer in each of `MIDDLE_DEPTHS` equal parts of the network."""
    if not hasattr(network, "forward_intermediates"):
        raise UserError("layers: timm does not give this encoder's middle layers. Write last.")
    count = len(network.feature_info)
    ends = (round(count * part / MIDDLE_DEPTHS) for part in range(1, MIDDLE_DEPTHS + 1))
    return sorted({max(0, end - 1) for end in ends})
