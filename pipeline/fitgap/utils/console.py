"""What fitgap prints: messages and progress, without credentials or libraries' chatter."""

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

Advance = Callable[[float], None]


def echo(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int | None, unit: str) -> Iterator[Advance]:
    """Yields a function to call with the amount done so far."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(escape(title), total=total)
            yield lambda done: bar.update(task, completed=done)
        return

    last_line = time.monotonic()

    def advance(done: float) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            echo(f"{title}: {round(done, 1):,}" + (f" of {total:,}" if total else "") + f" {unit}")

    yield advance


@contextmanager
def quiet_loggers(*names: str) -> Iterator[None]:
    """For a while, since the loggers also belong to whoever called fitgap."""
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


SECRET_NAME = re.compile("SECRET|TOKEN|PASSWORD|ACCESS_KEY|API_KEY|CONNECTION_STRING")
# Shorter values, such as 1 or true, are switches, and hiding them would garble the text.
SHORTEST_SECRET = 6


def mask_credentials(text: str) -> str:
    secrets = (at for name, at in os.environ.items() if SECRET_NAME.search(name.upper()))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return re.sub(r"://[^/\s]*@", "://", text)
