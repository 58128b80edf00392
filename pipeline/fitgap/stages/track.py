"""Makes MLflow agree with the files, and ends the run with its results."""

from fitgap import project
from fitgap.closing import print_results
from fitgap.params import Params
from fitgap.tracking import stamp


def run(params: Params) -> None:
    if not stamp.is_current(params):
        from fitgap.results import StudyResults
        from fitgap.tracking.store import Store, explained_failures, turn
        from fitgap.tracking.sync import Sync

        studies = [StudyResults.load(project.MODELS / name) for name in params.studies]
        with explained_failures(), turn("track"):
            Sync(Store(params.run.experiment), project.REPORTS).run(studies)
            stamp.renew(params)
    print_results(project.REPORTS)
