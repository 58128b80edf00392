"""A folder of images, labelled by the first convention in `READINGS` that fits it."""

import dataclasses
import glob
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from fitgap.config.params import DataConfig
from fitgap.data.dataset import SPLITS, TRAIN
from fitgap.data.sources import manifest, parquet, tables
from fitgap.data.sources.collection import (
    SIDE_WORDS,
    Collection,
    Entry,
    Unsettled,
    captured,
    in_natural_order,
    normal,
    side_in,
    side_of_path,
)
from fitgap.data.sources.listing import Folder, Listing, filter_notes, is_clutter
from fitgap.data.sources.locating import Locator
from fitgap.errors import UserError, join_names
from fitgap.utils.formatting import count

UNLABELLED = re.compile(r"pred|unlabell?ed|infer", re.IGNORECASE)
# Where a name may hold its label: great_dane_12.jpg, cat_a7f.jpg, 12_t-shirt.jpg, a7f_cat.jpg.
LABEL_PATTERNS = (
    "(?:^|/)([^/0-9][^/]*?)[._ (-]*[0-9]+[)]?[.][^./]+$",
    "(?:^|/)([^/._ -]+)[._ -][^/]*[.][^./]+$",
    "(?:^|/)[0-9]+[._ -]+([^/]+)[.][^./]+$",
    "[._ -]([^/._ -]+)[.][^./]+$",
)


class Source(NamedTuple):
    files: Listing
    # What the patterns leave of the files.
    top: Folder
    data: DataConfig

    def without(self, names: Iterable[str]) -> dict[str, list[str]]:
        return {"exclude": [*self.data.exclude, *(f"/{glob.escape(name)}" for name in names)]}

    def others(self, suffixes: tuple[str, ...]) -> list[str]:
        names = (name for folder in self.top.walk() for name in folder.other_files)
        return [name for name in names if name.lower().endswith(suffixes)]


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_clutter(path.name))


def image_names(folder: Path) -> list[str]:
    return Listing(folder).top.all_images()


def _unwrapped(folder: Folder, classes: Sequence[str] = ()) -> Folder:
    """Past folders that only wrap another, and whatever holds no images beside them."""
    while len(inner := folder.with_images()) == 1 and inner[0].name.casefold() not in classes:
        others = (one for one in folder.subfolders if one is not inner[0])
        # An empty folder is a class that lacks images.
        if not all(any(one.other_files for one in other.walk()) for other in others):
            break
        folder = inner[0]
    return folder


def _set_aside(where: str, images: int) -> str:
    return f"{where} has no labels, so it is set aside ({count(images, 'image')})."


def _side_folders(top: Folder, source: Source) -> dict[Folder, int | None]:
    """Empty if the subfolders are classes. None marks a folder of images to be predicted."""
    folders, wanted = top.with_images(), set(map(normal, source.data.classes or ()))
    if wanted and wanted <= {folder.name for folder in top.subfolders}:
        return {}
    splits = {one: side_in(one.name) for one in folders}
    others = [one for one in folders if splits[one] is None and not UNLABELLED.search(one.name)]
    deep = [one for one in folders if splits[one] == TRAIN and one.subfolders]
    as_classes = {"If they are classes": {"classes": [one.name for one in folders]}}
    if not others and TRAIN in splits.values() and (deep or len(set(splits.values())) > 1):
        for side, word in enumerate(SPLITS):
            alike = [one for one in folders if splits[one] == side]
            if len(alike) > 1 and any(one.name.lower() not in SIDE_WORDS for one in alike):
                ways = {
                    f"If it is {one.path}": source.without(at.path for at in alike if at is not one)
                    for one in alike
                }
                names = join_names(one.path for one in alike)
                raise Unsettled(f"{names} could each be the {word} side", ways | as_classes)
        return splits
    if any(one.name.lower() in SIDE_WORDS for one in deep):
        raise Unsettled(
            f"beside {deep[0].path} there are images in {join_names(one.path for one in others)}",
            {"If they are no part of the data": source.without(one.path for one in others)}
            | as_classes,
        )
    # Among classes such as bus, car and train, train/ holds images where a side holds folders.
    doubtful = [one for one in folders if _looks_like_a_side(one)]
    if doubtful and not wanted:
        raise Unsettled(
            f"{join_names(one.name for one in doubtful)} could be a class or a side of a split",
            as_classes | {"To leave it out": source.without(one.path for one in doubtful)},
        )
    return {}


