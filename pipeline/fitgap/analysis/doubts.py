# SHIM fitgap.analysis.doubts -> fitgap.analysis.data_checks (the whole file)
# ruff: noqa: F401
from fitgap.analysis.data_checks import find_label_issues as doubts
