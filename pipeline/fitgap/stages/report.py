"""Selects, computes the statistics, and draws."""

from fitgap.analysis.study import StudyAnalysis
from fitgap.config import paths
from fitgap.config.params import Params
from fitgap.data.partition import Partition
from fitgap.reporting.report import write_report
from fitgap.results import StudyResults


def run(params: Params) -> list[StudyAnalysis]:
    # By params.yaml, not by folder: a removed study's folder stays behind.
    studies = [StudyResults.load(paths.in_project(paths.MODELS) / name) for name in params.studies]
    partition = Partition.load()
    return write_report(
        paths.in_project(paths.REPORTS), studies, partition.copies, partition.splits, params
    )
