"""The user's own images, of whatever kind of source: checked, decoded and put in order."""

import dataclasses
import hashlib
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from fitgap.config import paths
from fitgap.config.params import DataConfig
from fitgap.data import images
from fitgap.data.dataset import INPUTS, SPLITS, TRAIN, Dataset, check_classes
from fitgap.data.identity import key_of
from fitgap.data.sources import archive, arrays, folder, manifest, masks, parquet, remarks
from fitgap.data.sources.collection import Collection, Entry, captured, in_natural_order, normal
from fitgap.data.sources.packing import File, Packer, parallel_map
from fitgap.data.sources.remembered import unless_changed
from fitgap.errors import UserError, join_names
from fitgap.utils.files import digest, file_digest

FILE_SUFFIXES = (*archive.SUFFIXES, *manifest.SUFFIXES, ".npz")
MOST_NAMED = 100


def _is_one_file(source: Path) -> bool:
    """Whether its own bytes are all that there is to it."""
    return source.is_file() and source.suffix.lower() not in manifest.SUFFIXES


def _in_folder(root: Path, data: DataConfig) -> Collection:
    if arrays.idx_files(root):
        return arrays.collect_idx(root)
    return folder.collect(root, data.classes, data)


def _in_archive(source: Path, unpacked: Path, data: DataConfig) -> Collection:
    """Names start inside any wrapping folders, as they would in the folder that was packed."""
    inner = archive.unpack(source, unpacked)
    found = _in_folder(inner if arrays.idx_files(inner) else unpacked, data)
    wrapping = "".join(f"{part}/" for part in inner.relative_to(unpacked).parts)
    if not found.root or not all(one.name.startswith(wrapping) for one in found.entries):
        return dataclasses.replace(found, containers=[])
    entries = [one._replace(name=one.name.removeprefix(wrapping)) for one in found.entries]
    rest = {key: getattr(found, key) for key in ("declared", "ignored", "notes")}
    return Collection.of_files(entries, inner, **rest)


def _in_table(source: Path, data: DataConfig) -> Collection:
    if source.suffix.lower() == ".parquet" and parquet.image_columns(source):
        return parquet.collect(source.parent, [source.name], data)
    # Git can bring a manifest into an experiment's copy, and leave its images behind.
    *copies, last = paths.candidates(source.parent)
    for root in copies:
        with suppress(UserError):
            found = manifest.collect(source, data, root)
            if any((root / entry.name).is_file() for entry in found.entries):
                return found
    return manifest.collect(source, data, last)


@contextmanager
def opened(source: Path, data: DataConfig) -> Iterator[Collection]:
    if source.is_dir():
        yield _in_folder(source, data)
    elif not _is_one_file(source):
        yield _in_table(source, data)
    elif source.suffix.lower() == ".npz":
        yield arrays.collect_npz(source)
    else:
        with tempfile.TemporaryDirectory(dir=paths.scratch_dir()) as unpacked:
            yield _in_archive(source, Path(unpacked), data)


def _of_containers(files: Sequence[Path]) -> str:
    return digest([(path.name, file_digest(path)) for path in files])


def _of_entries(collection: Collection, classes: list[str], digests: Iterable[str]) -> str:
    return digest(classes, list(digests), *collection.notes)


def fingerprint(source: Path, data: DataConfig) -> str:
    """By names and content. Times and places only say whether those have to be read again."""
    if _is_one_file(source):
        return unless_changed([str(source)], str(source), lambda: file_digest(source))
    if source.is_dir() and (files := arrays.idx_files(source)):
        return _of_containers(files)
    with opened(source, data) as collection:
        entries, classes = chosen(collection, data)
    if collection.containers:
        held = collection.containers
        return unless_changed(map(str, held), held, lambda: _of_containers(held))

    def of_file(entry: Entry) -> str:
        assert collection.content
        try:
            return digest(entry, hashlib.sha256(collection.content(entry.name)).hexdigest())
        except images.UnreadableImageError:
            # Decoding names all such files at once.
            return digest(entry)

    def by_content() -> str:
        return _of_entries(collection, classes, parallel_map(of_file, entries, "Fingerprinting"))

    root = f"{collection.root}/"
    paths_of = (one.name if one.name.startswith("/") else root + one.name for one in entries)
    about = (root, classes, collection.notes, list(map(tuple, entries)))
    return unless_changed(paths_of, about, by_content)


def check(source: Path, data: DataConfig) -> list[str]:
    """Refuses what `read` would, short of decoding. Returns the notes and cautions."""
    with opened(source, data) as collection:
        entries = chosen(collection, data)[0]
        _refuse_missing(source.name, entries, collection, data)
        return collection.notes + [one.text for one in masks.cautions(entries, collection, data)]


def read(source: Path, data: DataConfig, into: Path | None = None) -> Dataset:
    title = re.sub(r"(\.tar)?\.\w+$", "", source.name) if source.is_file() else source.name
    with opened(source, data) as collection:
        dataset = decoded(collection, data, title, into)
    if _is_one_file(source) or not collection.root:
        return dataclasses.replace(dataset, fingerprint=fingerprint(source, data))
    return dataset