def _looks_like_a_side(folder: Folder) -> bool:
    if folder.subfolders:
        return not SIDE_WORDS.keys().isdisjoint(re.split("[^a-z]", folder.name.lower()))
    return SIDE_WORDS.get(folder.name.lower(), TRAIN) != TRAIN


def _sides_within(classes: list[Folder]) -> bool:
    """As in cat/train/ and cat/test/."""
    splits = {SIDE_WORDS.get(one.name.lower()) for folder in classes for one in folder.subfolders}
    loose = any(folder.images for folder in classes)
    return not loose and None not in splits and TRAIN in splits and len(splits) > 1


def _by_folders(source: Source) -> Collection | None:
    """CLASS/, SIDE/CLASS/ or CLASS/SIDE/, in any wrapping."""
    top = _unwrapped(source.top)
    splits = _side_folders(top, source) or {top: TRAIN}
    trained = [_unwrapped(folder) for folder, side in splits.items() if side == TRAIN]
    known = [one.name.casefold() for folder in trained for one in folder.subfolders]
    if len(known) < 2 or not any(folder.with_images() for folder in trained):
        return None
    entries, classes, notes, aside = [], set(), [], 0
    for outer, side in splits.items():
        folder = _unwrapped(outer, () if side == TRAIN else known)
        if side is None or not folder.with_images():
            notes.append(_set_aside(outer.path, images := len(outer.all_images())))
            aside += images
            continue
        within = outer is top and _sides_within(folder.subfolders)
        for one in folder.subfolders:
            classes.add(label := one.name)
            for part in one.subfolders if within else [one]:
                own = SIDE_WORDS[part.name.lower()] if within else side
                entries += [Entry(name, label, own) for name in part.all_images()]
        if within:
            notes.append("Each class's folder holds its own sides.")
        elif folder.path.rstrip("/").lower() not in ("", *SIDE_WORDS):
            role = "the classes" if outer is top else f"the {SPLITS[side]} side"
            notes.append(f"{folder.path} holds {role}.")
    if unused := source.others((".csv", ".tsv", ".xlsx", ".jsonl")):
        notes.append(
            f"Folders name the classes, so {join_names(unused, 3)} is not read. To read such a "
            "table instead, make it the data.source."
        )
    loose = len(source.top.all_images()) - len(entries) - aside
    return Collection.of_files(
        entries, source.files.root, declared=frozenset(classes), ignored=loose, notes=notes
    )


def _by_pattern(source: Source) -> Collection | None:
    """`data.label` takes the label from each path."""
    if not source.data.label:
        return None
    names, pattern = source.top.all_images(), re.compile(source.data.label)
    splits = [side_of_path(name.rpartition("/")[0]) for name in names]
    split = None not in splits and TRAIN in splits
    entries = [
        Entry(name, captured(pattern, name), side if split and side else TRAIN)
        for name, side in zip(names, splits, strict=True)
    ]
    entries, notes = manifest.without_unlabelled_sides(entries)
    if missed := [entry.name for entry in entries if not entry.label]:
        raise UserError(
            f"data.label: {pattern.pattern} finds no label in {join_names(missed, 3)}. Mend it, or "
            "leave such files out with data.exclude."
        )
    return Collection.of_files(entries, source.files.root, notes=notes)


def _one_a_side(names: list[str], source: Source, belongs: Callable[[str], str]) -> None:
    """Refuses rival tables. Those for which `belongs` is equal are parts of one."""
    for side in {side_of_path(name) or TRAIN for name in names}:
        alike = [name for name in names if (side_of_path(name) or TRAIN) == side]
        if len(rivals := list(dict.fromkeys(map(belongs, alike)))) > 1:
            ways = {
                f"If it is {one}": source.without(other for other in rivals if other != one)
                for one in rivals[:4]
            }
            raise Unsettled(f"{join_names(rivals)} could each give the labels", ways)


