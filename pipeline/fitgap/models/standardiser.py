# SHIM fitgap.models.standardiser -> fitgap.models.networks
from fitgap.models.networks import Standardiser

__all__ = ["Standardiser"]
