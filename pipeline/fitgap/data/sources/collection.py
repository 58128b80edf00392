"""A user's images before decoding, and what every reader of a source needs to list them.

Each kind of source (folders, a manifest, arrays, Parquet) is read into a `Collection`. An image's
name is its path from the source's root, as text with forward slashes: half a million Path objects
would be slow.
"""

import fnmatch
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fitgap.config.params import DataConfig
from fitgap.data import images
from fitgap.data.dataset import TEST, TRAIN, VALIDATION
from fitgap.errors import UserError, join_names

SPLIT_WORDS = {
    "train": TRAIN,
    "training": TRAIN,
    "trn": TRAIN,
    "val": VALIDATION,
    "valid": VALIDATION,
    "validation": VALIDATION,
    "test": TEST,
    "testing": TEST,
    "tst": TEST,
}
# In data.columns, says that no column has this role.
NO_COLUMN = "none"
# As data.label, takes the name of the folder in which an image lies.
LAST_FOLDER = "([^/]+)/[^/]+$"
# One word of a longer name, as in seg_train, testset or val2017.
_SPLIT_WORD = re.compile(rf"({'|'.join(SPLIT_WORDS)})(?:set|data|images?|val)?")
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}


class Entry(NamedTuple):
    """One image of a source."""

    name: str
    label: str
    split: int = TRAIN
    group: str | None = None
    # Each class's probability.
    soft_label: dict[str, float] | None = None
    # The cell of a time column, as it is written.
    time: str | None = None
    # The name and the cell of each of its table's other columns that has few values.
    columns: tuple[tuple[str, str], ...] = ()
    # For a row of to-label.csv: how many images of its batch it stands for.
    weight: float | None = None


@dataclass(frozen=True)
class Collection:
    """A source's entries and how to read their images. One of three fields says where they are."""

    entries: list[Entry]
    # For arrays: from an entry's name to its pixels.
    array_reader: Callable[[str], np.ndarray] | None = None
    # For files inside other files: from an entry's name to its bytes.
    file_reader: Callable[[str], bytes] | None = None
    # For files on disk: the folder that the names start from.
    root: Path | None = None
    # Classes that the source names, whether or not they have images.
    declared_classes: frozenset[str] = frozenset()
    # How many files are hidden, not images, or in no class folder.
    ignored: int = 0
    # Files that hold many images, and stand for them in the fingerprint.
    containers: list[Path] = field(default_factory=list)
    # Sentences on how the layout was read.
    notes: list[str] = field(default_factory=list)
    # The column that gave the groups, if it was recognised by its name and not asked for.
    group_column: str | None = None
    # The column that gave the times.
    time_column: str | None = None

    @property
    def has_files(self) -> bool:
        return self.array_reader is None

    def read_file(self, name: str) -> bytes:
        """Return the bytes of an entry's file. Only for a collection that `has_files`."""
        if self.file_reader:
            return self.file_reader(name)
        assert self.root is not None
        return images.read_file(self.root / name)

    def read(self, name: str, min_size: int | None = None, all_pages: bool = True) -> np.ndarray:
        """Return an entry's pixels as `images.read` does. May raise UnreadableImageError."""
        if self.array_reader:
            return self.array_reader(name)
        return images.read(self.read_file(name), min_size, all_pages)


class LayoutMismatchError(UserError):
    """The source has no labels, or lacks a column or a pattern that `data` names."""


class AmbiguousSourceError(UserError):
    """The source can be read in several ways, or in none without a further key."""

    def __init__(self, cause: str, options: dict[str, dict[str, Any]]) -> None:
        """`options` maps the description of each reading to the keys of `data` that choose it."""
        lines = "".join(f"\n{text}:\n{format_params(keys)}" for text, keys in options.items())
        super().__init__(f"data.source: {cause}. Say so in params.yaml, under data.{lines}")


