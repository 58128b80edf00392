"""Hands curves to a second process during training, so that the store never holds training up.

Whatever fails to arrive is filled in from the files by the track stage.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Self

from fitgap.config import paths
from fitgap.config.params import Study
from fitgap.results import Result, Trial
from fitgap.tracking.address import store_file

# A file's backlog is work that the track stage would do anyway. A server may never answer.
SECONDS_TO_DRAIN_TO_A_FILE, SECONDS_TO_DRAIN_TO_A_SERVER = 30, 3
# Training that ends sooner would only wait for the process, which takes seconds to start.
SECONDS_UNWATCHED = 15


class LiveTracker:
    def __init__(self, experiment: str, study: Study, data_digest: str, delay: float = 0) -> None:
        """It starts once training has taken `delay` seconds, or its epochs promise to."""
        self._messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._messages.put(pickle.dumps((experiment, study, data_digest)))
        self._delay, self._home = delay, paths.project_root()
        self._first: float | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        if not self._delay:
            self._start()
        return self

    def _start(self) -> None:
        # -P keeps the project's own modules from shadowing a library.
        command = [sys.executable, "-P", "-m", __name__]
        # In a session of its own it outlives Ctrl-C, and closes its runs when its input ends.
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            cwd=paths.in_project(Path()),
            env=os.environ | {"DVC_ROOT": str(self._home)},
            start_new_session=True,
        )
        threading.Thread(target=self._send, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        if not self._process:
            return
        self._messages.put(b"")
        seconds = SECONDS_TO_DRAIN_TO_A_FILE if store_file() else SECONDS_TO_DRAIN_TO_A_SERVER
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
        finally:
            self._process.kill()
            self._process.wait()

    def log_epoch(self, trial: Trial, record: dict[str, float]) -> None:
        self._messages.put(pickle.dumps((trial, record)))
        self._first = self._first or time.monotonic()
        seconds = time.monotonic() - self._first
        if trial.recipe.optimizer != "exact" and seconds >= 1:
            seconds *= trial.recipe.epochs / record["epoch"]
        if not self._process and seconds >= self._delay:
            self._start()

    def log_result(self, result: Result) -> None:
        self._messages.put(pickle.dumps((result.trial, result)))

    def _send(self) -> None:
        assert self._process
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            for message in iter(self._messages.get, b""):
                pipe.write(message)
                pipe.flush()


if __name__ == "__main__":
    from fitgap.tracking.stream import main

    main()
