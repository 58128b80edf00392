"""Reads a table's file as rows of text, and works out its header and the role of each column."""

import io
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fitgap.config.params import DataConfig
from fitgap.data import images
from fitgap.data.sources.collection import (
    SPLIT_WORDS,
    AmbiguousSourceError,
    has_image_suffix,
    normalize_name,
)
from fitgap.errors import UserError, did_you_mean, join_names

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".jsonl", ".parquet")
# The header is looked for, and a column is judged, in this many rows.
SAMPLE_ROWS = 50
# For each role, other names that such a column often has, as `_simplify` leaves them. A column
# that is named after the role itself always wins.
COLUMN_ALIASES = {
    "path": "filename filepath file image imagepath imagename imagefile imageid img imgname id",
    "label": "class category target labels classname classid labelname",
    "split": "set subset dataset partition",
    "group": "",
}
_GROUP_HINT = re.compile("patient|subject|lesion|video|scene|session", re.IGNORECASE)
_PROBABILITY = re.compile(r"0?[.,]\d+|[01]([.,]0*)?|\d([.,]\d+)?e-\d+", re.IGNORECASE)
_PATH_AND_REST = re.compile(
    rf"(.*?(?:{'|'.join(map(re.escape, images.SUFFIXES))}))\s+(.*)", re.IGNORECASE
)

Rows = list[list[str]]
# From a column's cells to the image files that each of them could name.
FileFinder = Callable[[Sequence[str]], list[list[str]]]


class BadRowError(Exception):
    """A row cannot be used. `explain_bad_rows` adds the table's name for the user."""

    def __init__(self, number: int, cause: str) -> None:
        """`number` counts from 1, as a spreadsheet does. `cause` follows the words "row 3"."""
        super().__init__(f"row {number} {cause}")


class NoImageColumnsError(BadRowError):
    """The table has no column of paths or of labels, so it may be about something else."""


class NotAManifestError(UserError):
    """The file does not label images, though another in its folder may."""


@contextmanager
def explain_bad_rows(table_name: str) -> Iterator[None]:
    """Turn a BadRowError into a UserError that names the table."""
    try:
        yield
    except BadRowError as error:
        message = f"{table_name}: {error}"
        if not message.endswith("?"):
            message += "."
        if isinstance(error, NoImageColumnsError):
            raise NotAManifestError(message) from None
        raise UserError(message) from None


# From a file to rows


def read_sheets(path: Path) -> dict[str, Rows]:
    """Return each sheet's rows by its name. Only a workbook has more than one sheet."""
    # Every run of the source stage imports this module, and pandas is slow to import.
    import pandas as pd

    suffix = path.suffix.lower()
    try:
        if suffix == ".xlsx":
            sheets = pd.read_excel(
                path, None, engine="openpyxl", header=None, dtype=object, keep_default_na=False
            )
            return {name: frame_to_rows(frame, header=False) for name, frame in sheets.items()}
        if suffix == ".jsonl":
            return {"": frame_to_rows(pd.read_json(path, lines=True, dtype=False), header=True)}
        if suffix == ".parquet":
            return {"": frame_to_rows(pd.read_parquet(path), header=True)}
        return {"": _parse_text(path.read_bytes())}
    except (ValueError, KeyError, zipfile.BadZipFile) as error:
        raise BadRowError(1, f"starts a table that cannot be read: {str(error).strip()}") from None


def frame_to_rows(frame: Any, header: bool) -> Rows:
    """Return a DataFrame's cells as text, after a row of its columns' names if `header` is set."""

    def to_text(cell: Any) -> str:
        # pandas turns a column of integers with gaps into floats.
        if isinstance(cell, float) and cell.is_integer():
            cell = int(cell)
        return str(cell).strip()

    rows = frame.astype(object).where(frame.notna(), "").to_numpy().tolist()
    if header:
        rows.insert(0, list(frame.columns))
    return [list(map(to_text, row)) for row in rows]


