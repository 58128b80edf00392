"""Writes Markdown and CSV so that a user's text is never read as markup or as a formula."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

MARKDOWN_SYNTAX = re.compile(
    r"""
    [\\`*\[\]>|&$~#@]
    | <(?![ ])                     # a tag, but not "p < 0.001"
    | (?<![^\W_])_ | _(?![^\W_])   # emphasis, but not the underscore within weight_decay
    | :(?=\S) | (?<=www)\.         # emoji codes and automatic links
    """,
    re.VERBOSE,
)
# MLflow's Markdown would show a backslash before these, so they are written as HTML entities.
ENTITY_CHARACTERS = "<&$@"
# A spreadsheet would run such text as a formula. A class such as -1 is only a number.
FORMULA = re.compile(r"\s*(?![+-]\d+(\.\d+)?\Z)[=+\-@]")


class Verbatim(str):
    """Text that `markdown_text` must not escape, such as a path or a code span."""


def _escape_match(match: re.Match[str]) -> str:
    character = match[0]
    return f"&#{ord(character)};" if character in ENTITY_CHARACTERS else f"\\{character}"


def _single_line(text: str) -> str:
    return " ".join(text.split())


def markdown_text(value: Any) -> str:
    """Returns a value as one line of Markdown that displays literally."""
    if isinstance(value, Verbatim):
        return value
    return MARKDOWN_SYNTAX.sub(_escape_match, _single_line(str(value)))


def markdown_code(line: str) -> Verbatim:
    """Returns a code span, fenced by more backticks than the line contains in a row."""
    longest_run = max(map(len, re.findall("`+", line)), default=0)
    fence = "`" * (longest_run + 1)
    return Verbatim(f"{fence} {_single_line(line)} {fence}")


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(markdown_text, line))} |" for line in lines)


def _escape_cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.12g}"
    if isinstance(value, str) and FORMULA.match(value):
        return f"'{value}"
    return value


def unescape_cell(cell: str) -> str:
    """Removes the apostrophe that `write_rows` puts before text that looks like a formula."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell[1:]) else cell


def write_rows(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    """Writes CSV that is safe to open in a spreadsheet. NaN becomes an empty cell."""
    plain_writer = csv.writer(file, lineterminator="\n")
    quoting_writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in rows:
        cells = [_escape_cell(value) for value in row]
        # Python would leave a carriage return unquoted, and a spreadsheet would start a row there.
        if any(isinstance(cell, str) and "\r" in cell for cell in cells):
            quoting_writer.writerow(cells)
        else:
            plain_writer.writerow(cells)


def write_csv(path: Path, columns: Sequence[str], rows: list[dict[str, Any]]) -> None:
    """Writes a header and these columns of each row, as `write_rows` does."""
    # Excel reads UTF-8 only after a byte-order mark; plain ASCII needs none.
    is_ascii = all(str(value).isascii() for row in rows for value in row.values())
    encoding = "ascii" if is_ascii else "utf-8-sig"
    with path.open("w", newline="", encoding=encoding, errors="replace") as file:
        write_rows(file, [columns])
        write_rows(file, ([row[column] for column in columns] for row in rows))
