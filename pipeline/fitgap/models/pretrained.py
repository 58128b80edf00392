"""A pretrained network by its timm name: from the local cache, or else from huggingface.co."""

import copy
import difflib
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import torch

from fitgap.errors import NO_SPACE_ERRNOS, UserError
from fitgap.utils.console import quiet_loggers

WEIGHTS = "model.safetensors"
# The same weights as their authors publish them, for where timm's copy cannot be reached.
AUTHORS_COPIES = {"timm/vit_small_patch14_dinov2.lvd142m": "facebook/dinov2-small"}
AUTHORS_NAMES = {
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.": "",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention\.query": "attn.qkv",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"layernorm": "norm",
}


def check_encoder(name: str, key: str = "features") -> None:
    import timm

    try:
        known = timm.is_model(name) and getattr(timm.get_pretrained_cfg(name), "has_weights", True)
    except RuntimeError:
        # A known network with an unknown tag.
        known = False
    if not known:
        others = "pixels, hog" if key == "features" else "linear, mlp, convnet"
        nearest = difflib.get_close_matches(name, timm.list_pretrained(), n=1)
        raise UserError(
            f"{key}: {name} is not {others}, module:function or an encoder that timm knows. "
            + (f"Did you mean {nearest[0]}?" if nearest else "Try resnet18.a1_in1k.")
        )


def _in_timms_names(path: str) -> dict[str, torch.Tensor]:
    from safetensors.torch import load_file

    given, renamed = load_file(path), {}
    for name, tensor in given.items():
        if ".query." in name:
            parts = (name.replace("query", part) for part in ("query", "key", "value"))
            tensor = torch.cat([given[part] for part in parts])
        if not re.search(r"mask_token|\.key\.|\.value\.", name):
            for pattern, own in AUTHORS_NAMES.items():
                name = re.sub(pattern, own, name)
            renamed[name] = tensor
    return renamed


def _fetched(place: str) -> str:
    """The path of its weights. No host is asked for a file that is kept."""
    import huggingface_hub as hub
    from safetensors import SafetensorError, safe_open

    if isinstance(kept := hub.try_to_load_from_cache(place, WEIGHTS), str):
        try:
            safe_open(kept, "pt")
        except SafetensorError:
            raise UserError(
                f"{Path(kept).resolve()} is damaged. Delete that file, and it is downloaded again."
            ) from None
        return kept
    # With no network this fails at once, where a download would try again and again.
    hub.get_hf_file_metadata(hub.hf_hub_url(place, WEIGHTS))
    return hub.hf_hub_download(place, WEIGHTS)


def _where(place: str | None) -> dict[str, Any]:
    """Tells timm where the weights are. It finds those of other formats and hosts by itself."""
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return {"file": _fetched(place), "custom_load": False} if place else {}
    except Exception as error:
        if place in AUTHORS_COPIES and not isinstance(error, UserError):
            return {"state_dict": _in_timms_names(_fetched(AUTHORS_COPIES[place]))}
        if isinstance(error, EntryNotFoundError):
            return {}
        raise


def _cause(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and (error.filename or error.errno in NO_SPACE_ERRNOS):
        return f"Free some space or allow access, or set HF_HOME to another folder. ({error})"
    cause = f"{type(error).__name__}: {str(error).partition('. ')[0]}"
    return f"They come from huggingface.co, so check the network. ({cause})"


@functools.lru_cache(2)
def _loaded(name: str) -> Any:
    import timm

    check_encoder(name)
    try:
        with quiet_loggers("huggingface_hub"), torch.random.fork_rng(devices=[]):
            where = _where(getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None))
            given = {"num_classes": 0, "pretrained_cfg_overlay": where}
            return timm.create_model(name, pretrained=True, **given).eval()
    # Each HTTP client and file format has errors of its own.
    except Exception as error:
        raise UserError(f"The weights of {name} could not be loaded. {_cause(error)}") from error


def pretrained(name: str) -> Any:
    """A copy of its own, without a classifier, that no gradient reaches."""
    return copy.deepcopy(_loaded(name)).requires_grad_(False)


def encoder_checksum(name: str) -> str:
    """Of its weights: a publisher can change what a name stands for."""
    hasher = hashlib.sha256()
    for key, tensor in sorted(_loaded(name).state_dict().items()):
        hasher.update(key.encode() + tensor.numpy().tobytes())
    return hasher.hexdigest()


def pooled_width(name: str) -> int:
    network = _loaded(name)
    return int(getattr(network, "head_hidden_size", network.num_features))
