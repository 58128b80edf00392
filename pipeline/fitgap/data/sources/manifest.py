"""A table with a row for each image: its path, and a label or each class's probability."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fitgap.config.params import DataConfig
from fitgap.data.dataset import SPLITS, TRAIN
from fitgap.data.sources import tables
from fitgap.data.sources.collection import SIDE_WORDS, Collection, Entry, captured, normal, side_in
from fitgap.data.sources.columns import USUAL_NAMES, Columns, NoHeader, find_columns
from fitgap.data.sources.listing import filter_notes, is_wanted
from fitgap.data.sources.locating import Locator
from fitgap.data.sources.tables import BadRow
from fitgap.errors import UserError, join_names
from fitgap.utils.formatting import count

SUFFIXES = tables.SUFFIXES
OWN_COLUMNS = tuple(USUAL_NAMES)
# Three classes written as 0.33 each still pass.
ROUNDING = 0.02
MOST_TABLES = 20

Cells = dict[str, str]


class NoManifest(UserError):
    """The file does not label images, though another in its folder may."""


@contextmanager
def rows_explained(name: str) -> Iterator[None]:
    try:
        yield
    except BadRow as bad:
        number, cause = bad.args
        kind = NoManifest if isinstance(bad, NoHeader) else UserError
        raise kind(f"{name}: row {number} {cause}{'' if cause.endswith('?') else '.'}") from None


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


def _entry(number: int, cells: Cells, table: Columns, data: DataConfig, side: int | None) -> Entry:
    own = {role: cells[name] for role, name in table.roles.items()}
    for role in ("path", "split", "group"):
        if own.get(role) == "":
            raise BadRow(number, f"has no {role}. Fill it in, or remove the row")
    side = SIDE_WORDS.get(own["split"].lower()) if "split" in own else side or TRAIN
    if side is None:
        raise BadRow(number, f"has the split {own['split']}. Write train, validation or test")
    soft = _probabilities(number, cells, table.soft) if table.soft else None
    if data.label:
        own["label"] = captured(re.compile(data.label), own["path"].replace("\\", "/"))
    # Sorted, so that a tie does not depend on the order of the columns.
    likeliest = max(sorted(soft), key=soft.__getitem__) if soft else ""
    return Entry(own["path"], normal(own.get("label", likeliest)), side, own.get("group"), soft)


def entries_of(table: Columns, data: DataConfig, side: int | None = None) -> list[Entry]:
    """A side other than train may lack labels altogether."""
    entries = [
        _entry(number, dict(zip(table.header, row, strict=True)), table, data, side)
        for number, row in table.rows
    ]
    labelled_sides = {TRAIN, *(entry.side for entry in entries if entry.label)}
    spellings: dict[str, str] = {}
    for (number, _), entry in zip(table.rows, entries, strict=True):
        if not entry.label and entry.side in labelled_sides:
            if "label" not in table.roles and not data.label:
                raise NoHeader(number, "has no label. Add a column named label")
            raise BadRow(number, "has no label. Fill it in, or remove the row")
        first = spellings.setdefault(entry.label.casefold(), entry.label)
        # A and a can be two classes of letters; Cat and cat are a slip.
        if first != entry.label and len(first) > 1:
            raise BadRow(number, f"has the label {entry.label}, and others {first}. Spell it once")
    return entries


def without_unlabelled_sides(entries: list[Entry]) -> tuple[list[Entry], list[str]]:
    labelled_sides, notes = {TRAIN, *(entry.side for entry in entries if entry.label)}, []
    for side in sorted({entry.side for entry in entries} - labelled_sides):
        images = count(sum(entry.side == side for entry in entries), "image")
        notes.append(f"The {SPLITS[side]} side has no labels, so it is set aside ({images}).")
    return [entry for entry in entries if entry.side in labelled_sides], notes


def labelled(
    name: str, locator: Locator, data: DataConfig, side: int | None, path: Path | None = None
) -> tuple[list[Entry], list[str]]:
    """The entries of the table `name` under the locator's root, and notes on how it was read."""
    base, found, refusal = name[: name.rfind("/") + 1], {}, None
    with rows_explained(name):
        sheets = tables.read_sheets(path or locator.root / name)
        for sheet, rows in sheets.items():
            try:
                found[sheet] = find_columns(rows, data, lambda at: locator.candidates(at, base))
            except NoHeader as failure:
                refusal = refusal or failure
        if refusal and not found:
            raise refusal
        # A sheet of notes can name an image by chance, but has no header that says so.
        headed = {key: at for key, at in found.items() if not at.roles["path"].isdigit()}
        found = headed or found
        splits = {sheet: side_in(sheet) if len(found) > 1 else side for sheet in found}
        if len(found) > 1 and len(set(splits.values()) - {None}) < len(found):
            raise UserError(
                f"{name}: the sheets {join_names(found)} could each give the labels. Save one as a "
                "file of its own, or name them train, validation and test."
            )
        entries, notes = [], []
        for sheet, table in found.items():
            own = entries_of(table, data, splits[sheet])
            files = locator.candidates([entry.name for entry in own], base)
            # Only to tell namesakes apart: train.csv by itself is not all one side.
            hint = side_in(Path(name).stem) if splits[sheet] is None else splits[sheet]
            for entry, namesakes in zip(own, files, strict=True):
                own_side = entry.side if "split" in table.roles else hint
                file = locator.only(entry.name, namesakes, base, own_side, entry.label)
                entries.append(entry._replace(name=file))
            notes += [f"{name}: {' '.join(table.notes)}"] * bool(table.notes)
    if path:
        notes += filter_notes([entry.name for entry in entries], data)
    return [entry for entry in entries if is_wanted(entry.name, data)], notes


def collection(entries: list[Entry], root: Path, notes: list[str]) -> Collection:
    classes = frozenset(entries[0].soft or ()) if entries else frozenset()
    return Collection.of_files(entries, root, declared=classes, notes=notes)


def collect(manifest: Path, data: DataConfig | None = None, root: Path | None = None) -> Collection:
    """Relative paths start at `root`, which is the manifest's folder by default."""
    data, root = data or DataConfig(source=str(manifest)), root or manifest.parent
    entries, notes = labelled(manifest.name, Locator(root, data), data, None, manifest)
    entries, aside = without_unlabelled_sides(entries)
    return collection(entries, root, notes + aside)
