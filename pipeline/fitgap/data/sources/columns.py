"""Finds a manifest's header, and which of its columns mean what."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fitgap.config.params import DataConfig
from fitgap.data.sources.collection import SIDE_WORDS, Unsettled, normal
from fitgap.data.sources.listing import IMAGE_SUFFIXES
from fitgap.data.sources.tables import FIRST_ROWS, BadRow, Rows
from fitgap.errors import UserError, did_you_mean, join_names

# Without capitals, spaces or underscores. The role's own name always wins.
USUAL_NAMES = {
    "path": "filename filepath file image imagepath imagename imagefile imageid img imgname id",
    "label": "class category target labels classname classid labelname",
    "split": "set subset dataset partition",
    "group": "",
}
LIKE_A_GROUP = re.compile("patient|subject|lesion|video|scene|session", re.IGNORECASE)

# The files that each of a column's cells could name.
Candidates = Callable[[Sequence[str]], list[list[str]]]


class NoHeader(BadRow):
    """Nothing in the table speaks of images."""


def _plain(name: str) -> str:
    return re.sub("[ _-]", "", name.lower())


def _is_usual(name: str, role: str) -> bool:
    return _plain(name) in USUAL_NAMES[role].split()


def _is_share(cell: str) -> bool:
    return bool(re.fullmatch(r"(0?[.,]\d+|[01]([.,]0*)?|\d([.,]\d+)?e-\d+)", cell, re.IGNORECASE))


@dataclass
class Columns:
    # Numbers from 1, where there is no header.
    header: list[str]
    # Each with its number, and a cell for each name in the header.
    rows: list[tuple[int, list[str]]]
    roles: dict[str, str] = field(default_factory=dict)
    # The classes that each have a column of probabilities.
    soft: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def cells(self, name: str, most: int | None = None) -> list[str]:
        at = self.header.index(name)
        return [row[at] for _, row in self.rows[:most]]

    @property
    def free(self) -> list[str]:
        return [name for name in self.header if name and name not in self.roles.values()]


def _header_row(
    rows: Rows, data: DataConfig, names_files: Callable[[str], bool]
) -> tuple[int, bool]:
    """The table's first row, and whether it is a header. A title may stand above it."""
    wide = [at for at, row in enumerate(rows[:FIRST_ROWS]) if any(row)]
    own = _plain(data.columns.get("path", "path"))
    for at in wide if not own.isdigit() else ():
        if own in map(_plain, rows[at]):
            return at, True
    first = next((at for at in wide if any(map(names_files, rows[at]))), None)
    if first is None:
        raise NoHeader(
            wide[0] + 1 if wide else 1,
            "should be a header with the columns path and label, or name an image that lies in "
            "the table's folder or below it",
        )
    above = [at for at in wide if at < first and sum(map(bool, rows[at])) > 1]
    usual = [at for at in above if any(_is_usual(cell, "path") for cell in rows[at])]
    missing = [at for at in above if any(one.lower().endswith(IMAGE_SUFFIXES) for one in rows[at])]
    headers = usual or [at for at in above if at not in missing][-1:]
    return (headers[0], True) if headers else (min([first, *missing]), False)


def _table(rows: Rows, top: int, has_header: bool) -> Columns:
    width = max(at for at, cell in enumerate(rows[top], 1) if cell)
    header = [normal(rows[top][at]) if has_header else str(at + 1) for at in range(width)]
    header = [name.lower() if name.lower() in USUAL_NAMES else name for name in header]
    if twice := {name for name in header if name and header.count(name) > 1}:
        raise BadRow(top + 1, f"has two columns named {join_names(sorted(twice))}")
    table = Columns(header, [])
    for number, row in enumerate(rows[top + has_header :], top + has_header + 1):
        if any(row[width:]):
            raise BadRow(number, "has more cells than the header. Quote any that hold a separator")
        if any(row):
            table.rows.append((number, row[:width] + [""] * (width - len(row))))
    if not table.rows:
        raise BadRow(len(rows), "is the last, and no row names an image")
    return table


def _choose(table: Columns, role: str, names: list[str], data: DataConfig) -> None:
    if len(names) > 1:
        ways = {
            f"If it is {name} ({join_names(dict.fromkeys(table.cells(name, FIRST_ROWS)), 3)})": {
                "columns": data.columns | {role: name}
            }
            for name in names[:6]
        }
        raise Unsettled(f"the columns {join_names(names)} could each be the {role}", ways)
    if names:
        table.roles[role] = names[0]
        table.notes.append(f"The column {names[0]} is read as the {role}.")


def _path_columns(table: Columns, candidates: Candidates) -> list[str]:
    found = {name: candidates(table.cells(name, FIRST_ROWS)) for name in table.free}
    names = [name for name in table.free if any(found[name])]
    # Row numbers and labels can be the stems of files by chance.
    for is_likelier in (
        lambda name: table.cells(name, 1)[0].lower().endswith(IMAGE_SUFFIXES),
        lambda name: _is_usual(name, "path") or name == "1",
        lambda name: len(set(table.cells(name, FIRST_ROWS))) == len(found[name]),
    ):
        names = list(filter(is_likelier, names)) or names
    return names[:1] if all(found[name] == found[names[0]] for name in names) else names


def _find_labels(table: Columns, data: DataConfig) -> None:
    others = table.free
    if "label" in table.roles:
        # Beside labels, other columns are notes, unless there is one for each label.
        labels = set(map(normal, table.cells(table.roles["label"])))
        table.soft = sorted(labels) if labels <= set(others) else []
    elif (
        len(others) > 1
        and all(_is_share(table.cells(name, 1)[0]) for name in others)
        and (
            not any(_is_usual(name, "label") for name in others)
            or abs(sum(float(table.cells(name, 1)[0].replace(",", ".")) for name in others) - 1)
            < 0.1
        )
    ):
        table.soft = others
    else:
        _choose(table, "label", [one for one in others if _is_usual(one, "label")] or others, data)


def find_columns(rows: Rows, data: DataConfig, candidates: Candidates) -> Columns:
    top, has_header = _header_row(rows, data, lambda cell: bool(cell and candidates([cell])[0]))
    table = _table(rows, top, has_header)
    by_plain_name = {_plain(name): name for name in table.header}
    for role, name in data.columns.items():
        if _plain(name) not in by_plain_name:
            raise UserError(
                f"data.columns.{role}: there is no column {name}. {did_you_mean(name, table.free)}"
            )
        table.roles[role] = name if name in table.header else by_plain_name[_plain(name)]
    table.roles = {role: role for role in USUAL_NAMES if role in table.free} | table.roles
    if "path" not in table.roles:
        _choose(table, "path", _path_columns(table, candidates), data)
    if "path" not in table.roles:
        raise NoHeader(top + 1, "starts a table in which no column names the images")
    if "split" not in table.roles:
        named = (name for name in table.free if _is_usual(name, "split") or not has_header)
        splits = [
            one for one in named if {at.lower() for at in table.cells(one)} <= set(SIDE_WORDS)
        ]
        _choose(table, "split", splits, data)
    if not data.label:
        _find_labels(table, data)
    if not has_header:
        table.notes = [f"There is no header. {' '.join(table.notes)}".strip()]
    for name in filter(LIKE_A_GROUP.search, () if data.group else table.free):
        if "group" not in table.roles and len(set(table.cells(name))) < len(table.rows):
            table.notes.append(
                f"If images with one {name} belong together, write columns: {{group: {name}}}."
            )
    return table
