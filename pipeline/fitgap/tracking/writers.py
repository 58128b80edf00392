"""Tells a run that is still being written from one whose writer was killed."""

import socket
import time
from collections.abc import Iterable

import psutil
from mlflow.entities import Run

from fitgap.project.files import digest

WRITER = "fitgap.writer"
# With another machine's process, which cannot be asked whether it lives.
SECONDS_OF_PATIENCE = 7 * 24 * 3600


def _name(process: psutil.Process) -> str:
    return f"{digest(socket.gethostname())} {process.pid} {process.create_time():.0f}"


def this_writer() -> str:
    return _name(psutil.Process())


def _is_gone(writer: str) -> bool:
    machine, pid, began = writer.split()
    if machine != digest(socket.gethostname()):
        return time.time() - float(began) > SECONDS_OF_PATIENCE
    try:
        process = psutil.Process(int(pid))
        # A process id is used again in time, and the clock that dates processes can shift.
        return (
            process.status() == psutil.STATUS_ZOMBIE
            or abs(process.create_time() - float(began)) > 2
        )
    except psutil.NoSuchProcess:
        return True


def abandoned(unfinished: Iterable[Run]) -> list[Run]:
    """Those whose writer has ended."""
    return [run for run in unfinished if _is_gone(run.data.tags[WRITER])]