def _by_parquet(source: Source) -> Collection | None:
    root = source.files.root
    names = [name for name in source.others((".parquet",)) if parquet.image_columns(root / name)]
    if not names:
        return None
    # Hugging Face gives each variant of a data set a folder.
    _one_a_side(names, source, lambda name: name[: name.rfind("/") + 1])
    return parquet.collect(root, names, source.data)


def _by_tables(source: Source) -> Collection | None:
    """A metadata.csv, or whichever tables in the folder label its images."""
    names = [name for name in source.others(tables.SUFFIXES) if "submission" not in name.lower()]
    names = [name for name in names if Path(name).stem.lower() == "metadata"] or names
    # A text file beside each image is no table.
    if len(names) > manifest.MOST_TABLES:
        names = [name for name in names if not name.lower().endswith(".txt")]
    locator, read, failures = Locator(source.files.root, source.data, source.files), {}, []
    for name in names:
        try:
            read[name] = manifest.labelled(name, locator, source.data, side_of_path(name))
        except manifest.NoManifest:
            continue
        except UserError as failure:
            failures.append(failure)
    if failures:
        raise failures[0]
    if not read:
        return None
    # Each metadata.csv labels its own folder.
    _one_a_side([name for name in read if Path(name).stem.lower() != "metadata"], source, str)
    entries, notes = manifest.without_unlabelled_sides(
        [one for own, _ in read.values() for one in own]
    )
    notes = [f"The labels are those of {join_names(read)}.", *notes]
    notes += [note for _, own in read.values() for note in own]
    named = {entry.name for own, _ in read.values() for entry in own}
    if aside := [name for name in source.top.all_images() if name not in named]:
        notes.append(
            f"No row names {count(len(aside), 'image')}, set aside: {join_names(aside, 2)}."
        )
    return manifest.collection(entries, source.files.root, notes)


def _by_names(source: Source) -> None:
    """Labels in file names are never guessed, but the line that reads them is offered."""
    names = [name for name in source.top.all_images() if not side_of_path(name.rpartition("/")[0])]
    ways: dict[str, dict[str, str]] = {}
    for pattern in map(re.compile, LABEL_PATTERNS):
        labels = {captured(pattern, name) for name in names}
        if "" not in labels and 2 <= len(labels) <= len(names) / 2:
            words = f"For the classes {join_names(in_natural_order(labels), 5)}"
            ways.setdefault(words, {"label": pattern.pattern})
    if ways:
        raise Unsettled("there are no class folders, but the file names may hold the labels", ways)


READINGS = (_by_pattern, _by_folders, _by_parquet, _by_tables, _by_names)


def collect(root: Path, wanted: Sequence[str] | None, data: DataConfig | None = None) -> Collection:
    data = data or DataConfig(source=str(root), classes=tuple(wanted) if wanted else None)
    files = Listing(root)
    patterns = data.include or data.exclude
    source = Source(
        files, (files.top.filtered(data) if patterns else files.top) or Folder(""), data
    )
    notes = filter_notes(files.top.all_images(), data) if patterns else []
    if files.loops:
        notes.append(f"Links back into the source are not followed: {join_names(files.loops)}.")
    # Naming columns says that a table has the labels.
    for reading in (_by_parquet, _by_tables) if data.columns else READINGS:
        if found := reading(source):
            others = sum(len(folder.other_files) for folder in files.top.walk())
            ignored = found.ignored + others + files.clutter
            return dataclasses.replace(found, ignored=ignored, notes=found.notes + notes)
    held = " ".join([f"It holds {count(len(source.top.all_images()), 'image')}.", *notes])
    raise UserError(
        "data.source: the folder needs a subfolder for each of two classes or more, as in cat/ "
        "and dog/, or a table with a row for each image, or data.label to take the labels from "
        f"its file names. {held}"
    )
