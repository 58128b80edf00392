"""A pretrained network by its timm name: from the local cache, or else from huggingface.co."""

import copy
import difflib
import functools
import hashlib
import re
from typing import Any

import torch

from fitgap.errors import UserError
from fitgap.text.logs import errors_only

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

    known = timm.list_pretrained()
    if name not in known and not any(one.startswith(f"{name}.") for one in known):
        others = "pixels, hog" if key == "features" else "linear, mlp, convnet"
        nearest = difflib.get_close_matches(name, known, n=1)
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


def _sources(place: str) -> list[Any]:
    """Functions that each tell timm where to find the weights. No host is asked for a kept file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(kept := place and try_to_load_from_cache(place, WEIGHTS), str) and kept:
        return [lambda: {"file": kept, "custom_load": False}]
    if place not in AUTHORS_COPIES:
        return [dict]
    if isinstance(kept := try_to_load_from_cache(AUTHORS_COPIES[place], WEIGHTS), str):
        return [lambda: {"state_dict": _in_timms_names(kept)}]
    fetch = functools.partial(hf_hub_download, AUTHORS_COPIES[place], WEIGHTS)
    return [dict, lambda: {"state_dict": _in_timms_names(fetch())}]


@functools.lru_cache(2)
def _loaded(name: str) -> Any:
    import timm

    check_encoder(name)
    for source in _sources(timm.get_pretrained_cfg(name).hf_hub_id or ""):
        try:
            with errors_only("huggingface_hub"), torch.random.fork_rng(devices=[]):
                given = {"num_classes": 0, "pretrained_cfg_overlay": source()}
                return timm.create_model(name, pretrained=True, **given).eval()
        # Each HTTP client and file format has errors of its own.
        except Exception as error:
            failure = error
    cause = f"{type(failure).__name__}: {str(failure).partition('. ')[0]}"
    raise UserError(
        f"The weights of {name} could not be loaded from huggingface.co or its local cache. "
        f"Check the network. ({cause})"
    ) from failure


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
