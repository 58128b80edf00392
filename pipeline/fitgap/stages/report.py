"""Selects, computes the statistics, and draws."""

from fitgap.data.partition import Partition
from fitgap.project import paths
from fitgap.reporting.report import write_report
from fitgap.reporting.study import StudyView
from fitgap.results import StudyResults
from fitgap.settings.params import Params


def run(params: Params) -> list[StudyView]:
    # By params.yaml, not by folder: a removed study's folder stays behind.
    studies = [StudyResults.load(paths.here(paths.MODELS) / name) for name in params.studies]
    partition = Partition.load()
    return write_report(
        paths.here(paths.REPORTS), studies, partition.copies, partition.sides, params
    )
