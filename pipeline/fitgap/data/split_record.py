"""split-keys.csv: the record that keeps images in their splits when new siblings arrive.

An image's split is drawn from a key. A set of siblings needs one key for all its members, and any
key that is computed from the members alone could change when one is added. So the split stage
records the key that each image was drawn from, and a set reuses the key of its older members.

The file lies beside params.yaml, for git to track. Each row has an image's split key (its identity
or its group) and then its draw key, which is left empty where the two are equal.
"""

import csv
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from fitgap.config import paths
from fitgap.errors import UserError
from fitgap.utils.files import load_arrays, read_checksummed, write_text

FILE = Path("split-keys.csv")
_ROW = re.compile(r"k([0-9a-f]{16}),(?:k([0-9a-f]{16}))?")

# From an image's split key to its draw key.
Record = dict[int, int]


def format_key(key: int) -> str:
    # The letter keeps a spreadsheet from reading it as a number.
    return f"k{key:016x}"


def choose_draw_keys(keys: np.ndarray, set_keys: np.ndarray) -> np.ndarray:
    """Return each image's draw key: the commonest recorded one in its set, or else the set's key.

    `keys` are the images' split keys before siblings were grouped. A tie goes to the least key.
    """
    record = _load()
    votes = [
        (set_key, record[key])
        for key, set_key in zip(keys.tolist(), set_keys.tolist(), strict=True)
        if key in record
    ]
    options, counts = np.unique(
        np.array(votes, np.uint64).reshape(-1, 2), axis=0, return_counts=True
    )
    winners: dict[int, int] = {}
    for set_key, draw_key in options[np.argsort(-counts, kind="stable")].tolist():
        winners.setdefault(set_key, draw_key)
    return np.array([winners.get(key, key) for key in set_keys.tolist()], np.uint64)


def update(keys: np.ndarray, draw_keys: np.ndarray) -> None:
    """Record these images' draw keys. Images that have left the source keep their rows."""
    _save(_load() | _as_record(keys, draw_keys))


def _as_record(keys: np.ndarray, draw_keys: np.ndarray) -> Record:
    return dict(zip(keys.tolist(), draw_keys.tolist(), strict=True))


def _find_file() -> Path | None:
    """Return the record's path. An experiment's copy lacks the file until it is committed."""
    candidates = paths.candidates(paths.project_root() / FILE)
    return next((path for path in candidates if path.is_file()), None)


def _load() -> Record:
    path = _find_file()
    if path is None:
        return {}
    record = {}
    for line in path.read_text("utf-8", errors="replace").splitlines():
        # Other lines, such as the header or the markers of a merge conflict, are skipped.
        if row := _ROW.fullmatch(line):
            record[int(row[1], 16)] = int(row[2] or row[1], 16)
    return record


def _save(record: Record) -> None:
    """Write the record to the project that is being run, which may be an experiment's copy."""
    lines = ["key,drawn_by"]
    for key, draw_key in sorted(record.items()):
        lines.append(f"{format_key(key)},{'' if draw_key == key else format_key(draw_key)}")
    # Written among the stage's data and then moved, so that a kill cannot cut the record short.
    unfinished = paths.in_project(paths.SPLIT) / f"{FILE}.part"
    write_text(unfinished, "\n".join(lines) + "\n")
    unfinished.replace(paths.in_project(FILE))


def migrate() -> None:
    """Create the record for a project that was stored without one, from what it does hold.

    Call this before data/split and reports/ are emptied.
    """
    if _find_file() is None:
        record = _load_stored_split() or (_load_stored_cache() | _load_stored_report())
        if record:
            _save(record)


def _load_stored_split() -> Record:
    with suppress(UserError, OSError, ValueError, KeyError):
        stored = load_arrays(paths.in_project(paths.SPLIT) / "siblings")
        return _as_record(stored["own"], stored["drawn_by"])
    return {}


def _load_stored_cache() -> Record:
    content = read_checksummed(paths.cache_dir() / "sides") or b""
    pairs = np.frombuffer(content, np.uint64).reshape(-1, 2)
    # Where a key is listed twice, the first row counts.
    return dict(pairs[::-1].tolist())


def _load_stored_report() -> Record:
    """Read the only copy that a fresh clone of such a project has. It lists just the sets."""
    path = paths.in_project(paths.REPORTS) / "siblings.csv"
    with (
        suppress(OSError, ValueError, KeyError, TypeError),
        path.open(encoding="utf-8-sig", newline="") as file,
    ):
        rows = csv.DictReader(file)
        return {int(row["key"][1:], 16): int(row["drawn_by"][1:], 16) for row in rows}
    return {}
