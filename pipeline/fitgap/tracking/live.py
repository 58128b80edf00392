"""Streams curves to MLflow during training, from a thread, so the store never holds training up.

Whatever fails to arrive here is filled in from the files by the track stage.
"""

import queue
import threading
from collections import defaultdict
from typing import Self

from fitgap.params import Study
from fitgap.progress import say
from fitgap.results import Result, Trial
from fitgap.tracking.store import STORE_ERRORS, Store, failure
from fitgap.tracking.trials import RESULT, STUDY, TRIAL, TrialRuns

SECONDS_TO_DRAIN = 20
SECONDS_BETWEEN_WRITES = 2

Event = tuple[Trial, dict[str, float]] | Result


class LiveTracker:
    def __init__(self, experiment: str, study: Study, data_digest: str) -> None:
        self._experiment, self._study, self._data_digest = experiment, study, data_digest
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._ended = threading.Event()
        self._open_runs: dict[str, str] = {}
        self._thread = threading.Thread(target=self._stream, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join(SECONDS_TO_DRAIN)

    def epoch(self, trial: Trial, record: dict[str, float]) -> None:
        self._events.put((trial, record))

    def finished(self, result: Result) -> None:
        self._events.put(result)

    def _stream(self) -> None:
        try:
            store, study = Store(self._experiment), self._study
            runs = TrialRuns(
                store, study.name, study.protocol, study.swept, study.settings, self._data_digest
            )
            # Training such a trial again most likely repeats its result, which must add no run.
            tagged = (run.data.tags for run in store.runs())
            known = {
                tags.get(TRIAL) for tags in tagged if tags[STUDY] == study.name and RESULT in tags
            }
            ended = False
            while not ended:
                ended = self._ended.wait(SECONDS_BETWEEN_WRITES)
                self._write(runs, known)
            for run_id in self._open_runs.values():
                store.client.set_terminated(run_id, "KILLED")
        except STORE_ERRORS as error:
            say(f"{failure(error)}\nTraining goes on without live curves.")

    def _write(self, runs: TrialRuns, known: set[str | None]) -> None:
        records: dict[Trial, list[dict[str, float]]] = defaultdict(list)
        results: dict[Trial, Result] = {}
        for _ in range(self._events.qsize()):
            event = self._events.get()
            if isinstance(event, Result):
                results[event.trial] = event
            else:
                records[event[0]].append(event[1])
        for trial in dict.fromkeys([*records, *results]):
            if trial.id in known:
                continue
            if trial.id not in self._open_runs:
                self._open_runs[trial.id] = runs.start(trial)
            runs.log(self._open_runs[trial.id], records[trial])
            if trial in results:
                runs.finish(self._open_runs.pop(trial.id), results[trial])
