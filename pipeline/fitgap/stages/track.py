"""Makes MLflow agree with the files, and ends the run with its results."""

from fitgap.config import paths
from fitgap.config.params import Params
from fitgap.reporting.closing import print_results
from fitgap.tracking import stamp


def run(params: Params) -> None:
    if not stamp.is_current(params):
        from fitgap.results import StudyResults
        from fitgap.tracking.store import Store, explained_failures, project_lock
        from fitgap.tracking.sync import Sync

        studies = [
            StudyResults.load(paths.in_project(paths.MODELS) / name) for name in params.studies
        ]
        with explained_failures(), project_lock("track"):
            Sync(Store(params.run.experiment), paths.in_project(paths.REPORTS)).run(studies)
            stamp.renew(params)
    print_results(paths.in_project(paths.REPORTS))
