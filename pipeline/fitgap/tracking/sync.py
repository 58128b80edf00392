"""Makes MLflow agree with the files. Safe to repeat, and never deletes a result's only run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlflow.entities import Run

from fitgap.config.paths import is_experiment
from fitgap.results import Result, StudyResults
from fitgap.tracking.commits import COMMIT, FIND, History, folder_hash
from fitgap.tracking.owned import COLOUR, NAME, NOTE
from fitgap.tracking.store import Store
from fitgap.tracking.summaries import REPORT, Summary, retire
from fitgap.tracking.sweeps import Sweep
from fitgap.tracking.trials import (
    CURRENT,
    KIND,
    RESULT,
    SELECTED,
    STUDY,
    TRIAL,
    TrialRuns,
)
from fitgap.tracking.views import save_views
from fitgap.tracking.writers import abandoned
from fitgap.utils.console import progress
from fitgap.utils.files import read_json

__all__ = ["REPORT", "Sync", "note_commits"]


def note_commits(
    store: Store, runs: Iterable[Run], held_by: str | None = None, history: History | None = None
) -> None:
    """In these runs, and in the registered versions of their models."""
    history = history or History()
    for run in runs:
        tags = history.tags(run.data.tags, held_by)
        told = {key: tags[key] for key in (COMMIT, FIND) if key in tags}
        if run.data.tags[KIND] == "summary" and not told.items() <= run.data.tags.items():
            for one in store.client.search_model_versions(f"run_id = '{run.info.run_id}'"):
                for key, text in told.items():
                    store.client.set_model_version_tag(one.name, one.version, key, text)
        store.retag(run, tags)


class Sync:
    def __init__(self, store: Store, reports: Path) -> None:
        self.store, self.reports, self.history = store, reports, History()
        self.verdicts = read_json(reports / "verdicts.json")["studies"]
        runs = store.runs()
        for run in abandoned(run for run in runs if RESULT not in run.data.tags):
            self._discard(run)
            runs.remove(run)
        # By study and trial, where a summary has no trial. What stays in it is history.
        self.by_trial: dict[tuple[str, str | None], list[Run]] = defaultdict(list)
        for run in runs:
            self.by_trial[run.data.tags[STUDY], run.data.tags.get(TRIAL)].append(run)

    def run(self, studies: Sequence[StudyResults]) -> None:
        for study in studies:
            held_by = folder_hash(study.results[0].folder.parent)
            current = [*self._trials(study, held_by), self._summary(study)]
            note_commits(self.store, current, held_by, self.history)
        past = [run for own in self.by_trial.values() for run in own if RESULT in run.data.tags]
        # An experiment in a copy of the project replaces nothing.
        for run in () if is_experiment() else past:
            if run.data.tags[KIND] == "summary":
                retire(self.store, run)
            else:
                self.store.retag(run, {CURRENT: "false"})
        note_commits(self.store, past, None, self.history)
        if not is_experiment():
            described = {one.name: (one, self._sweep(one)) for one in studies}
            save_views(self.store, list(described), described)

    def _sweep(self, study: StudyResults) -> Sweep:
        return Sweep(self.verdicts[study.name].get("by_decay", []))

    def _discard(self, run: Run) -> None:
        client, run_id = self.store.client, run.info.run_id
        if run.data.tags[KIND] == "summary":
            own = f"source_run_id = '{run_id}'"
            for model in client.search_logged_models([self.store.experiment_id], own):
                client.finalize_logged_model(model.model_id, "FAILED")
        self.store.discard(run_id)

    def _find(self, study: str, result: Result) -> Run | None:
        runs = self.by_trial[study, result.trial.id]
        alike = [run for run in runs if run.data.tags.get(RESULT) == result.digest]
        for run in [run for run in runs if RESULT not in run.data.tags]:
            # Another job is writing it, or was. It is that job's to finish, and only hidden.
            self.store.retag(run, {CURRENT: "false"})
        for run in alike:
            # The same curves from a simultaneous experiment go, unless someone has written on them.
            if run.data.tags.get(NOTE) == alike[0].data.tags.get(NOTE):
                runs.remove(run)
                if run is not alike[0]:
                    self.store.discard(run.info.run_id)
        return alike[0] if alike else None

    def _trials(self, study: StudyResults, held_by: str) -> list[Run]:
        """Returns the runs that were there before."""
        results, verdict, known = [*study.results, *study.cures], self.verdicts[study.name], []
        recipes, sweep = (result.recipe for result in results), self._sweep(study)
        chosen = study.delivered and study.delivered.trial.setting
        plain = (one for one in study.results if one.trial.role == "holdout")
        holder = next((one for one in plain if one.trial.setting == chosen), None)
        runs = TrialRuns(
            self.store, study.name, study.protocol, study.swept, recipes, study.data_digest
        )
        with progress(f"Tracking {study.name}", len(results), "trials") as advance:
            for done, result in enumerate(results, 1):
                trial = result.trial
                winners = [verdict["cured"].get(trial.cure)] if trial.cure else verdict["selected"]
                selected = trial.setting in winners and trial.role not in ("screen", "curve")
                tags = {CURRENT: "true", SELECTED: str(selected).lower()}
                name = runs.name(trial, selected and not trial.cure)
                drawn = bool(sweep) and result is holder
                if found := self._find(study.name, result):
                    known.append(found)
                    if drawn and sweep.axis not in found.data.metrics:
                        self.store.log(found.info.run_id, sweep.points())
                    if not is_experiment():
                        self.store.retag(found, tags, {NAME: name, COLOUR: runs.colour(trial)})
                else:
                    run_id = runs.start(trial, name)
                    runs.log(run_id, result.history)
                    self.store.log(run_id, sweep.points() if drawn else ())
                    placed = self.history.tags(runs.origin, held_by)
                    runs.finish(run_id, result, placed | {SELECTED: tags[SELECTED]})
                advance(done)
        return known

    def _summary(self, study: StudyResults) -> Run:
        summary, runs = Summary(self.store, study, self.reports), self.by_trial[study.name, None]
        alike = [run for run in runs if RESULT in run.data.tags and summary.is_logged_as(run)]
        if alike:
            runs.remove(alike[-1])
        return summary.write(alike[-1] if alike else None)
