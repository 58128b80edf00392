# SHIM fitgap.reporting.figures.sheets -> fitgap.reporting.figures.save_* (the whole file)
# ruff: noqa
from fitgap.reporting.figures.overview import plot_sample_images as samples
