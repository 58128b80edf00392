# SHIM fitgap.analysis.mistakes -> fitgap.analysis.uncertainty (the whole file)
# ruff: noqa: F401
from fitgap.analysis.uncertainty import Mistakes
