# SHIM fitgap.reporting.figures.studies -> fitgap.reporting.figures.save_* (the whole file)
# ruff: noqa
from fitgap.reporting.figures.overview import plot_claims as studies_compared
from fitgap.reporting.figures.overview import plot_overview as overview
