"""Shows how much an image classifier overfits, and what cures it."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fitgap.api import Found, Model, fit, load, study
    from fitgap.errors import UserError

__all__ = ["Found", "Model", "UserError", "fit", "load", "study"]

# These libraries read their switches when first imported, so the switches are set here.
NO_TELEMETRY = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "DVC_NO_ANALYTICS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
for _name, _value in NO_TELEMETRY.items():
    os.environ.setdefault(_name, _value)


def __getattr__(name: str) -> Any:
    """Imports the public names on first use, so that `import fitgap` does not import torch."""
    if name in __all__:
        return getattr(importlib.import_module("fitgap.api"), name)
    raise AttributeError(f"module 'fitgap' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
