"""A CSV file with a row for each image: its path, and a label or each class's probability."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from fitgap.data import images
from fitgap.data.dataset import TRAIN
from fitgap.data.sources.collection import SIDE_WORDS, Collection, Entry, normal
from fitgap.errors import UserError, listing

SUFFIXES = (".csv", ".tsv", ".txt")
OWN_COLUMNS = ("path", "label", "split", "group")
HEADER = re.compile(r'(?:^|[,;\t])[ "]*path[ "]*(?:$|[,;\t])', re.IGNORECASE)
# Three classes written as 0.33 each still pass.
ROUNDING = 0.02

Cells = dict[str, str]


class BadRow(Exception):
    """Holds the row's number, counted as a spreadsheet does, and the cause."""


def _lines(raw: bytes) -> list[str]:
    try:
        # This reads the byte-order mark, and otherwise says UTF-8.
        return io.StringIO(raw.decode(json.detect_encoding(raw)), newline=None).readlines()
    except UnicodeDecodeError as error:
        row = len(raw[: error.start + 1].splitlines())
        raise BadRow(row, "is not UTF-8, so its accents are ambiguous. Save as CSV UTF-8") from None


def _rows(lines: list[str]) -> Iterator[tuple[int, Cells]]:
    top = next((at for at, line in enumerate(lines) if HEADER.search(line.rstrip("\n"))), None)
    if top is None or not re.search("[,;\t]", lines[top]):
        raise BadRow((top or 0) + 1, "should be a header with the columns path and label")
    try:
        delimiter = csv.Sniffer().sniff(lines[top], ",;\t").delimiter
        table = list(csv.reader(lines[top:], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise BadRow(top + 1, f"starts a table that cannot be read: {error}") from None
    names = [normal(name.strip()) for name in table[0]]
    header = [name.lower() if name.lower() in OWN_COLUMNS else name for name in names]
    if twice := {name for name in header if name and header.count(name) > 1}:
        raise BadRow(top + 1, f"has two columns named {listing(sorted(twice))}")
    for number, row in enumerate(table[1:], top + 2):
        cells = [cell.strip() for cell in row] + [""] * (len(header) - len(row))
        if any(cells[len(header) :]):
            raise BadRow(number, f"has more cells than the header. Quote any with {delimiter!r}")
        if any(cells):
            yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _probabilities(number: int, cells: Cells, classes: list[str]) -> dict[str, float]:
    shares = {}
    for name in classes:
        try:
            # No probability reaches a thousand, so a comma can only be a decimal one.
            shares[name] = float(cells[name].replace(",", "."))
        except ValueError:
            shares[name] = math.nan
        if not 0 <= shares[name] <= 1:
            raise BadRow(
                number,
                f"has {cells[name]!r} under {name}. A manifest needs a column named label, or a "
                "column for each class with probabilities from 0 to 1",
            )
    if abs(sum(shares.values()) - 1) > ROUNDING:
        raise BadRow(number, f"has probabilities that sum to {sum(shares.values()):.3g}, not 1")
    return shares


def _entry(number: int, cells: Cells, soft_classes: list[str]) -> Entry:
    for column in OWN_COLUMNS:
        if cells.get(column) == "":
            raise BadRow(number, f"has no {column}. Fill it in, or remove the row")
    side = SIDE_WORDS.get(cells["split"].lower()) if "split" in cells else TRAIN
    if side is None:
        raise BadRow(number, f"has the split {cells['split']}. Write train, validation or test")
    soft = _probabilities(number, cells, soft_classes) if soft_classes else None
    # Sorted, so that a tie does not depend on the order of the columns.
    label = cells.get("label") or max(sorted(soft or ()), key=(soft or {}).__getitem__)
    return Entry(cells["path"].replace("\\", "/"), normal(label), side, cells.get("group"), soft)


def _entries(lines: list[str]) -> list[Entry]:
    rows = list(_rows(lines))
    if not rows:
        raise BadRow(len(lines), "is the last, and no row names an image")
    others = [name for name in rows[0][1] if name not in OWN_COLUMNS]
    if "label" in rows[0][1]:
        # Beside labels, other columns are notes, unless there is one for each label.
        labels = {normal(cells["label"]) for _, cells in rows}
        others = sorted(labels) if labels <= set(others) else []
    elif not others:
        raise BadRow(rows[0][0], "has no label. Add a column named label")
    entries: list[Entry] = []
    spellings: dict[str, str] = {}
    for number, cells in rows:
        entries.append(entry := _entry(number, cells, others))
        first = spellings.setdefault(entry.label.casefold(), entry.label)
        # A and a can be two classes of letters; Cat and cat are a slip.
        if first != entry.label and len(first) > 1:
            raise BadRow(number, f"has the label {entry.label}, and others {first}. Spell it once")
    return entries


def _as_on_disk(folder: Path, name: str) -> str:
    """A file from a Mac has its accents in another form than a spreadsheet types them."""
    if name.isascii():
        return name
    forms = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
    return next((form for form in forms if (folder / form).exists()), name)


def collect(manifest: Path) -> Collection:
    """Relative paths start at the manifest's folder."""
    try:
        entries = _entries(_lines(manifest.read_bytes()))
    except BadRow as bad:
        number, cause = bad.args
        raise UserError(f"{manifest.name}: row {number} {cause}.") from None
    entries = [one._replace(name=_as_on_disk(manifest.parent, one.name)) for one in entries]
    classes = frozenset(entries[0].soft or ())
    return Collection(entries, lambda name: images.decode(manifest.parent / name), classes)
