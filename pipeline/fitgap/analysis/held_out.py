# SHIM fitgap.analysis.held_out -> fitgap.analysis.calibration (the whole file)
# ruff: noqa: F401
from fitgap.analysis.calibration import trial_temperature as temperature
