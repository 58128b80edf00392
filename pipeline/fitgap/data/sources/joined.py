"""Joins the sources of a list in `data.source`, such as last month's images and this month's.

The first source's images keep their names, so that `data.corrections` still finds them. Those of
a later one are named by their paths from the project.
"""

import dataclasses
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath

import numpy as np

from fitgap.config.params import DataConfig
from fitgap.data.sources import labels, user_images
from fitgap.data.sources.batches import open_batch
from fitgap.data.sources.collection import Collection, Entry
from fitgap.errors import UserError
from fitgap.utils.files import digest, file_digest


@contextmanager
def open_joined(sources: Mapping[str, Path], data: DataConfig) -> Iterator[Collection]:
    """List the sources, which are keyed as params.yaml writes them. `data.group` is applied."""
    parts: dict[str, Collection] = {}
    with ExitStack() as stack:
        for written, path in sources.items():
            classes = {entry.label for part in parts.values() for entry in part.entries}
            try:
                if parts:
                    part = stack.enter_context(open_batch(path, data, sorted(classes - {""})))
                else:
                    part = stack.enter_context(user_images.open_source(path, data))
                parts[written] = _check_part(part, path, data)
            except UserError as error:
                cause = str(error).removeprefix("data.source: ")
                raise UserError(f"data.source: in {written}, {cause}") from None
        yield _join(parts, sources, data)


def _check_part(part: Collection, path: Path, data: DataConfig) -> Collection:
    """Return a source with its groups, and with every file that holds its images."""
    entries = part.entries
    labelled = [entry for entry in entries if entry.label not in ("", labels.UNLABELLED)]
    if not labelled:
        raise UserError("no image has a label. Label some, or take it out of the list.")
    if data.group:
        # A row of to-label.csv has the group that its image had in its own source.
        entries = [
            entry._replace(group=labels.capture_group(data.group, entry.name))
            if not (entry.weight and entry.group)
            else entry
            for entry in entries
        ]
    files = part.containers
    if user_images.is_self_contained(path):
        files = [path]
    elif part.root:
        files = [part.root / entry.name for entry in labelled]
    return dataclasses.replace(part, entries=entries, containers=files)


def _join(parts: dict[str, Collection], paths: Mapping[str, Path], data: DataConfig) -> Collection:
    entries: list[Entry] = []
    # From an image's new name to its source, and its name there.
    origins: dict[str, tuple[Collection, str]] = {}
    notes = []
    has_groups = {name: any(entry.group for entry in part.entries) for name, part in parts.items()}
    for written, part in parts.items():
        prefix = _name_prefix(written, paths[written], part) if entries else None
        for entry in part.entries:
            name = entry.name
            if prefix is not None:
                name = posixpath.normpath(posixpath.join(prefix, name))
            origin = origins.setdefault(name, (part, entry.name))
            if origin[0] is not part and not _is_same_file(origin, (part, entry.name)):
                raise UserError(
                    f"data.source: two sources have an image {name}. Rename or move {written}."
                )
            entries.append(entry._replace(name=name))
        notes += [f"In {written}: {note}" for note in part.notes]
        if any(has_groups.values()) and not has_groups[written]:
            notes.append(f"{written} gives no groups, so each of its images is a group of its own.")
    if any(entry.soft_label for entry in entries):
        entries = [e._replace(soft_label=e.soft_label or {e.label: 1.0}) for e in entries]

    def read_file(name: str) -> bytes:
        part, inner_name = origins[name]
        return part.read_file(inner_name)

    def read_array(name: str) -> np.ndarray:
        part, inner_name = origins[name]
        return part.read(inner_name)

    sources = list(parts.values())
    group_columns = [part.group_column for part in sources if part.group_column and not data.group]
    return Collection(
        entries,
        array_reader=None if all(part.has_files for part in sources) else read_array,
        file_reader=read_file,
        declared_classes=sources[0].declared_classes,
        ignored=sum(part.ignored for part in sources),
        containers=[file for part in sources for file in part.containers],
        notes=notes,
        group_column=next(iter(group_columns), None),
        time_column=next((part.time_column for part in sources if part.time_column), None),
    )


def _name_prefix(written: str, path: Path, part: Collection) -> str:
    """Return the folder in which a source's names start. It says nothing of this machine."""
    as_written = PurePath(written)
    # A table's names start in the table's own folder.
    is_table = part.root and not path.is_dir()
    if as_written.is_absolute() or written.startswith("~"):
        as_written = PurePath(*as_written.parts[-2:])
    return (as_written.parent if is_table else as_written).as_posix().lstrip("/")


def _is_same_file(*origins: tuple[Collection, str]) -> bool:
    files = {part.root and (part.root / name).resolve() for part, name in origins}
    return len(files) == 1 and None not in files


def fingerprint(collection: Collection) -> str:
    """Hash the joined sources' names, labels and content."""
    files, listing = collection.containers, (list(map(tuple, collection.entries)), collection.notes)

    def checksum(file: Path) -> str | None:
        # Decoding will report all such files together.
        with suppress(OSError):
            return file_digest(file)
        return None

    def compute() -> str:
        return digest(listing, sorted(collection.declared_classes), list(map(checksum, files)))

    key = (files, listing, sorted(collection.declared_classes))
    return user_images.cached_fingerprint(map(str, files), key, compute)
