"""Spares a stage the libraries that Lightning imports and fitgap never uses.

torchmetrics brings SciPy, matplotlib and torchvision, and PyTorch's compiler brings SymPy: together
twice as long as PyTorch itself. Lightning only asks whether something is of their classes.
"""

import importlib
import importlib.metadata
import sys
from types import ModuleType
from typing import Any

UNUSED = {"torchmetrics": ("Metric", "MetricCollection"), "torch._dynamo": ("OptimizedModule",)}
_unmarked: Any = lambda method: method  # noqa: E731


def import_lightning_lightly() -> None:
    """For fitgap's own processes only. A later import of those libraries gets the real ones."""
    import torch

    stand_ins = {name: ModuleType(name) for name in UNUSED if name not in sys.modules}
    for name, module in stand_ins.items():
        vars(module).update({kind: type(kind, (), {}) for kind in UNUSED[name]})
        vars(module)["__version__"] = importlib.metadata.version(name.partition(".")[0])
    sys.modules.update(stand_ins)
    # One of Lightning's methods is marked as not to be compiled, which would ask the compiler.
    mark, torch.compiler.disable = torch.compiler.disable, _unmarked
    try:
        importlib.import_module("fitgap.learning.lightning")
    finally:
        torch.compiler.disable = mark
        for name in stand_ins:
            del sys.modules[name]
