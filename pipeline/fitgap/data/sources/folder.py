"""Reads a folder of images, labelled by the first layout in `LAYOUTS` that fits it."""

import dataclasses
import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fitgap.config.params import DataConfig
from fitgap.data.dataset import SPLITS, TEST, TRAIN, VALIDATION
from fitgap.data.sources import containers, manifest, tables
from fitgap.data.sources.collection import (
    SPLIT_WORDS,
    AmbiguousSourceError,
    Collection,
    Entry,
    Folder,
    Listing,
    capture,
    describe_filters,
    folder_of,
    is_wanted,
    natural_sorted,
    normalize_name,
    split_in_name,
    split_in_path,
)
from fitgap.errors import UserError, join_names
from fitgap.utils.formatting import count

# Beyond this many tables, the .txt files are taken for notes on single images.
MAX_TABLES = 20
_UNLABELLED_FOLDER = re.compile(r"pred|unlabell?ed|infer", re.IGNORECASE)
# Where a file's name may hold its label.
_LABEL_PATTERNS = (
    "(?:^|/)([^/0-9][^/]*?)[._ (-]*[0-9]+[)]?[.][^./]+$",  # great_dane_12.jpg
    "(?:^|/)([^/._ -]+)[._ -][^/]*[.][^./]+$",  # cat_a7f.jpg
    "(?:^|/)[0-9]+[._ -]+([^/]+)[.][^./]+$",  # 12_t-shirt.jpg
    "[._ -]([^/._ -]+)[.][^./]+$",  # a7f_cat.jpg
)


