# SHIM fitgap.analysis.promotion -> fitgap.analysis.comparison (the whole file)
# ruff: noqa: F401
from fitgap.analysis.comparison import Comparison as Duel
from fitgap.analysis.comparison import Outcome, decide
