"""The track stage: makes MLflow agree with the project's files, and prints the results."""

from fitgap.config.params import Params
from fitgap.reporting.closing import print_results
from fitgap.results import load_studies
from fitgap.stages.report import load_summary
from fitgap.tracking.store import Store, explain_failures, project_lock
from fitgap.tracking.sync import sync_project


def run(params: Params) -> None:
    studies = load_studies(params)
    summary = load_summary(params)
    with explain_failures(), project_lock("track"):
        sync_project(Store(params.run.experiment), studies, summary)
    print_results(summary)
