"""Selects, computes the statistics, and draws."""

from fitgap import project
from fitgap.data.dataset import Dataset
from fitgap.data.leaks import Copies
from fitgap.data.splitting import Sides
from fitgap.params import Params
from fitgap.reporting.report import write_report
from fitgap.results import StudyResults


def run(params: Params) -> None:
    # By params.yaml, not by folder: a removed study's folder stays behind.
    studies = [StudyResults.load(project.MODELS / name) for name in params.studies]
    copies = Copies.load(project.SPLIT, Dataset.load(project.DECODED))
    write_report(project.REPORTS, studies, copies, Sides.load(project.SPLIT))
