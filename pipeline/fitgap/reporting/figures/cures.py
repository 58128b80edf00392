# SHIM fitgap.reporting.figures.cures -> fitgap.reporting.figures.save_* (the whole file)
# ruff: noqa
from fitgap.reporting.figures.training import plot_cure_effects as effects
from fitgap.reporting.figures.training import plot_learning_curve as learning_curve