@dataclass(frozen=True)
class _Source:
    listing: Listing
    # The listing's tree after data.include and data.exclude.
    top: Folder
    data: DataConfig

    def files_ending_in(self, suffixes: tuple[str, ...]) -> list[str]:
        return [name for name in self.top.all_other_files() if name.lower().endswith(suffixes)]

    def keys_to_exclude(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Return the keys of `data` that would also leave out these files or folders."""
        return {"exclude": [*self.data.exclude, *(f"/{glob.escape(name)}" for name in names)]}


def collect(root: Path, data: DataConfig) -> Collection:
    """List a folder and label its images, or refuse it with the keys that would settle it."""
    listing = Listing(root)
    top, notes = listing.top, []
    if data.include or data.exclude:
        top = listing.top.apply_filters(data) or Folder("")
        notes = describe_filters(listing.top.all_images(), data)
    if listing.loops:
        notes.append(f"Links back into the source are not followed: {join_names(listing.loops)}.")
    source = _Source(listing, top, data)

    # Naming columns says that a table has the labels.
    for read_layout in TABLE_LAYOUTS if data.columns else LAYOUTS:
        if collection := read_layout(source):
            ignored = collection.ignored + len(listing.top.all_other_files()) + listing.hidden_files
            return dataclasses.replace(collection, ignored=ignored, notes=collection.notes + notes)
    if not data.columns:
        _suggest_label_patterns(source)
    details = " ".join([f"It holds {count(len(top.all_images()), 'image')}.", *notes])
    raise UserError(
        "data.source: the folder needs a subfolder for each of two classes or more, as in cat/ "
        "and dog/, or a table with a row for each image, or data.label to take the labels from "
        f"its file names. {details}"
    )


# Labels in file names


def _read_label_pattern(source: _Source) -> Collection | None:
    """Take each label from the image's path with the regular expression data.label."""
    if not source.data.label:
        return None
    names, pattern = source.top.all_images(), re.compile(source.data.label)
    splits = [split for name in names if (split := split_in_path(folder_of(name))) is not None]
    # Folders count as splits only if every image is in one, and one of them is train.
    if len(splits) < len(names) or TRAIN not in splits:
        splits = [TRAIN] * len(names)
    entries = [
        Entry(name, capture(pattern, name), split)
        for name, split in zip(names, splits, strict=True)
    ]
    entries, notes = manifest.drop_unlabelled_splits(entries)
    if unlabelled := [entry.name for entry in entries if not entry.label]:
        raise UserError(
            f"data.label: {pattern.pattern} finds no label in {join_names(unlabelled, 3)}. Mend "
            "it, or leave such files out with data.exclude."
        )
    return Collection(entries, root=source.listing.root, notes=notes)


def _suggest_label_patterns(source: _Source) -> None:
    """Refuse with each data.label that would fit. Labels in file names are never guessed."""
    names = source.top.all_images()
    names = [name for name in names if split_in_path(folder_of(name)) not in (VALIDATION, TEST)]
    options: dict[str, dict[str, str]] = {}
    for pattern in map(re.compile, _LABEL_PATTERNS):
        labels = {capture(pattern, name) for name in names}
        if "" not in labels and 2 <= len(labels) <= len(names) / 2:
            description = f"For the classes {join_names(natural_sorted(labels), 5)}"
            options.setdefault(description, {"label": pattern.pattern})
    if options:
        cause = "there are no class folders, but the file names may hold the labels"
        raise AmbiguousSourceError(cause, options)


# Labels in folder names


def _read_class_folders(source: _Source) -> Collection | None:
    """Read CLASS/, SPLIT/CLASS/ or CLASS/SPLIT/, inside any folders that only wrap them."""
    top = _unwrap(source.top)
    split_folders = _find_split_folders(top, source) or {top: TRAIN}
    train_folders = [_unwrap(folder) for folder, split in split_folders.items() if split == TRAIN]
    train_classes = [child.name.casefold() for train in train_folders for child in train.subfolders]
    if len(train_classes) < 2 or not any(train.image_subfolders() for train in train_folders):
        return None

    entries, notes, unlabelled_count = [], [], 0
    classes: set[str] = set()
    for split_folder, split in split_folders.items():
        # A test folder may hold only one class, which must not be taken for a wrapper.
        folder = _unwrap(split_folder, stop_at=() if split == TRAIN else train_classes)
        if split is None or not folder.image_subfolders():
            image_count = len(split_folder.all_images())
            unlabelled_count += image_count
            images = count(image_count, "image")
            notes.append(f"{split_folder.path} has no labels, so it is set aside ({images}).")
            continue
        classes.update(class_folder.name for class_folder in folder.subfolders)
        if split_folder is top and _have_split_subfolders(folder.subfolders):
            for class_folder in folder.subfolders:
                for part in class_folder.subfolders:
                    entries += _entries_in(part, class_folder.name, SPLIT_WORDS[part.name.lower()])
            notes.append("Each class's folder holds its own splits.")
            continue
        for class_folder in folder.subfolders:
            entries += _entries_in(class_folder, class_folder.name, split)
        if folder.path.rstrip("/").lower() not in ("", *SPLIT_WORDS):
            content = "the classes" if split_folder is top else f"the {SPLITS[split]} split"
            notes.append(f"{folder.path} holds {content}.")

    if unread_tables := source.files_ending_in((".csv", ".tsv", ".xlsx", ".jsonl")):
        notes.append(
            f"Folders name the classes, so {join_names(unread_tables, 3)} is not read. To read "
            "such a table instead, make it the data.source."
        )
    return Collection(
        entries,
        root=source.listing.root,
        declared_classes=frozenset(classes),
        ignored=len(source.top.all_images()) - len(entries) - unlabelled_count,
        notes=notes,
    )


def _entries_in(folder: Folder, label: str, split: int) -> list[Entry]:
    return [Entry(name, label, split) for name in folder.all_images()]


def _unwrap(folder: Folder, stop_at: Sequence[str] = ()) -> Folder:
    """Descend while just one subfolder has images, unless its casefolded name is in `stop_at`."""
    while len(inner := folder.image_subfolders()) == 1 and inner[0].name.casefold() not in stop_at:
        # A folder of other files is passed over, but an empty one is a class that lacks images.
        others = (child for child in folder.subfolders if child is not inner[0])
        if not all(other.all_other_files() for other in others):
            break
        folder = inner[0]
    return folder


def _find_split_folders(top: Folder, source: _Source) -> dict[Folder, int | None]:
    """Return each subfolder's split, with None for unlabelled images. Empty if they are classes."""
    wanted_classes = set(map(normalize_name, source.data.classes or ()))
    if wanted_classes and wanted_classes <= {folder.name for folder in top.subfolders}:
        return {}
    folders = top.image_subfolders()
    splits = {folder: split_in_name(folder.name) for folder in folders}
    others = [
        folder.path
        for folder in folders
        if splits[folder] is None and not _UNLABELLED_FOLDER.search(folder.name)
    ]
    # Among classes such as bus, car and train, train/ holds images where a split holds folders.
    nested_train = [folder for folder in folders if splits[folder] == TRAIN and folder.subfolders]
    as_classes = {"If they are classes": {"classes": [folder.name for folder in folders]}}

    if not others and TRAIN in splits.values() and (nested_train or len(set(splits.values())) > 1):
        for split, split_name in enumerate(SPLITS):
            rivals = [folder for folder in folders if splits[folder] == split]
            if len(rivals) > 1 and any(rival.name.lower() not in SPLIT_WORDS for rival in rivals):
                names = [rival.path for rival in rivals]
                raise AmbiguousSourceError(
                    f"{join_names(names)} could each be the {split_name} split",
                    {f"If it is {name}": _keys_to_keep_only(name, names, source) for name in names}
                    | as_classes,
                )
        return splits
    if any(folder.name.lower() in SPLIT_WORDS for folder in nested_train):
        raise AmbiguousSourceError(
            f"beside {nested_train[0].path} there are images in {join_names(others)}",
            {"If they are no part of the data": source.keys_to_exclude(others)} | as_classes,
        )
    doubtful = list(filter(_looks_like_a_split, folders))
    if doubtful and not wanted_classes:
        leave_out = source.keys_to_exclude(folder.path for folder in doubtful)
        raise AmbiguousSourceError(
            f"{join_names(folder.name for folder in doubtful)} could be a class or a split",
            as_classes | {"To leave it out": leave_out},
        )
    return {}


def _keys_to_keep_only(name: str, rivals: list[str], source: _Source) -> dict[str, list[str]]:
    return source.keys_to_exclude(rival for rival in rivals if rival != name)


def _looks_like_a_split(folder: Folder) -> bool:
    name = folder.name.lower()
    if folder.subfolders:
        return any(word in SPLIT_WORDS for word in re.split("[^a-z]", name))
    return SPLIT_WORDS.get(name) in (VALIDATION, TEST)


def _have_split_subfolders(class_folders: list[Folder]) -> bool:
    """Return whether the layout is that of cat/train/ and cat/test/."""
    if any(folder.images for folder in class_folders):
        return False
    parts = (part for folder in class_folders for part in folder.subfolders)
    splits = {SPLIT_WORDS.get(part.name.lower()) for part in parts}
    return None not in splits and TRAIN in splits and len(splits) > 1


# Labels in tables


def _read_parquet_files(source: _Source) -> Collection | None:
    root, names = source.listing.root, source.files_ending_in((".parquet",))
    names = [name for name in names if containers.parquet_image_columns(root / name)]
    if not names:
        return None
    # Hugging Face gives each variant of a data set a folder, in which a split has many files.
    _refuse_rival_tables({name: folder_of(name) for name in names}, source)
    return containers.collect_parquet(root, names, source.data)


def _read_manifests(source: _Source) -> Collection | None:
    """Read each metadata.csv, or else whichever tables in the folder label its images."""
    root, data = source.listing.root, source.data
    locator = manifest.FileLocator(root, source.listing.top.all_images())
    manifest_names, all_entries, manifest_notes = [], [], []
    for name in _find_tables(source):
        try:
            entries, notes = manifest.read_entries(
                root / name, name, locator, data, split_in_path(name)
            )
        except tables.NotAManifestError:
            continue
        manifest_names.append(name)
        all_entries += [entry for entry in entries if is_wanted(entry.name, data)]
        manifest_notes += notes
    if not manifest_names:
        return None
    # Each metadata.csv labels its own folder, so those are no rivals.
    _refuse_rival_tables({name: name for name in manifest_names if not _is_metadata(name)}, source)

    entries, unlabelled_notes = manifest.drop_unlabelled_splits(all_entries)
    notes = [f"The labels are those of {join_names(manifest_names)}."]
    notes += unlabelled_notes + manifest_notes
    listed = {entry.name for entry in all_entries}
    if unlisted := [name for name in source.top.all_images() if name not in listed]:
        images = count(len(unlisted), "image")
        notes.append(f"No row names {images}, set aside: {join_names(unlisted, 2)}.")
    return manifest.to_collection(entries, root, notes)


def _is_metadata(name: str) -> bool:
    return Path(name).stem.lower() == "metadata"


def _find_tables(source: _Source) -> list[str]:
    names = source.files_ending_in(tables.SUFFIXES)
    names = [name for name in names if "submission" not in name.lower()]
    names = tables.narrow_down(names, _is_metadata)
    if len(names) > MAX_TABLES:
        names = [name for name in names if not name.lower().endswith(".txt")]
    return names


def _refuse_rival_tables(table_by_file: dict[str, str], source: _Source) -> None:
    """Refuse if one split has several tables. Files that are parts of one table map to one name."""
    tables_by_split = defaultdict(list)
    for file, table in table_by_file.items():
        tables_by_split[split_in_path(file) or TRAIN].append(table)
    for split in sorted(tables_by_split):
        rivals = list(dict.fromkeys(tables_by_split[split]))
        if len(rivals) > 1:
            options = {
                f"If it is {name}": _keys_to_keep_only(name, rivals, source) for name in rivals[:4]
            }
            raise AmbiguousSourceError(f"{join_names(rivals)} could each give the labels", options)


# Each returns None if the folder does not have its layout.
TABLE_LAYOUTS = (_read_parquet_files, _read_manifests)
LAYOUTS = (_read_label_pattern, _read_class_folders, *TABLE_LAYOUTS)