def decoded(
    collection: Collection, data: DataConfig, title: str, into: Path | None = None
) -> Dataset:
    """`into` is the folder in which it will be saved, so that the pixels are written only there."""
    entries, classes = chosen(collection, data)
    _refuse_missing(title, entries, collection, data)
    # Of the very bytes that are decoded: files can be changed and changed back meanwhile.
    files: dict[str, tuple[str, int, int]] = {}

    def pixels_of(name: str) -> np.ndarray | File:
        if collection.content is None:
            return collection.pixels(name)
        content = collection.content(name)
        files[name] = hashlib.sha256(content).hexdigest(), len(content), int.from_bytes(content[:2])
        return File(content, files[name][0])

    with Packer(data.image_size, data.resize, data.pixel_range, data.encoder_side) as packer:
        unreadable = packer.decode([entry.name for entry in entries], pixels_of)
        _refuse_unreadable(title, unreadable, data)
        digests = [digest(one, *files.get(one.name, ())[:1]) for one in entries]
        entries = [entry for entry in entries if entry.name not in unreadable]
        _check_classes(entries, classes)
        columns = _columns(entries, classes)
        columns["identities"] = np.array(packer.identities, np.uint64)
        pairs = list(zip(entries, packer.decoded, strict=True))
        facts = [(*one.size, *files.get(entry.name, ("", 0, 0))[1:]) for entry, one in pairs]
        columns["originals"] = np.array(facts, np.int64)
        # By content, so that renaming files or repacking them changes no result.
        keys = ("groups", "labels", "identities", "given")
        order = np.lexsort([columns[key] for key in keys if key in columns])
        if into:
            into.mkdir(parents=True, exist_ok=True)
            (into / INPUTS).unlink(missing_ok=True)
        inputs = packer.packed(order, into and into / INPUTS)
        thumbnails = packer.thumbnails(order, inputs)
    cautions = masks.cautions(entries, collection, data)
    cautions += remarks.blank([entry.name for entry, one in pairs if one.blank])
    cautions += remarks.cropped(columns["originals"], inputs.shape[1:], data)
    deep_notes, clipped = remarks.deep(packer.extremes, packer.preparation)
    return Dataset(
        title=title,
        classes=classes,
        inputs=inputs,
        thumbnails=thumbnails,
        names=[entries[row].name for row in order],
        ignored=collection.ignored,
        skipped=list(unreadable),
        preparation=packer.preparation,
        notes=collection.notes + deep_notes,
        cautions=cautions + clipped,
        fingerprint=_of_entries(collection, classes, digests),
        **{name: column[order] for name, column in columns.items()},
    )


def _refuse_missing(
    title: str, entries: list[Entry], collection: Collection, data: DataConfig
) -> None:
    if root := collection.root:
        names = (one.name for one in entries if not os.path.exists(os.path.join(root, one.name)))  # noqa: PTH110, PTH118
        _refuse_unreadable(title, dict.fromkeys(names, "No such file"), data)


def _refuse_unreadable(title: str, reasons: dict[str, str], data: DataConfig) -> None:
    if reasons and not data.skip_unreadable:
        lines = [f"\n  {name}: {reason}" for name, reason in reasons.items()]
        more = f"\n  and {len(lines) - MOST_NAMED:,} more" * (len(lines) > MOST_NAMED)
        raise UserError(
            f"These files of {title} cannot be read. Mend or remove them, or set "
            f"data.skip_unreadable: true.{''.join(lines[:MOST_NAMED])}{more}"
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


def chosen(collection: Collection, data: DataConfig) -> tuple[list[Entry], list[str]]:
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
    if not classes:
        raise UserError("data.source: no image is left. Check data.include and data.exclude.")
    if len(classes) < 2:
        raise UserError(
            f"data.source: two classes or more are needed, and it has only {classes[0]}."
        )
    present = {entry.label for entry in entries}
    if empty := [name for name in classes if name not in present]:
        raise UserError(
            f"data.source: there are no images of {join_names(empty)}. Add some, or "
            "leave that out with data.exclude or data.classes."
        )
    trained = {entry.label for entry in entries if entry.side == TRAIN}
    if untrained := [name for name in classes if name not in trained]:
        raise UserError(
            f"data.source: there is no training image of {join_names(untrained)}. Add some, spell the "
            f"class as the training set does ({join_names(in_natural_order(trained))}), or leave it "
            "out of data.classes."
        )


def _grouped(entries: Sequence[Entry], pattern: re.Pattern[str]) -> list[Entry]:
    grouped = []
    for entry in entries:
        if entry.group:
            raise UserError("data.group: the manifest has a group column too. Keep one of them.")
        if not (group := captured(pattern, entry.name)):
            raise UserError(f"data.group: {pattern.pattern} finds no group in {entry.name}.")
        grouped.append(entry._replace(group=group))
    return grouped


def _check_groups(entries: Sequence[Entry]) -> None:
    splits = defaultdict(set)
    for entry in entries:
        if entry.group:
            splits[normal(entry.group)].add(entry.side)
    crossing = [
        f"{group} ({' and '.join(SPLITS[side] for side in sorted(own))})"
        for group, own in splits.items()
        if len(own) > 1
    ]
    if crossing:
        raise UserError(
            f"data.source: its own split parts these groups: {join_names(crossing)}. Move each group "
            "to one side, or give no split and let fitgap draw one."
        )
