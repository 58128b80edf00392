"""Reads a manifest: a table with each image's path, and its label or class probabilities."""

import itertools
import math
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from fitgap.config.params import DataConfig
from fitgap.data.dataset import SPLITS, TRAIN
from fitgap.data.sources import tables
from fitgap.data.sources.collection import (
    SPLIT_WORDS,
    AmbiguousSourceError,
    Collection,
    Entry,
    capture,
    describe_filters,
    folder_of,
    is_wanted,
    list_images,
    normalize_name,
    split_in_name,
    split_in_path,
)
from fitgap.data.sources.tables import BadRowError, NoImageColumnsError, Table
from fitgap.errors import UserError, join_names
from fitgap.utils.formatting import count

# Three classes written as 0.33 each still pass.
PROBABILITY_TOLERANCE = 0.02


def collect(manifest: Path, data: DataConfig, root: Path) -> Collection:
    """Read a manifest that is the source. Its relative paths start at `root`."""
    entries, notes = read_entries(manifest, manifest.name, FileLocator(root), data, split=None)
    notes += describe_filters([entry.name for entry in entries], data)
    entries = [entry for entry in entries if is_wanted(entry.name, data)]
    entries, unlabelled_notes = drop_unlabelled_splits(entries)
    return to_collection(entries, root, notes + unlabelled_notes)


def to_collection(entries: list[Entry], root: Path, notes: list[str]) -> Collection:
    """Make a collection in which every column of probabilities is a class."""
    classes = frozenset(entries[0].soft_label or ()) if entries else frozenset()
    return Collection(entries, root=root, declared_classes=classes, notes=notes)


def drop_unlabelled_splits(entries: list[Entry]) -> tuple[list[Entry], list[str]]:
    """Return the entries without any split that has no labels at all, and a note on each such."""
    labelled = _labelled_splits(entries)
    notes = []
    for split in sorted({entry.split for entry in entries} - labelled):
        images = count(sum(entry.split == split for entry in entries), "image")
        notes.append(f"The {SPLITS[split]} split has no labels, so it is set aside ({images}).")
    return [entry for entry in entries if entry.split in labelled], notes


def _labelled_splits(entries: list[Entry]) -> set[int]:
    """Return the splits in which every image needs a label."""
    return {TRAIN} | {entry.split for entry in entries if entry.label}


# From a file to entries


def read_entries(
    path: Path, name: str, locator: "FileLocator", data: DataConfig, split: int | None
) -> tuple[list[Entry], list[str]]:
    """Return the entries of the table at `path`, and notes on how it was read.

    `name` is its path from the locator's root. `split` is for rows that do not give their own.
    """
    base = folder_of(name)
    entries, notes = [], []
    with tables.explain_bad_rows(name):
        sheets = _parse_sheets(path, data, lambda cells: locator.find(cells, base))
        sheet_splits = {
            sheet: split_in_name(sheet) if len(sheets) > 1 else split for sheet in sheets
        }
        if len(sheets) > 1 and len(set(sheet_splits.values()) - {None}) < len(sheets):
            raise UserError(
                f"{name}: the sheets {join_names(sheets)} could each give the labels. Save one as "
                "a file of its own, or name them train, validation and test."
            )
        for sheet, table in sheets.items():
            table_entries = parse_entries(table, data, sheet_splits[sheet])
            files = locator.find([entry.name for entry in table_entries], base)
            # The file's name only tells namesakes apart: train.csv alone need not be all train.
            likely_split = sheet_splits[sheet]
            if likely_split is None:
                likely_split = split_in_name(Path(name).stem)
            for entry, candidates in zip(table_entries, files, strict=True):
                entry_split = entry.split if "split" in table.roles else likely_split
                file = _choose_file(entry, candidates, base, entry_split, data)
                entries.append(entry._replace(name=file))
            if table.notes:
                notes.append(f"{name}: {' '.join(table.notes)}")
    return entries, notes


def _parse_sheets(path: Path, data: DataConfig, find_files: tables.FileFinder) -> dict[str, Table]:
    """Return the sheets that label images, by name."""
    sheets, errors = {}, []
    for sheet, rows in tables.read_sheets(path).items():
        try:
            sheets[sheet] = tables.parse_table(rows, data, find_files)
        except NoImageColumnsError as error:
            errors.append(error)
    if errors and not sheets:
        raise errors[0]
    # A sheet of notes can name an image by chance, but has no header that says so.
    headed = {sheet: table for sheet, table in sheets.items() if not table.roles["path"].isdigit()}
    return headed or sheets


def parse_entries(table: Table, data: DataConfig, split: int | None) -> list[Entry]:
    """Return an entry for each row, named as in the table. Only a whole split may lack labels."""
    entries = [_parse_row(table, number, data, split) for number in table.rows]
    labelled = _labelled_splits(entries)
    spellings: dict[str, str] = {}
    for number, entry in zip(table.rows, entries, strict=True):
        if not entry.label and entry.split in labelled:
            if "label" not in table.roles and not data.label:
                raise NoImageColumnsError(number, "has no label. Add a column named label")
            raise BadRowError(number, "has no label. Fill it in, or remove the row")
        spelling = spellings.setdefault(entry.label.casefold(), entry.label)
        # A and a can be two classes of letters, but Cat and cat are a typing slip.
        if spelling != entry.label and len(spelling) > 1:
            cause = f"has the label {entry.label}, and others {spelling}. Spell it once"
            raise BadRowError(number, cause)
    return entries


