"""A table's other columns, such as site or camera. No trial reads them: they only name slices."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from fitgap.data.dataset import MAX_COLUMN_VALUES
from fitgap.data.sources.collection import Entry
from fitgap.data.sources.labels import is_missing, spelling_key, tidy


def read_columns(entries: Sequence[Entry]) -> dict[str, list[str]]:
    """Return each entry's value in each column that has few values. A missing one is empty."""
    all_cells: dict[str, list[str]] = defaultdict(lambda: [""] * len(entries))
    for row, entry in enumerate(entries):
        for name, cell in entry.columns:
            all_cells[name][row] = cell
    columns = {}
    for name, cells in sorted(all_cells.items()):
        # As with labels, Canon and canon are one value, under its commonest spelling.
        spellings: dict[str, str] = {}
        by_key: dict[str, str] = {}
        for cell, _ in Counter(cells).most_common():
            spelling = "" if is_missing(cell) else tidy(cell)
            spellings[cell] = by_key.setdefault(spelling_key(cell), spelling)
        values = set(spellings.values())
        if len(values) > 1 and len(values - {""}) <= MAX_COLUMN_VALUES:
            columns[name] = [spellings[cell] for cell in cells]
    return columns


def encode_columns(columns: dict[str, list[str]]) -> tuple[dict[str, list[str]], np.ndarray]:
    """Return the fields `column_values` and `column_codes` of a data set."""
    values = {name: sorted(set(cells)) for name, cells in columns.items()}
    codes = [list(map(values[name].index, cells)) for name, cells in columns.items()]
    return values, np.array(codes, np.uint8).T
