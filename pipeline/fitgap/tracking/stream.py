"""The process that `live.LiveTracker` starts. It writes what arrives on its input to MLflow."""

import contextlib
import os
import pickle
import queue
import sys
import threading
from collections import defaultdict

from fitgap.config.params import Study
from fitgap.results import Result, Trial
from fitgap.tracking.store import STORE_ERRORS, Store, failure
from fitgap.tracking.trials import RESULT, STUDY, TRIAL, TrialRuns
from fitgap.tracking.writers import abandoned
from fitgap.utils.console import echo

SECONDS_BETWEEN_WRITES = 3

Record = dict[str, float]
Event = tuple[Trial, Record | Result]


def _receive(events: queue.SimpleQueue[Event], ended: threading.Event) -> None:
    # The input also ends, maybe within a message, when training is killed.
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            events.put(pickle.load(sys.stdin.buffer))
    ended.set()


class Stream:
    def __init__(self, experiment: str, study: Study, data_digest: str) -> None:
        self.store = Store(experiment)
        self.runs = TrialRuns(
            self.store, study.name, study.protocol, study.swept, study.settings, data_digest
        )
        existing = [run for run in self.store.runs() if run.data.tags[STUDY] == study.name]
        for run in abandoned(run for run in existing if RESULT not in run.data.tags):
            self.store.discard(run.info.run_id)
        # Training such a trial again most likely repeats its result, which must add no run.
        self.closed = {run.data.tags.get(TRIAL) for run in existing if RESULT in run.data.tags}
        self.open: dict[Trial, str] = {}
        self.logged: dict[Trial, list[Record]] = defaultdict(list)

    def write(self, events: list[Event]) -> None:
        told: dict[Trial, list[Record]] = defaultdict(list)
        results = {trial: news for trial, news in events if isinstance(news, Result)}
        for trial, news in events:
            told[trial] += news.history if isinstance(news, Result) else [news]
        for trial, records in told.items():
            if trial.id not in self.closed:
                self._extend(trial, records)
                if trial in results:
                    self._close(results[trial])

    def _extend(self, trial: Trial, records: list[Record]) -> None:
        if trial not in self.open:
            self.open[trial] = self.runs.start(trial)
        logged = self.logged[trial]
        known = len(logged)
        # A stack that is retried tells its epochs again.
        for record in records:
            if not logged or record["epoch"] > logged[-1]["epoch"]:
                logged.append(record)
        self.runs.log(self.open[trial], logged[known:])

    def _close(self, result: Result) -> None:
        run_id = self.open.pop(result.trial)
        self.closed.add(result.trial.id)
        if self.logged.pop(result.trial) == result.history:
            self.runs.finish(run_id, result)
        else:
            # The retry rounded differently, on another machine. The track stage logs it afresh.
            self.store.discard(run_id)


def main() -> None:
    experiment, study, data_digest = pickle.load(sys.stdin.buffer)
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    ended = threading.Event()
    threading.Thread(target=_receive, args=(events, ended), daemon=True).start()
    try:
        stream, last = Stream(experiment, study, data_digest), False
        while not last:
            last = ended.wait(SECONDS_BETWEEN_WRITES)
            stream.write([events.get() for _ in range(events.qsize())])
        for run_id in stream.open.values():
            stream.store.client.set_terminated(run_id, "KILLED")
    except STORE_ERRORS as error:
        echo(f"{failure(error)}\nTraining goes on without live curves.")
    # Python's own exit would take a second, and trip over the thread that reads the input.
    os._exit(0)
