"""A call's arguments, as the params.yaml that would say the same."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fitgap.api import functions
from fitgap.config.params import DataConfig
from fitgap.data.sources import NAMED_SOURCES
from fitgap.errors import UserError

IN_MEMORY = "given to fitgap.study"
# What a study sweeps if it is told neither a decay nor a sweep.
DECAYS = {"linear": [1e-4, 1e-3, 0.01, 0.1, 1, 10], "network": [0, 1e-3, 0.01, 0.1]}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if callable(value):
        return functions.register(value)
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return _plain(value.tolist()) if hasattr(value, "tolist") else value


def tree(source: Any, name: str, keys: dict[str, Any], sections: dict[str, Any]) -> dict[str, Any]:
    """`source` is None for images in memory. Keys of `data` may also stand among `keys`."""
    for section, given in sections.items():
        if given is not None and not isinstance(given, Mapping):
            raise UserError(f"{section} should be a dict of that section's keys, not {given!r}.")
    data = {key: at for key, at in keys.items() if key in DataConfig.model_fields}
    keys = {key: at for key, at in keys.items() if key not in data}
    if source is None:
        source = IN_MEMORY
    elif source not in NAMED_SOURCES and Path(source).expanduser().exists():
        source = os.path.abspath(Path(source).expanduser())  # noqa: PTH100
    if keys.keys().isdisjoint(("sweep", "weight_decay")):
        linear = isinstance(model := keys.get("model", "linear"), str) and model == "linear"
        keys["sweep"] = {"weight_decay": DECAYS["linear" if linear else "network"]}
    data |= dict(sections["data"] or {}) | {"source": source}
    if isinstance(data.get("corrections"), str | os.PathLike):
        data["corrections"] = Path(data["corrections"]).expanduser().resolve()
    given = {key: at for key, at in sections.items() if at} | {"data": data}
    return _plain(given | {"studies": {name: keys}})


@contextmanager
def as_arguments(study: str) -> Iterator[None]:
    """Messages name a key as the caller wrote it, since the caller has no params.yaml."""
    try:
        yield
    except UserError as error:
        place = rf"^(params\.yaml: )?(studies\.{re.escape(str(study))}(\.|: ))?"
        error.args = (re.sub(place, "", str(error).removeprefix("data.source: ")),)
        raise error.with_traceback(None) from error.__cause__
