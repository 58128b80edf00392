# SHIM fitgap.reporting.drawing -> fitgap.reporting.figures.save_* (the whole file)
# mypy: ignore-errors
# ruff: noqa
from fitgap.reporting import figures

Picture = figures.SavedFigure
Order = tuple


def drawn(orders, reports):
    return [[figures._save(one, reports, folder[8:]) for one in make()] for folder, make in orders]