def format_params(keys: dict[str, Any]) -> str:
    """Format keys as indented lines for params.yaml."""
    # JSON is valid YAML, whatever characters a name holds.
    lines = (f"  {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items())
    return "\n".join(lines)


# Names


def normalize_name(name: str) -> str:
    """Compose accents: macOS writes é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def natural_sorted(names: Iterable[str]) -> list[str]:
    """Sort names so that 2 comes before 10."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"(\d+)", name.casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted(names, key=key)


def folder_of(name: str) -> str:
    """Return a path's folders with their final slash, or "" if it has none."""
    return name[: name.rfind("/") + 1]


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(images.SUFFIXES)


def split_in_name(name: str) -> int | None:
    """Return the split that a folder's or file's name mentions, if it mentions exactly one."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = {SPLIT_WORDS[match[1]] for match in map(_SPLIT_WORD.fullmatch, words) if match}
    return splits.pop() if len(splits) == 1 else None


def split_in_path(path: str) -> int | None:
    """Return the split of the outermost part of a path that mentions one."""
    for part in path.split("/"):
        split = split_in_name(part)
        if split is not None:
            return split
    return None


def capture(pattern: re.Pattern[str], name: str) -> str:
    """Return what the pattern's groups take from a path, or else its whole match, or else ""."""
    match = pattern.search(normalize_name(name))
    if not match:
        return ""
    return "/".join(filter(None, match.groups() or [match[0]]))


# data.include and data.exclude


@cache
def _compile_globs(patterns: tuple[str, ...]) -> re.Pattern[str]:
    globs = []
    for pattern in patterns:
        pattern = re.sub(r"^\./", "/", normalize_name(pattern).replace("\\", "/"))
        if not pattern.startswith("/"):
            pattern = f"*/{pattern}"
        pattern = pattern.rstrip("/")
        # ** may also stand for no folder at all.
        for glob in {pattern, pattern.replace("/**/", "/")}:
            globs += [glob, f"{glob}/*"]
    return re.compile("|".join(map(fnmatch.translate, globs)), re.IGNORECASE)


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Return whether a path matches a glob pattern.

    A pattern can start at any folder, unless it starts with a slash. A folder covers its files.
    """
    return bool(patterns and _compile_globs(tuple(patterns)).match(normalize_name(f"/{name}")))


def is_wanted(name: str, data: DataConfig) -> bool:
    return not matches(name, data.exclude) and (not data.include or matches(name, data.include))


def describe_filters(
    names: Sequence[str], data: DataConfig, other_files: Sequence[str] = ()
) -> list[str]:
    """Return notes on what data.include and data.exclude do to all the source's images."""
    patterns = (*data.include, *data.exclude)
    if not patterns:
        return []
    notes = []
    if left_out := sum(not is_wanted(name, data) for name in names):
        notes.append(f"Images left out by data.include or data.exclude: {left_out:,}.")
    files = [*names, *other_files]
    unused = [
        pattern for pattern in patterns if not any(matches(name, [pattern]) for name in files)
    ]
    if unused:
        notes.append(f"Nothing matches {join_names(unused)} in data.include or data.exclude.")
    return notes


# Listing a folder


def is_hidden(name: str) -> bool:
    """Return whether a file or folder is hidden, or was left by an operating system or editor."""
    return name.startswith((".", "~$")) or name in _SYSTEM_FOLDERS


@dataclass(eq=False)
class Folder:
    """A folder of a source. All its paths start at the source's root."""

    # Empty for the root, and otherwise ending in a slash.
    path: str
    images: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    subfolders: list["Folder"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return normalize_name(self.path.rstrip("/").rpartition("/")[2])

    def walk(self) -> Iterator["Folder"]:
        pending = [self]
        while pending:
            folder = pending.pop()
            yield folder
            pending += reversed(folder.subfolders)

    def all_images(self) -> list[str]:
        return sorted(name for folder in self.walk() for name in folder.images)

    def all_other_files(self) -> list[str]:
        return [name for folder in self.walk() for name in folder.other_files]

    def has_images(self) -> bool:
        return any(folder.images for folder in self.walk())

    def image_subfolders(self) -> list["Folder"]:
        return [subfolder for subfolder in self.subfolders if subfolder.has_images()]

    def apply_filters(self, data: DataConfig) -> "Folder | None":
        """Return what data.include and data.exclude leave, or None if they remove the folder."""
        kept: dict[Folder, Folder] = {}
        # Subfolders come before the folders that hold them.
        for folder in reversed(list(self.walk())):
            rest = Folder(
                folder.path,
                [name for name in folder.images if is_wanted(name, data)],
                [name for name in folder.other_files if not matches(name, data.exclude)],
                [kept[subfolder] for subfolder in folder.subfolders if subfolder in kept],
            )
            is_emptied = folder.has_images() and not rest.has_images()
            if not is_emptied and not matches(folder.path, data.exclude):
                kept[folder] = rest
        return kept.get(self)


class Listing:
    """The tree of files under `root`, without hidden ones. Links are followed unless they loop."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.hidden_files = 0
        # Links that lead back to a folder that holds them.
        self.loops: list[str] = []
        self.top = Folder("")
        pending = [(self.top, [root.resolve()])]
        while pending:
            pending += reversed(self._scan(*pending.pop()))

    def _scan(self, folder: Folder, ancestors: list[Path]) -> list[tuple[Folder, list[Path]]]:
        """Fill the folder, and return the arguments with which to scan each of its subfolders.

        `ancestors` are the real paths of the root, and of both ends of each link that led here.
        """
        with os.scandir(os.path.join(self.root, folder.path)) as scan:  # noqa: PTH118
            children = sorted(scan, key=lambda child: child.name)
        pending = []
        for child in children:
            name = folder.path + child.name
            if is_hidden(child.name):
                self.hidden_files += _count_files(child)
            elif _is_folder(child):
                # Only a link can loop, and resolving a deep path is slow.
                link_ends = []
                if child.is_symlink():
                    parent, target = Path(child).parent.resolve(), Path(child).resolve()
                    if any(ancestor.is_relative_to(target) for ancestor in [*ancestors, parent]):
                        self.loops.append(name)
                        continue
                    link_ends = [parent, target]
                folder.subfolders.append(Folder(f"{name}/"))
                pending.append((folder.subfolders[-1], ancestors + link_ends))
            elif has_image_suffix(name):
                folder.images.append(name)
            else:
                folder.other_files.append(name)
        return pending


def _is_folder(child: os.DirEntry[str]) -> bool:
    # DirEntry is quicker, but raises on a link that points to itself.
    return Path(child).is_dir() if child.is_symlink() else child.is_dir()


def _count_files(child: os.DirEntry[str]) -> int:
    return sum(len(files) for _, _, files in os.walk(child)) if _is_folder(child) else 1


def list_images(folder: Path) -> list[str]:
    """Return the sorted names of the images in a folder and below it."""
    return Listing(folder).top.all_images()
