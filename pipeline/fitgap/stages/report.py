"""Selects, computes the statistics, and draws."""

from fitgap.data.dataset import Dataset
from fitgap.data.leaks import Copies
from fitgap.data.splitting import Sides
from fitgap.project import paths
from fitgap.reporting.report import write_report
from fitgap.reporting.study import StudyView
from fitgap.results import StudyResults
from fitgap.settings.params import Params


def run(params: Params) -> list[StudyView]:
    # By params.yaml, not by folder: a removed study's folder stays behind.
    studies = [StudyResults.load(paths.here(paths.MODELS) / name) for name in params.studies]
    copies = Copies.load(paths.here(paths.SPLIT), Dataset.load(paths.here(paths.DECODED)))
    return write_report(
        paths.here(paths.REPORTS), studies, copies, Sides.load(paths.here(paths.SPLIT))
    )
