# SHIM fitgap.models.fine_tuning -> fitgap.models.networks
from fitgap.models.networks import FineTunedBlocks, FrozenBackbone

Tail = FineTunedBlocks
Trunk = FrozenBackbone
