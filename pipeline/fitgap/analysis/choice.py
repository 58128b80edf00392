# SHIM fitgap.analysis.choice -> fitgap.analysis.selection (the whole file)
# ruff: noqa: F401
from fitgap.analysis.selection import (
    Scorer,
    Setting,
    delivered_problem,
    diverged_settings,
    selection_role,
)
from fitgap.analysis.selection import best_setting as winner
from fitgap.analysis.selection import delivered_trial as delivered
from fitgap.analysis.selection import group_settings as by_problem
from fitgap.data.dataset import Dataset


def Judge(dataset: Dataset, metric: str) -> Scorer:
    return Scorer(metric, dataset.groups)
