"""A table's file as rows of text, before anything is known of its columns."""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

from fitgap.data import images

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".jsonl", ".parquet")
# A header is looked for, and a column is judged, in this many rows.
FIRST_ROWS = 50
_PATH_AND_REST = re.compile(
    rf"(.*?(?:{'|'.join(map(re.escape, images.SUFFIXES))}))\s+(.*)", re.IGNORECASE
)

Rows = list[list[str]]


class BadRow(Exception):
    """Holds the row's number, counted as a spreadsheet does, and the cause."""


def as_rows(frame: Any, header: bool = False) -> Rows:
    """Whole numbers lose the .0 that a column with gaps gives them."""

    def text(cell: Any) -> str:
        return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()

    cells = frame.astype(object).where(frame.notna(), "").to_numpy().tolist()
    return [list(map(text, row)) for row in [list(frame.columns)] * header + cells]


def _spaced(line: str) -> list[str]:
    """A path may hold spaces up to its suffix, and a label in words may too."""
    found = _PATH_AND_REST.fullmatch(line.strip())
    if not found:
        return line.split()
    rest = found[2].split()
    in_words = not any(word.isdigit() for word in rest[:1])
    return [found[1], *([found[2]] if in_words else rest)]


def _text_rows(raw: bytes) -> Rows:
    import pandas as pd

    try:
        # This reads the byte-order mark, and otherwise says UTF-8.
        lines = io.StringIO(raw.decode(json.detect_encoding(raw)), newline=None).readlines()
    except UnicodeDecodeError as error:
        row = len(raw[: error.start + 1].splitlines())
        raise BadRow(row, "is not UTF-8, so its accents are ambiguous. Save as CSV UTF-8") from None
    first = [line for line in lines if line.strip()][:FIRST_ROWS]
    votes = {sign: sum(sign in line for line in first) for sign in "\t;,"}
    delimiter = max(votes, key=votes.__getitem__)
    if votes[delimiter] <= len(first) / 3:
        return list(map(_spaced, lines))
    columns = range(1 + sum(sorted(line.count(delimiter) for line in lines)[-2:]))
    plain = {"dtype": str, "keep_default_na": False, "skip_blank_lines": False}
    text = io.StringIO("".join(lines))
    return as_rows(pd.read_csv(text, sep=delimiter, names=columns, skipinitialspace=True, **plain))


def read_sheets(path: Path) -> dict[str, Rows]:
    """By name. Only a workbook has more than one."""
    import pandas as pd

    kind = path.suffix.lower()
    try:
        if kind == ".xlsx":
            plain = {"header": None, "dtype": object, "keep_default_na": False}
            sheets = pd.read_excel(path, None, engine="openpyxl", **plain)
            return {name: as_rows(frame) for name, frame in sheets.items()}
        if kind == ".jsonl":
            frame = pd.read_json(path, lines=True, dtype=False)
            return {"": as_rows(frame, header=True)}
        if kind == ".parquet":
            return {"": as_rows(pd.read_parquet(path), header=True)}
        return {"": _text_rows(path.read_bytes())}
    except (ValueError, KeyError, zipfile.BadZipFile) as error:
        raise BadRow(1, f"starts a table that cannot be read: {str(error).strip()}") from None
