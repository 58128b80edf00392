"""Draws and saves figures, on several cores where a copy of this process is safe to make."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fitgap.reporting.figures import style

MOST_PROCESSES = 4
# The folder within the reports, and what makes the figures.
Order = tuple[str, Callable[[], Iterable[style.CaptionedFigure]]]


@dataclass(frozen=True)
class Picture:
    """A saved figure, as a page refers to it."""

    path: str
    title: str
    caption: str
    wide: bool

    @property
    def name(self) -> str:
        return Path(self.path).stem


def _saved(drawing: style.CaptionedFigure, reports: Path, folder: str) -> Picture:
    drawing.save(reports / folder)
    figure = drawing.figure
    title = figure.get_suptitle() or "Error against weight decay"
    wide = figure.get_figwidth() > 1.3 * style.SIZE[0]
    return Picture(f"{folder}/{drawing.name}.svg", title, drawing.caption, wide)


def drawn(orders: Sequence[Order], reports: Path) -> list[list[Picture]]:
    def filled(number: int) -> list[Picture]:
        folder, make = orders[number]
        return [_saved(one, reports, folder) for one in make()]

    # A process that has trained has threads, which a fork would leave behind.
    if sys.platform != "linux" or "torch" in sys.modules:
        return list(map(filled, range(len(orders))))
    forking = multiprocessing.get_context("fork")
    taken = forking.Value("i", 0)

    def in_turn() -> dict[int, list[Picture]]:
        done: dict[int, list[Picture]] = {}
        while True:
            with taken.get_lock():
                number, taken.value = taken.value, taken.value + 1
            if number >= len(orders):
                return done
            done[number] = filled(number)

    def helping(answers: Any, line: Any) -> None:
        # Or a helper whose parent was killed would wait for a reader for ever.
        answers.close()
        line.send(in_turn())

    helpers = []
    for _ in range(min(MOST_PROCESSES, len(os.sched_getaffinity(0))) - 1):
        answers, line = forking.Pipe(duplex=False)
        forking.Process(target=helping, args=(answers, line), daemon=True).start()
        line.close()
        helpers.append(answers)
    done = in_turn()
    for answers in helpers:
        # What a helper failed at is done again here, where its error belongs.
        with suppress(EOFError):
            done |= answers.recv()
    return [done[at] if at in done else filled(at) for at in range(len(orders))]
