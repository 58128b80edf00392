"""A delivered model as an MLflow run: one for each model, however often it is delivered."""

import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from mlflow.entities import Run

from fitgap.config.params import CROPPED
from fitgap.config.paths import is_experiment
from fitgap.results import StudyResults
from fitgap.tracking.model import LOGGED, log_model
from fitgap.tracking.owned import NAME, NOTE, unless_edited
from fitgap.tracking.store import Store
from fitgap.tracking.trials import (
    CURRENT,
    DATA,
    DELIVERED,
    MODEL,
    RESULT,
    STAR,
    STUDY,
    VERDICT,
    origin_tags,
    recipe_params,
)
from fitgap.utils.files import digest, file_digest, read_json

REPORT, PREPARATION, WEIGHTS = "fitgap.report", "fitgap.preparation", "fitgap.weights"
# When it was replaced, or NOW, which sorts after every date. An experiment's model has neither.
UNTIL, NOW = "fitgap.until", "now"


def _name(run: Run, current: bool) -> str:
    made = datetime.fromtimestamp(run.info.start_time / 1000, UTC)
    return f"{STAR} " * current + f"{run.data.tags[STUDY]} {made:%Y-%m-%d %H:%M}"


def retire(store: Store, run: Run) -> None:
    tags = {CURRENT: "false"}
    # An earlier release did not note this, and all of its summaries were delivered.
    if run.data.tags.get(UNTIL, NOW if PREPARATION not in run.data.tags else "") == NOW:
        tags[UNTIL] = datetime.now(UTC).isoformat(timespec="seconds")
    store.retag(run, tags, {NAME: _name(run, False)})


class Summary:
    def __init__(self, store: Store, study: StudyResults, reports: Path) -> None:
        self.store, self.study, model = store, study, study.delivered
        self.verdict: dict[str, Any] = read_json(reports / "verdicts.json")["studies"][study.name]
        self.figures = sorted((reports / "figures" / study.name).glob("*.png"))
        numbers = read_json(reports / "metrics.json")[study.name].items()
        self.metrics = {name: at for name, at in numbers if isinstance(at, int | float)}
        self.own = {
            MODEL: model.digest if model else "none",
            DATA: study.data_digest,
            PREPARATION: digest(study.preparation.model_dump(), study.temperature),
        }

    def is_logged_as(self, run: Run) -> bool:
        study, tags = self.study, run.data.tags
        # The first release noted no preparation. It cropped, and stored no more than the weights.
        as_then = study.preparation == CROPPED and study.temperature == 1 and not study.outer_folds
        noted = {PREPARATION: self.own[PREPARATION]} | tags if as_then else tags
        return self.own.items() <= noted.items()

    def write(self, found: Run | None) -> Run:
        """Only a whole run has its `RESULT`."""
        store, study, verdict = self.store, self.study, self.verdict
        run = found or self._start()
        run_id, tags = run.info.run_id, {**self.own, VERDICT: verdict["headline"]}
        tags[REPORT] = digest(verdict, [file_digest(path) for path in self.figures])
        if run.data.tags.get(REPORT) != tags[REPORT]:
            store.client.log_text(run_id, verdict["markdown"], "verdict.md")
            for path in self.figures:
                store.client.log_artifact(run_id, str(path))
        # The same model can get other figures, as when data.recall changes.
        known = run.data.metrics
        changed = [
            (name, at, int(time.time()) if name in known else 0)
            for name, at in self.metrics.items()
            if name not in known or abs(known[name] - at) > 1e-9
        ]
        store.log(run_id, changed)
        if study.delivered:
            tags |= {DELIVERED: study.delivered.trial.id, WEIGHTS: study.delivered.weights_digest}
        if study.delivered and LOGGED not in run.data.tags:
            log_model(store, run_id, study)
        if not found:
            store.client.set_terminated(run_id)
            tags[RESULT] = digest(self.own)
        if not is_experiment():
            tags |= {CURRENT: "true"} | ({UNTIL: NOW} if study.delivered else {})
        current = tags.get(CURRENT, run.data.tags[CURRENT]) == "true"
        store.retag(run, tags, {NAME: _name(run, current), NOTE: verdict["markdown"]})
        return run

    def _start(self) -> Run:
        model, name = self.study.delivered, self.study.name
        tags = origin_tags(name, self.study.data_digest, "summary") | self.own | {DELIVERED: "none"}
        params = recipe_params(model.recipe) if model else {}
        run_id = self.store.start(name, tags | unless_edited({NAME: name}, {}), params)
        return self.store.client.get_run(run_id)
