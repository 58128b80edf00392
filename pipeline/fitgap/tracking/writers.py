"""Tells a run that is still being written from one whose writer was killed."""

import contextlib
import socket
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import psutil
from mlflow.entities import Run

from fitgap.tracking.address import named_uri
from fitgap.utils.files import digest

BOOT = Path("/proc/sys/kernel/random/boot_id")
WRITER = "fitgap.writer"
# With another machine's process, which cannot be asked whether it lives.
SECONDS_OF_PATIENCE = 7 * 24 * 3600


@cache
def _machine() -> str:
    """Runners and containers can share a host name, but not a boot and a range of process ids."""
    marks = []
    with contextlib.suppress(OSError):
        marks = [BOOT.read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return f"{digest(socket.gethostname())}-{digest(marks)}"


def this_writer() -> str:
    process = psutil.Process()
    return f"{_machine()} {process.pid} {process.create_time():.0f}"


def is_gone(writer: str) -> bool:
    machine, pid, began = writer.split()
    if machine != _machine():
        # In a project's own store, the same host name is this machine before a restart.
        own = not named_uri() and machine.startswith(digest(socket.gethostname()))
        rebooted = own and float(began) < psutil.boot_time()
        return rebooted or time.time() - float(began) > SECONDS_OF_PATIENCE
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
    return [run for run in unfinished if is_gone(run.data.tags[WRITER])]
