"""Keeps users' text as text in Markdown and in spreadsheets."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

# An underscore inside a word is plain in Markdown, so weight_decay stays readable as source.
_MARKDOWN_SIGNS = re.compile(
    r"[\\`*\[\]>|&$~#@]|<(?! )|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
)


class Verbatim(str):
    """Text of fitgap's own that Markdown must get as it is: a path, or code."""


def _escaped(sign: str) -> str:
    """MLflow's Markdown would show a backslash before these four."""
    return f"&#{ord(sign)};" if sign in "<&$@" else f"\\{sign}"


def markdown_text(value: Any) -> str:
    if isinstance(value, Verbatim):
        return value
    return _MARKDOWN_SIGNS.sub(lambda sign: _escaped(sign[0]), " ".join(str(value).split()))


def markdown_code(line: str) -> Verbatim:
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return Verbatim(f"{fence} {' '.join(line.split())} {fence}")


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(markdown_text, line))} |" for line in lines)


# A spreadsheet would run such text as a formula. A class such as -1 is only a number.
FORMULA = re.compile(r"\s*(?![+-]\d+(\.\d+)?\Z)[=+\-@]")


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.12g}"
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value


def write_rows(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    plain = csv.writer(file, lineterminator="\n")
    quoted = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for cells in (list(map(_cell, row)) for row in rows):
        # Python would leave a carriage return unquoted, and a spreadsheet start a row there.
        breaks = any(isinstance(cell, str) and "\r" in cell for cell in cells)
        (quoted if breaks else plain).writerow(cells)


def write_csv(path: Path, columns: Sequence[str], rows: list[dict[str, Any]]) -> None:
    # Excel reads UTF-8 only after a byte-order mark; plain ASCII needs none.
    plain = all(str(value).isascii() for row in rows for value in row.values())
    encoding = "ascii" if plain else "utf-8-sig"
    with path.open("w", newline="", encoding=encoding, errors="replace") as file:
        write_rows(file, [columns, *([row[column] for column in columns] for row in rows)])


def as_typed(cell: str) -> str:
    """Without the mark that `write_csv` puts before what could be a formula."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell[1:]) else cell
