"""Makes MLflow agree with the files. Safe to repeat, and never deletes a finished run."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlflow.entities import Run

from fitgap.project.files import digest, file_digest, read_json
from fitgap.results import StudyResults
from fitgap.settings.params import CROPPED
from fitgap.text.progress import progress
from fitgap.tracking.model import log_model
from fitgap.tracking.store import Store
from fitgap.tracking.trials import (
    CURRENT,
    DELIVERED,
    MODEL,
    RESULT,
    STUDY,
    TRIAL,
    TrialRuns,
    commit,
    origin_tags,
    recipe_params,
)
from fitgap.tracking.views import save_views
from fitgap.tracking.writers import abandoned

REPORT = "fitgap.report"


class Sync:
    def __init__(self, store: Store, reports: Path) -> None:
        self.store, self.reports = store, reports
        self.verdicts = read_json(reports / "verdicts.json")["studies"]
        self.metrics = read_json(reports / "metrics.json")
        runs = store.runs()
        unfinished = [run for run in runs if RESULT not in run.data.tags]
        for run in abandoned(unfinished):
            store.discard(run.info.run_id)
            runs.remove(run)
        # By study and trial, where a summary has no trial.
        self.by_trial: dict[tuple[str, str | None], list[Run]] = defaultdict(list)
        for run in runs:
            self.by_trial[run.data.tags[STUDY], run.data.tags.get(TRIAL)].append(run)

    def run(self, studies: Sequence[StudyResults]) -> None:
        for study in studies:
            self._trials(study)
            self._summary(study)
        for run in itertools.chain(*self.by_trial.values()):
            if RESULT in run.data.tags:
                self._retag(run, {CURRENT: "false"})
        save_views(self.store, [study.name for study in studies])

    def _find(self, study: str, trial: str | None, result: str) -> Run | None:
        """Takes the run of this result out of `by_trial`, which ends up holding the history."""
        runs = self.by_trial[study, trial]
        whole = next((run for run in runs if run.data.tags.get(RESULT) == result), None)
        # Begun elsewhere and overtaken, or the same curves again from a simultaneous experiment.
        spare = (None, result) if trial else ()
        for run in list(runs):
            if run is whole or run.data.tags.get(RESULT) in spare:
                runs.remove(run)
                if run is not whole:
                    self.store.discard(run.info.run_id)
        return whole

    def _retag(self, run: Run, tags: Mapping[str, str]) -> None:
        changed = {key: text for key, text in tags.items() if run.data.tags.get(key) != text}
        self.store.tag(run.info.run_id, changed)

    def _trials(self, study: StudyResults) -> None:
        recipes = (result.recipe for result in study.results)
        runs = TrialRuns(
            self.store, study.name, study.protocol, study.swept, recipes, study.data_digest
        )
        with progress(f"Tracking {study.name}", len(study.results), "trials") as advance:
            for done, result in enumerate(study.results, 1):
                trial = result.trial
                selected = trial.setting in self.verdicts[study.name]["selected"]
                tags = {CURRENT: "true", "fitgap.selected": str(selected).lower()}
                if found := self._find(study.name, trial.id, result.digest):
                    self._retag(found, tags | {"mlflow.runColor": runs.colour(trial)})
                else:
                    run_id = runs.start(trial)
                    runs.log(run_id, result.history)
                    self.store.tag(run_id, tags)
                    runs.finish(run_id, result)
                advance(done)

    def _summary(self, study: StudyResults) -> None:
        verdict: dict[str, Any] = self.verdicts[study.name]
        numbers = self.metrics[study.name].items()
        metrics = {name: at for name, at in numbers if isinstance(at, int | float)}
        trials = [(result.trial.id, result.digest) for result in study.results]
        # A summary of format 1 keeps its digest.
        prepared = [] if study.preparation == CROPPED else [study.preparation.model_dump()]
        result = digest(trials, verdict["delivered"], metrics, *prepared)
        figures = sorted((self.reports / "figures" / study.name).glob("*.png"))
        tags = {
            CURRENT: "true",
            "fitgap.verdict": verdict["headline"],
            "mlflow.note.content": verdict["markdown"],
            REPORT: digest(verdict, [file_digest(path) for path in figures]),
        }
        found = self._find(study.name, None, result)
        run_id = found.info.run_id if found else self._start_summary(study, metrics)
        if not found or found.data.tags.get(REPORT) != tags[REPORT]:
            self.store.client.log_text(run_id, verdict["markdown"], "verdict.md")
            for path in figures:
                self.store.client.log_artifact(run_id, str(path))
        if found:
            self._retag(found, tags)
        else:
            if study.delivered:
                log_model(self.store, run_id, study)
            self.store.client.set_terminated(run_id)
            self.store.tag(run_id, tags | {RESULT: result})

    def _start_summary(self, study: StudyResults, metrics: dict[str, float]) -> str:
        model = study.delivered
        tags = origin_tags(study.name, study.data_digest, "summary")
        tags[DELIVERED] = model.trial.id if model else "none"
        tags[MODEL] = model.digest if model else "none"
        run_id = self.store.start(
            f"{study.name} summary {commit()[:7]}".strip(),
            tags,
            recipe_params(model.recipe) if model else {},
        )
        self.store.log(run_id, ((name, amount, 0) for name, amount in metrics.items()))
        return run_id