def _parse_text(content: bytes) -> Rows:
    """Parse a table whose cells are separated by tabs, semicolons, commas or spaces."""
    import pandas as pd

    try:
        # detect_encoding reads a byte-order mark, and otherwise says UTF-8.
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        number = len(content[: error.start + 1].splitlines())
        cause = "is not UTF-8, so its accents are ambiguous. Save as CSV UTF-8"
        raise BadRowError(number, cause) from None
    lines = io.StringIO(text, newline=None).readlines()
    sample = [line for line in lines if line.strip()][:SAMPLE_ROWS]
    line_counts = {sign: sum(sign in line for line in sample) for sign in "\t;,"}
    delimiter = max(line_counts, key=lambda sign: line_counts[sign])
    if line_counts[delimiter] <= len(sample) / 3:
        return list(map(_split_at_spaces, lines))
    # pandas needs the width first. A quoted line break can spread one row over two lines.
    width = 1 + sum(sorted(line.count(delimiter) for line in lines)[-2:])
    frame = pd.read_csv(
        io.StringIO("".join(lines)),
        sep=delimiter,
        names=range(width),
        dtype=str,
        keep_default_na=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    return frame_to_rows(frame, header=False)


def _split_at_spaces(line: str) -> list[str]:
    """Split a line into cells. A path may hold spaces up to its suffix, and so may a text label."""
    match = _PATH_AND_REST.fullmatch(line.strip())
    if not match:
        return line.split()
    path, rest = match.groups()
    words = rest.split()
    return [path, *words] if words[0].isdigit() else [path, rest]


# From rows to columns with roles


@dataclass
class Table:
    """A table's rows below its header, and what its columns mean."""

    # The columns' names, or their numbers from 1 if there is no header.
    header: list[str]
    # By row number. Each row has a cell for every column.
    rows: dict[int, list[str]]
    # From path, label, split or group to the name of the column that holds it.
    roles: dict[str, str] = field(default_factory=dict)
    # The classes that each have a column of probabilities.
    probability_columns: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def column(self, name: str) -> list[str]:
        index = self.header.index(name)
        return [row[index] for row in self.rows.values()]

    def sample(self, name: str) -> list[str]:
        return self.column(name)[:SAMPLE_ROWS]

    @property
    def free_columns(self) -> list[str]:
        """The columns that have no role yet."""
        return [name for name in self.header if name and name not in self.roles.values()]


def parse_table(rows: Rows, data: DataConfig, find_files: FileFinder) -> Table:
    """Find the header and the columns' roles: from data.columns, else by name, else by content."""
    start, has_header = _find_start(rows, data, find_files)
    table = _build_table(rows, start, has_header)
    _assign_named_roles(table, data)
    if "path" not in table.roles:
        _assign_role(table, "path", _find_path_columns(table, find_files), data)
    if "path" not in table.roles:
        raise NoImageColumnsError(start + 1, "starts a table in which no column names the images")
    if "split" not in table.roles:
        _assign_role(table, "split", _find_split_columns(table, has_header), data)
    if not data.label:
        _assign_labels(table, data)
    if not has_header:
        table.notes = [" ".join(["There is no header.", *table.notes])]
    if not data.group and "group" not in table.roles:
        table.notes += _suggest_groups(table)
    return table


def _simplify(name: str) -> str:
    return re.sub("[ _-]", "", name.lower())


def _is_alias(name: str, role: str) -> bool:
    return _simplify(name) in COLUMN_ALIASES[role].split()


def _find_start(rows: Rows, data: DataConfig, find_files: FileFinder) -> tuple[int, bool]:
    """Return the index of the table's first row, below any title, and whether it is a header."""
    filled = [index for index, row in enumerate(rows[:SAMPLE_ROWS]) if any(row)]
    path_column = _simplify(data.columns.get("path", "path"))
    if not path_column.isdigit():
        for index in filled:
            if path_column in map(_simplify, rows[index]):
                return index, True

    def names_a_file(row: list[str]) -> bool:
        return any(cell and find_files([cell])[0] for cell in row)

    first_image = next((index for index in filled if names_a_file(rows[index])), None)
    if first_image is None:
        raise NoImageColumnsError(
            filled[0] + 1 if filled else 1,
            "should be a header with the columns path and label, or name an image that lies in "
            "the table's folder or below it",
        )
    # A title has one cell. A wider row above is a header, unless it names a missing image.
    above = [index for index in filled if index < first_image and sum(map(bool, rows[index])) > 1]
    for index in above:
        if any(_is_alias(cell, "path") for cell in rows[index]):
            return index, True
    headers = [index for index in above if not any(map(has_image_suffix, rows[index]))]
    if headers:
        return headers[-1], True
    return min([first_image, *above]), False


def _build_table(rows: Rows, start: int, has_header: bool) -> Table:
    width = max(number for number, cell in enumerate(rows[start], 1) if cell)
    if has_header:
        header = [normalize_name(cell) for cell in rows[start][:width]]
        header = [name.lower() if name.lower() in COLUMN_ALIASES else name for name in header]
    else:
        header = [str(number) for number in range(1, width + 1)]
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise BadRowError(start + 1, f"has two columns named {join_names(sorted(repeated))}")
    body = {}
    first_row = start + 1 if has_header else start
    for number, row in enumerate(rows[first_row:], first_row + 1):
        if any(row[width:]):
            cause = "has more cells than the header. Quote any that hold a separator"
            raise BadRowError(number, cause)
        if any(row):
            body[number] = row[:width] + [""] * (width - len(row))
    if not body:
        raise BadRowError(len(rows), "is the last, and no row names an image")
    return Table(header, body)


def _assign_named_roles(table: Table, data: DataConfig) -> None:
    """Assign the columns that data.columns names, then those that are named after a role."""
    by_simple_name = {_simplify(name): name for name in table.header}
    for role, name in data.columns.items():
        if _simplify(name) not in by_simple_name:
            hint = did_you_mean(name, table.free_columns)
            raise UserError(f"data.columns.{role}: there is no column {name}. {hint}")
        table.roles[role] = name if name in table.header else by_simple_name[_simplify(name)]
    for role in COLUMN_ALIASES:
        if role in table.free_columns:
            table.roles.setdefault(role, role)


def _assign_role(table: Table, role: str, candidates: list[str], data: DataConfig) -> None:
    """Give the role to the only candidate column, if there is one. Refuse if there are several."""
    if len(candidates) > 1:
        options = {}
        for name in candidates[:6]:
            examples = join_names(dict.fromkeys(table.sample(name)), 3)
            options[f"If it is {name} ({examples})"] = {"columns": data.columns | {role: name}}
        cause = f"the columns {join_names(candidates)} could each be the {role}"
        raise AmbiguousSourceError(cause, options)
    if candidates:
        table.roles[role] = candidates[0]
        table.notes.append(f"The column {candidates[0]} is read as the {role}.")


def narrow_down(candidates: list[str], *preferences: Callable[[str], bool]) -> list[str]:
    """Filter by each preference in turn, skipping any that no remaining candidate meets."""
    for is_preferred in preferences:
        candidates = list(filter(is_preferred, candidates)) or candidates
    return candidates


def _find_path_columns(table: Table, find_files: FileFinder) -> list[str]:
    samples = {name: table.sample(name) for name in table.free_columns}
    files = {name: find_files(cells) for name, cells in samples.items()}
    # Row numbers and labels can be the stems of files by chance.
    names = narrow_down(
        [name for name in samples if any(files[name])],
        lambda name: has_image_suffix(samples[name][0]),
        lambda name: _is_alias(name, "path") or name == "1",
        lambda name: len(set(samples[name])) == len(samples[name]),
    )
    name_the_same_files = all(files[name] == files[names[0]] for name in names)
    return names[:1] if name_the_same_files else names


def _find_split_columns(table: Table, has_header: bool) -> list[str]:
    names = [name for name in table.free_columns if _is_alias(name, "split") or not has_header]
    return [
        name for name in names if all(cell.lower() in SPLIT_WORDS for cell in table.column(name))
    ]


def _assign_labels(table: Table, data: DataConfig) -> None:
    """Find the column of labels, or the columns of class probabilities, or both."""
    free = table.free_columns
    if "label" in table.roles:
        # Beside labels, other columns are ignored, unless there is one for each label.
        labels = set(map(normalize_name, table.column(table.roles["label"])))
        if labels <= set(free):
            table.probability_columns = sorted(labels)
    elif _are_probabilities(table, free):
        table.probability_columns = free
    else:
        _assign_role(table, "label", narrow_down(free, lambda name: _is_alias(name, "label")), data)


def _are_probabilities(table: Table, names: list[str]) -> bool:
    """Judge by the first row whether these columns hold one probability for each class."""
    cells = [table.sample(name)[0] for name in names]
    if len(cells) < 2 or not all(map(_PROBABILITY.fullmatch, cells)):
        return False
    # A column such as `target` may hold the labels 0 and 1, so then the sum decides.
    if any(_is_alias(name, "label") for name in names):
        return abs(sum(float(cell.replace(",", ".")) for cell in cells) - 1) < 0.1
    return True


def _suggest_groups(table: Table) -> list[str]:
    return [
        f"If images with one {name} belong together, write columns: {{group: {name}}}."
        for name in table.free_columns
        if _GROUP_HINT.search(name) and len(set(table.column(name))) < len(table.rows)
    ]
