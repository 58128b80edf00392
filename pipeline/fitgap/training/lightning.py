"""Lightning, as all of fitgap imports it."""

import os

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.exceptions import SIGTERMException

__all__ = ["LightningEnvironment", "LightningModule", "SIGTERMException", "Trainer"]

# Importing it sets this, after which PyTorch only counts cards, and calls one available even if
# its driver is too old to start. Lightning then fails on it, though it trains on the CPU.
os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
