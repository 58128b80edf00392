# SHIM fitgap.analysis.operating -> fitgap.analysis.performance (the whole file)
# ruff: noqa: F401
from fitgap.analysis.performance import threshold_for_recall
