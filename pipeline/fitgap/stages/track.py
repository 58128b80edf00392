"""Makes MLflow agree with the files, and ends the run with its results."""

from fitgap import project
from fitgap.closing import print_results
from fitgap.params import Params
from fitgap.results import StudyResults
from fitgap.tracking.store import Store, explained_failures
from fitgap.tracking.sync import Sync


def run(params: Params) -> None:
    studies = [StudyResults.load(project.MODELS / name) for name in params.studies]
    with explained_failures():
        Sync(Store(params.run.experiment), project.REPORTS).run(studies)
    print_results(project.REPORTS)
