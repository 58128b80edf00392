"""Parquet files with the images inside, as Hugging Face publishes them."""

import functools
import importlib.util
import json
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from fitgap.config import paths
from fitgap.config.params import DataConfig
from fitgap.data import images
from fitgap.data.sources import manifest
from fitgap.data.sources.collection import Collection, Unsettled, side_of_path
from fitgap.data.sources.columns import find_columns
from fitgap.data.sources.listing import is_wanted
from fitgap.data.sources.tables import Rows, as_rows
from fitgap.errors import UserError, join_names

ROWS_A_READ = 64


def _opened(path: Path) -> Any:
    if importlib.util.find_spec("pyarrow") is None:
        raise UserError(f"{path.name} needs an extra package. Install it: pip install pyarrow")
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(path)
    except ValueError:
        raise UserError(f"data.source: {path.name} is not a whole Parquet file.") from None


def image_columns(path: Path) -> list[str]:
    """Each holds a file's bytes, alone or with its name."""
    return [column.name for column in _opened(path).schema_arrow if "binary" in str(column.type)]


def _image_column(path: Path, data: DataConfig) -> str:
    names = image_columns(path)
    if data.columns.get("path") in names:
        return data.columns["path"]
    if len(names) > 1:
        ways = {f"If it is {one}": {"columns": data.columns | {"path": one}} for one in names}
        raise Unsettled(f"the columns {join_names(names)} could each hold the images", ways)
    return names[0]


def _rows(root: Path, name: str, column: str) -> Rows:
    """As a manifest, with a path of the form FILE/ROW/NAME, and the classes by their names."""
    file = _opened(root / name)
    schema = file.schema_arrow
    plain = [
        one.name for one in schema if not one.type.num_fields and "binary" not in str(one.type)
    ]
    frame = file.read(plain).to_pandas(ignore_metadata=True)
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    for key, feature in about.get("info", {}).get("features", {}).items():
        if key in frame and "names" in feature:
            frame[key] = frame[key].map(dict(enumerate(feature["names"])))
    own_names = frame.pop("path").tolist() if "path" in frame else [None] * file.metadata.num_rows
    if "path: " in str(schema.field(column).type):
        own_names = file.read([f"{column}.path"]).flatten().column(0).to_pylist()
    frame["path"] = [f"{name}/{row}/{own or ''}".rstrip("/") for row, own in enumerate(own_names)]
    return as_rows(frame, header=True)


class _Unpacked:
    """Parquet is slow to read a row at a time, so the first request copies all images out."""

    def __init__(self, root: Path, columns: dict[str, str], names: list[str]) -> None:
        self._root, self._columns, self._names = root, columns, names
        self._lock, self._scratch = threading.Lock(), paths.scratch_dir()
        self._places: dict[str, tuple[int, int]] = {}

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file, names = tempfile.TemporaryFile(dir=self._scratch), iter(self._names)  # noqa: SIM115
        for name, column in self._columns.items():
            for batch in _opened(self._root / name).iter_batches(ROWS_A_READ, columns=[column]):
                for cell in batch.column(0).to_pylist():
                    content = (cell["bytes"] if isinstance(cell, dict) else cell) or b""
                    self._places[next(names)] = file.tell(), file.write(content)
        return file

    def content(self, name: str) -> bytes:
        with self._lock:
            file = self._file
            start, length = self._places[name]
            file.seek(start)
            return file.read(length)


def collect(root: Path, names: Sequence[str], data: DataConfig) -> Collection:
    columns = {name: _image_column(root / name, data) for name in names}
    others = data.model_copy(update={"columns": data.columns | {"path": "path"}})
    entries, notes = [], []
    for name, column in columns.items():
        with manifest.rows_explained(name):
            table = find_columns(_rows(root, name, column), others, lambda _: [])
            side = side_of_path(name) if len(names) > 1 else None
            entries += manifest.entries_of(table, data, side)
        notes += table.notes
    unpacked = _Unpacked(root, columns, [entry.name for entry in entries])
    entries, aside = manifest.without_unlabelled_sides(entries)
    return Collection(
        [entry for entry in entries if is_wanted(entry.name, data)],
        lambda name: images.read(unpacked.content(name)),
        content=unpacked.content,
        containers=[root / name for name in names],
        notes=[*dict.fromkeys(notes), *aside],
    )