def _parse_row(table: Table, number: int, data: DataConfig, split: int | None) -> Entry:
    cells = dict(zip(table.header, table.rows[number], strict=True))
    values = {role: cells[column] for role, column in table.roles.items()}
    for role in ("path", "split", "group"):
        if values.get(role) == "":
            raise BadRowError(number, f"has no {role}. Fill it in, or remove the row")
    if "split" in values:
        split = SPLIT_WORDS.get(values["split"].lower())
        if split is None:
            cause = f"has the split {values['split']}. Write train, validation or test"
            raise BadRowError(number, cause)
    soft_label = _parse_probabilities(number, cells, table.probability_columns)
    if data.label:
        label = capture(re.compile(data.label), values["path"].replace("\\", "/"))
    elif "label" in values:
        label = values["label"]
    else:
        # Sorted, so that a tie does not depend on the order of the columns.
        label = max(sorted(soft_label), key=lambda name: soft_label[name], default="")
    return Entry(
        name=values["path"],
        label=normalize_name(label),
        split=TRAIN if split is None else split,
        group=values.get("group"),
        soft_label=soft_label or None,
    )


def _parse_probabilities(
    number: int, cells: dict[str, str], classes: list[str]
) -> dict[str, float]:
    probabilities = {}
    for name in classes:
        try:
            # No probability reaches a thousand, so a comma can only be a decimal one.
            probabilities[name] = float(cells[name].replace(",", "."))
        except ValueError:
            probabilities[name] = math.nan
        if not 0 <= probabilities[name] <= 1:
            raise BadRowError(
                number,
                f"has {cells[name]!r} under {name}. A manifest needs a column named label, or a "
                "column for each class with probabilities from 0 to 1",
            )
    total = sum(probabilities.values())
    if classes and abs(total - 1) > PROBABILITY_TOLERANCE:
        raise BadRowError(number, f"has probabilities that sum to {total:.3g}, not 1")
    return probabilities


# From a cell to the file that it names


class FileLocator:
    """Finds the images that a manifest's cells name, with or without folders and suffixes."""

    def __init__(self, root: Path, image_names: list[str] | None = None) -> None:
        """Without `image_names`, the root is listed, but only if a cell is no path to a file."""
        self._root, self._known_names = root, image_names
        self._indexes: dict[int, dict[str, list[str]]] = {}

    def find(self, cells: Sequence[str], base: str) -> list[list[str]]:
        """Return the files that each cell could mean. `base` is the table's folder.

        One rule serves the whole column, so that a missing file is never mistaken for its namesake
        in another folder.
        """
        cells = [cell.replace("\\", "/") for cell in cells]
        names = [self._match_accents(posixpath.join(base, cell)) for cell in cells]
        # Unlike Path.is_file, this does not raise on a cell that is too long to be a name.
        if any(os.path.isfile(self._root / name) for name in names):  # noqa: PTH113
            return [[name] for name in names]
        # Folders that all rows start with may be those of another machine, so drop them in turn.
        paths = [cell.split("/") for cell in cells]
        levels = zip(*(parts[:-1] for parts in paths), strict=False)
        common_folders = list(itertools.takewhile(lambda level: len(set(level)) == 1, levels))
        for dropped in range(1 + len(common_folders)):
            files = [self._find_by_ending(parts[dropped:]) for parts in paths]
            if any(files):
                return files
        return [[] for _ in cells]

    def _match_accents(self, name: str) -> str:
        """Return the name as it is on disk: macOS stores accents otherwise than people type."""
        if not name.isascii():
            for form in (name, normalize_name(name), unicodedata.normalize("NFD", name)):
                if os.path.exists(self._root / form):  # noqa: PTH110
                    return form
        return name

    def _find_by_ending(self, parts: list[str]) -> list[str]:
        depth = len(parts)
        if depth not in self._indexes:
            self._indexes[depth] = self._build_index(depth)
        index, ending = self._indexes[depth], normalize_name("/".join(parts)).casefold()
        if ending not in index and ending.isdecimal():
            ending = _number_key(ending)
        return index.get(ending, [])

    @cached_property
    def _image_names(self) -> list[str]:
        return list_images(self._root) if self._known_names is None else self._known_names

    def _build_index(self, depth: int) -> dict[str, list[str]]:
        """Index the images by the last `depth` parts of their paths, with and without suffix."""
        index = defaultdict(list)
        for name in self._image_names:
            ending = normalize_name("/".join(name.split("/")[-depth:])).casefold()
            stem = ending.rpartition(".")[0]
            index[ending].append(name)
            index[stem].append(name)
            if stem.isdecimal():
                index[_number_key(stem)].append(name)
        return index


def _number_key(digits: str) -> str:
    """Return one key for 0007 and 7, as a spreadsheet drops zeros. No file's name has a slash."""
    return f"/{int(digits)}"


def _choose_file(
    entry: Entry, candidates: list[str], base: str, split: int | None, data: DataConfig
) -> str:
    """Choose among namesakes the one that is wanted, near its table, and of its split or class."""
    if not candidates:
        # It will be reported as missing.
        return posixpath.join(base, entry.name.replace("\\", "/"))
    if len(candidates) == 1:
        return candidates[0]
    files = tables.narrow_down(
        candidates,
        lambda name: is_wanted(name, data),
        lambda name: name.startswith(base),
        lambda name: split is not None and split_in_path(folder_of(name)) == split,
        lambda name: entry.label in normalize_name(name).split("/")[:-1],
    )
    if len(files) > 1 and is_wanted(files[0], data):
        patterns = [f"/{folder}" for folder in map(folder_of, files) if folder]
        if len(set(patterns)) < len(files):
            patterns = [f"*{Path(name).suffix}" for name in files]
        options = {
            f"If it is {name}": {"include": [pattern]}
            for name, pattern in zip(files[:4], patterns, strict=False)
        }
        raise AmbiguousSourceError(f"{entry.name} could be any of {join_names(files, 4)}", options)
    return files[0]
