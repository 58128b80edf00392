"""Messages and progress on the terminal, without credentials or libraries' log lines."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

SECONDS_BETWEEN_LINES = 10
SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|ACCESS_KEY|API_KEY|CONNECTION_STRING")
# Shorter values, such as 1 or true, are switches, and masking them would garble the text.
MIN_SECRET_LENGTH = 6


def echo(message: str) -> None:
    """Prints to stderr, since stdout is for results such as the CSV of `fitgap predict`."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int | None, unit: str) -> Iterator[Callable[[float], None]]:
    """Shows a bar on a terminal, or an occasional line in a log.

    Yields a function to call with the amount done so far.
    """
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(escape(title), total=total)
            yield lambda done: bar.update(task, completed=done)
        return

    of_total = f" of {total:,}" if total else ""
    last_line_time = time.monotonic()

    def advance(done: float) -> None:
        nonlocal last_line_time
        if time.monotonic() - last_line_time >= SECONDS_BETWEEN_LINES:
            last_line_time = time.monotonic()
            echo(f"{title}: {round(done, 1):,}{of_total} {unit}")

    yield advance


@contextmanager
def quiet_loggers(*names: str) -> Iterator[None]:
    """Limits these loggers to errors, and restores their levels afterwards."""
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def mask_credentials(text: str) -> str:
    """Hides the values of secret environment variables, and the `user:password@` of URLs."""
    secrets = [value for name, value in os.environ.items() if SECRET_VARIABLE.search(name.upper())]
    # Longest first, since one secret may contain another.
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, "***")
    return re.sub(r"://[^/\s]*@", "://", text)
