"""The user's own images, of whatever kind of source: checked, decoded and put in order."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fitgap.data.dataset import SIDES, TRAIN, Dataset, check_classes
from fitgap.data.identity import key_of
from fitgap.data.sources import archive, arrays, folder, manifest
from fitgap.data.sources.collection import Collection, Entry, in_natural_order, normal
from fitgap.data.sources.packing import Packer, in_parallel
from fitgap.errors import UserError, listing
from fitgap.project import paths
from fitgap.project.files import digest, file_digest
from fitgap.settings.params import Data

FILE_SUFFIXES = (*archive.SUFFIXES, *manifest.SUFFIXES, ".npz")


def _is_manifest(source: Path) -> bool:
    return source.is_file() and source.suffix.lower() in manifest.SUFFIXES


def _in_folder(root: Path, data: Data) -> Collection:
    return (
        arrays.collect_idx(root) if arrays.idx_files(root) else folder.collect(root, data.classes)
    )


@contextmanager
def opened(source: Path, data: Data) -> Iterator[Collection]:
    if source.is_dir():
        yield _in_folder(source, data)
    elif _is_manifest(source):
        yield manifest.collect(source)
    elif source.suffix.lower() == ".npz":
        yield arrays.collect_npz(source)
    else:
        with tempfile.TemporaryDirectory(dir=paths.scratch()) as unpacked:
            yield _in_folder(archive.unpack(source, Path(unpacked)), data)


def fingerprint(source: Path, data: Data) -> str:
    """By names and content, never by times or the source's own place."""
    if source.is_file() and not _is_manifest(source):
        return file_digest(source)
    if source.is_dir() and (files := arrays.idx_files(source)):
        return digest([(path.name, file_digest(path)) for path in files])
    root = source if source.is_dir() else source.parent

    def content(entry: Entry) -> str | None:
        try:
            return digest(entry, file_digest(root / entry.name))
        except (OSError, ValueError):
            # Decoding names all such files at once.
            return digest(entry)

    with opened(source, data) as collection:
        entries, classes = _chosen(collection, data)
    return digest(classes, list(in_parallel(content, entries, "Fingerprinting")))


def read(source: Path, data: Data) -> Dataset:
    with opened(source, data) as collection, Packer(data.image_size) as packer:
        entries, classes = _chosen(collection, data)
        unreadable = packer.decode([entry.name for entry in entries], collection.pixels)
        if unreadable and not data.skip_unreadable:
            raise UserError(
                f"These files of {source.name} cannot be read. Mend or remove them, or set "
                "data.skip_unreadable: true."
                + "".join(f"\n  {name}: {reason}" for name, reason in unreadable.items())
            )
        entries = [entry for entry in entries if entry.name not in unreadable]
        _check_classes(entries, classes)
        columns = _columns(entries, classes)
        columns["identities"] = np.array(packer.identities, np.uint64)
        # By content, so that renaming files or repacking them changes no result.
        keys = ("groups", "labels", "identities", "given")
        order = np.lexsort([columns[key] for key in keys if key in columns])
        columns = {name: column[order] for name, column in columns.items()}
        return Dataset(
            title=re.sub(r"(\.tar)?\.\w+$", "", source.name) if source.is_file() else source.name,
            classes=classes,
            inputs=packer.packed(order),
            names=[entries[row].name for row in order],
            ignored=collection.ignored,
            skipped=list(unreadable),
            **columns,
        )


def _columns(entries: list[Entry], classes: list[str]) -> dict[str, Any]:
    numbers = {name: number for number, name in enumerate(classes)}
    columns = {
        "labels": np.array([numbers[entry.label] for entry in entries], np.int64),
        "given": np.array([entry.side for entry in entries], np.int8),
    }
    if groups := [normal(entry.group) for entry in entries if entry.group]:
        keys = [key_of(name.encode(errors="replace")) for name in groups]
        columns["groups"] = np.array(keys, np.uint64)
    if soft := [[entry.soft[name] for name in classes] for entry in entries if entry.soft]:
        shares = np.array(soft, np.float32) + np.finfo(np.float32).tiny
        columns["soft_labels"] = shares / shares.sum(1, keepdims=True)
    return columns


def _chosen(collection: Collection, data: Data) -> tuple[list[Entry], list[str]]:
    """The entries that `data` asks for, with their groups, and the classes in order."""
    present = in_natural_order(collection.declared | {one.label for one in collection.entries})
    classes = [normal(name) for name in data.classes or present]
    check_classes(classes, present)
    wanted = set(classes)
    entries = [entry for entry in collection.entries if entry.label in wanted]
    _check_classes(entries, classes)
    if data.group:
        entries = _grouped(entries, re.compile(data.group))
    _check_groups(entries)
    return entries, classes


def _check_classes(entries: Sequence[Entry], classes: Sequence[str]) -> None:
    if len(classes) < 2:
        raise UserError(
            f"data.source: two classes or more are needed, and it has only {classes[0]}."
        )
    present = {entry.label for entry in entries}
    if empty := [name for name in classes if name not in present]:
        raise UserError(
            f"data.source: there are no images of {listing(empty)}. Add some, or remove the class."
        )
    trained = {entry.label for entry in entries if entry.side == TRAIN}
    if untrained := [name for name in classes if name not in trained]:
        raise UserError(
            f"data.source: there is no training image of {listing(untrained)}. Add some, spell the "
            f"class as the training set does ({listing(in_natural_order(trained))}), or leave it "
            "out of data.classes."
        )


def _grouped(entries: Sequence[Entry], pattern: re.Pattern[str]) -> list[Entry]:
    grouped = []
    for entry in entries:
        if entry.group:
            raise UserError("data.group: the manifest has a group column too. Keep one of them.")
        found = pattern.search(normal(entry.name))
        group = found and "/".join(filter(None, found.groups() or [found[0]]))
        if not group:
            raise UserError(f"data.group: {pattern.pattern} finds no group in {entry.name}.")
        grouped.append(entry._replace(group=group))
    return grouped


def _check_groups(entries: Sequence[Entry]) -> None:
    sides = defaultdict(set)
    for entry in entries:
        if entry.group:
            sides[normal(entry.group)].add(entry.side)
    crossing = [
        f"{group} ({' and '.join(SIDES[side] for side in sorted(own))})"
        for group, own in sides.items()
        if len(own) > 1
    ]
    if crossing:
        raise UserError(
            f"data.source: its own split parts these groups: {listing(crossing)}. Move each group "
            "to one side, or give no split and let fitgap draw one."
        )
