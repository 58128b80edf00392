"""split-keys.csv: the record that keeps a user's images in their splits as others are added.

A stratified split depends on all the images, and so do sets of siblings and runs. Drawn afresh, it
would move some images, and a new model could no longer be compared with an older one on them.

The file lies beside params.yaml, for git to track. Each row has a digest of the `split` settings,
the key of an image or a group, its split, and the key of its run if it is in one.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fitgap.config import paths
from fitgap.config.params import DataConfig, SplitConfig
from fitgap.data.dataset import SPLITS, TRAIN, Dataset
from fitgap.data.sources import NAMED_SOURCES
from fitgap.data.splitting import Splits
from fitgap.errors import UserError
from fitgap.utils.files import digest, read_json, write_text

FILE = Path("split-keys.csv")
# The letters keep a spreadsheet from reading these as numbers.
_ROW = re.compile(rf"(s\w+),k([0-9a-f]{{16}}),({'|'.join(SPLITS)}),(?:k([0-9a-f]{{16}}))?")


class Place(NamedTuple):
    split: int
    run: int | None = None


# By an image's identity, or by the key of its group.
Record = dict[int, Place]


def settings_digest(config: SplitConfig, dataset: Dataset) -> str:
    """Return a digest of all that should draw the splits afresh when it changes."""
    given = sorted(set(dataset.as_given().source_splits.tolist()))
    return "s" + digest(config.model_dump(exclude_defaults=True), given)[:6]


def load(settings: str) -> Record:
    return _load_all().get(settings, {})


def update(settings: str, record: Record) -> None:
    """Add to the file of the project that is being run, which may be an experiment's copy.

    Rows of other settings stay, and so do those of images that have left the source.
    """
    records = _load_all()
    records[settings] = records.get(settings, {}) | record
    lines = ["settings,key,split,run"]
    for name, places in sorted(records.items()):
        for key, (split, run) in sorted(places.items()):
            lines.append(
                f"{name},k{key:016x},{SPLITS[split]},{'' if run is None else f'k{run:016x}'}"
            )
    # Written among the stage's data and then moved, so that a kill cannot cut the record short.
    unfinished = paths.in_project(paths.SPLIT) / f"{FILE}.part"
    write_text(unfinished, "\n".join(lines) + "\n")
    unfinished.replace(paths.in_project(FILE))


def _find_file() -> Path | None:
    """Return the record's path. An experiment's copy lacks the file until it is committed."""
    candidates = paths.candidates(paths.project_root() / FILE)
    return next((path for path in candidates if path.is_file()), None)


def _load_all() -> dict[str, Record]:
    path = _find_file()
    records: dict[str, Record] = {}
    for line in path.read_text("utf-8", errors="replace").splitlines() if path else ():
        # Other lines, such as the header or the markers of a merge conflict, are skipped.
        if row := _ROW.fullmatch(line):
            settings, key, split, run = row.groups()
            place = Place(SPLITS.index(split), int(run, 16) if run else None)
            records.setdefault(settings, {})[int(key, 16)] = place
    return records


def migrate(data: DataConfig) -> None:
    """Record the splits of a project that was stored before there was a record.

    Call this before data/decoded and data/split are emptied.
    """
    folder = paths.in_project(paths.SPLIT)
    # With nothing stored, or something damaged, the splits are drawn afresh.
    with suppress(UserError, OSError, ValueError, KeyError):
        settings = read_json(folder / "summary.json")["settings"]
        if "by" in settings or data.source in NAMED_SOURCES or _find_file():
            return
        dataset = Dataset.load(paths.in_project(paths.DECODED))
        record = {
            key: Place(split)
            for split, rows in enumerate(Splits.load(folder).by_name().values())
            for key in dataset.split_keys[rows[dataset.source_splits[rows] == TRAIN]].tolist()
        }
        update(settings_digest(SplitConfig(**settings), dataset), record)
