"""One look for every figure, and the same bytes every time."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fitgap.utils import formatting
from fitgap.utils.console import quiet_loggers

# From Okabe and Ito's colour-blind-safe palette. Line styles differ too, for print.
BLUE, SKY, GREEN, ORANGE, GREY, INK = "#0072B2", "#56B4E9", "#009E73", "#D55E00", "#6B6B6B", "#222"
LINES: dict[str, dict[str, Any]] = {
    "train": {"color": BLUE, "linestyle": "-", "marker": "o"},
    "validation": {"color": GREEN, "linestyle": ":", "marker": "^"},
    "test": {"color": ORANGE, "linestyle": "--", "marker": "s"},
    "train, true labels": {"color": SKY, "linestyle": "-.", "marker": "D"},
}
SIZE = (4.8, 3.4)
WIDE = 8.0
MOST_TICKS = 9

STYLE: dict[Any, Any] = {
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.color": INK,
    # Class and file names are text: a $ in one must not start a formula.
    "text.parse_math": False,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#E8E8E8",
    "xtick.labelsize": 9,
    "ytick.labelsize": 9,
    "lines.linewidth": 1.7,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.columnspacing": 1.1,
    "legend.handletextpad": 0.5,
    "image.interpolation": "none",
    "savefig.dpi": 130,
    # The viewer's fonts then draw the text, in any script, and it stays editable in slides.
    "svg.fonttype": "none",
    "svg.hashsalt": "fitgap",
}


@dataclass(frozen=True)
class CaptionedFigure:
    """A figure with its file name and caption."""

    name: str
    figure: Figure
    caption: str

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # Once for both files, and without the drawing that savefig would do for it.
        if engine := self.figure.get_layout_engine():
            engine.execute(self.figure)
        self.figure.set_layout_engine(None)
        quickly: dict[str, Any] = {
            "pil_kwargs": {"compress_level": 3},
            "metadata": {"Software": None},
        }
        self.figure.savefig(folder / f"{self.name}.png", **quickly)
        self.figure.savefig(folder / f"{self.name}.svg", metadata={"Date": None, "Creator": None})


def _fonts_for(texts: Iterable[str]) -> list[str]:
    """Installed fonts that have the characters which matplotlib's own font lacks."""
    own = font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap()
    missing = {ord(letter) for letter in set("".join(texts)) if letter.isprintable()} - own.keys()
    families = []
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name):
        if not missing:
            break
        found = missing & font_manager.get_font(font.fname).get_charmap().keys()
        if found and not font.name.startswith("Last Resort"):
            families.append(font.name)
            missing -= found
    return families


@contextmanager
def house_style(names: Iterable[str] = ()) -> Iterator[None]:
    with (
        matplotlib.rc_context(),
        warnings.catch_warnings(),
        quiet_loggers("matplotlib.font_manager"),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE | {"font.family": ["sans-serif", *_fonts_for(names)]})
        yield


def shortened(text: str, most: int) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def distinct(names: Sequence[str], most: int) -> list[str]:
    """Shortened, unless that would make two of them alike."""
    for room in (most, 2 * most):
        if len(set(short := [shortened(name, room) for name in names])) == len(set(names)):
            return short
    return [f"{name} ({number})" for number, name in enumerate(short, 1)]


def chart(title: str, size: tuple[float, float] = SIZE) -> tuple[Figure, Axes]:
    figure = Figure(size, layout="constrained")
    axes = figure.subplots()
    figure.suptitle(
        shortened(title, int(size[0] * 10.5)), x=0.02, ha="left", size=10.5, weight="bold"
    )
    return figure, axes


def legend(figure: Figure, axes: Axes, columns: int = 4) -> None:
    handles, names = axes.get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=columns, handlelength=2)


def error_axis(axes: Axes, label: str, top: float) -> None:
    axes.set_ylim(-0.02 * top, top)
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    axes.set_ylabel(label)
    axes.grid(axis="y")


def plain_log_axis(axis: matplotlib.axis.Axis) -> None:
    """Plain numbers in place of powers, which would need mathtext."""
    low, high = axis.get_view_interval()
    axis.set_major_locator(ticker.LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
    if high < 3 * low:
        axis.set_major_locator(ticker.MaxNLocator(5))
    axis.set_major_formatter(lambda amount, _: formatting.value(float(f"{amount:.3g}")))
    axis.set_minor_locator(ticker.NullLocator())


def log_positions(values: Sequence[float]) -> np.ndarray:
    """Places on a log axis, for rising values. Zero stands a little to the left of the rest."""
    logs = np.log10([amount for amount in values if amount > 0] or [1])
    zero = [logs[0] - max(0.6, 0.2 * np.ptp(logs))] if values[0] == 0 else []
    return np.concatenate([zero, logs])[: len(values)]


def value_axis(axes: Axes, places: np.ndarray, names: Sequence[str], label: str) -> None:
    """Ticks at the swept values, leaving out those whose names would touch."""
    span = np.ptp(places) or 1
    kept = [0]
    for at in range(1, len(places)):
        room = (len(names[at]) + len(names[kept[-1]])) / 2 + 1
        if (places[at] - places[kept[-1]]) / span * 38 >= room:
            kept.append(at)
    axes.set_xticks(places[kept], [names[at] for at in kept])
    axes.set_xticks(places, minor=True)
    axes.set_xlim(places[0] - 0.06 * span, places[-1] + 0.06 * span)
    axes.set_xlabel(label)


def decay_axis(axes: Axes, decays: Sequence[float]) -> np.ndarray:
    places = log_positions(decays)
    value_axis(
        axes, places, [formatting.value(decay) for decay in decays], "weight decay (log scale)"
    )
    if decays[0] == 0 and len(decays) > 1:
        blank = {"facecolor": "white", "linewidth": 0, "pad": 0}
        mark = axes.text(places[:2].mean(), 0, "//", ha="center", va="center", size=8, bbox=blank)
        mark.set(transform=axes.get_xaxis_transform(), color=GREY, zorder=1.9)
        axes.spines["bottom"].set_zorder(1)
    return places


def level_lines(axes: Axes, levels: dict[str, float]) -> None:
    """Reference errors. Those above the chart are named in its corner, not squeezed in."""
    bottom, top = axes.get_ylim()
    above = [f"{name} {formatting.percent(level)}" for name, level in levels.items() if level > top]
    merged: dict[float, list[str]] = {}
    for name, level in levels.items():
        if level <= top:
            near = (other for other in merged if abs(other - level) < 0.05 * (top - bottom))
            merged.setdefault(next(near, level), []).append(name)
            axes.axhline(level, color=GREY, linewidth=0.8, zorder=1)
    for level, names in merged.items():
        # In the margin, where no curve can run through it.
        words = ",\n".join(name.replace(" ", "\n") for name in names)
        beside = axes.get_yaxis_transform()
        axes.text(1.01, level, words, transform=beside, color=GREY, size=8, va="center")
    if above:
        axes.set_title(
            "↑ " + ", ".join(above), loc="right", color=GREY, size=8, weight="normal", pad=3
        )
