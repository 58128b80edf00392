# SHIM fitgap.analysis.classes -> fitgap.analysis.study (the whole file)
# ruff: noqa: F401
from fitgap.analysis.study import class_errors
