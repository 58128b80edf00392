"""Cleans the labels and groups of a collection, whichever kind of source it came from."""

import dataclasses
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal

from fitgap.config.params import DataConfig
from fitgap.data.dataset import SPLITS, TRAIN
from fitgap.data.sources.collection import (
    NO_COLUMN,
    AmbiguousSourceError,
    Collection,
    Entry,
    capture,
    folder_of,
    format_params,
    natural_sorted,
    normalize_name,
)
from fitgap.errors import UserError, join_names
from fitgap.utils.formatting import count

UNLABELLED = "unlabelled"
# A held-out split of one class is a filler if a random one would be so less often than this.
MAX_FILLER_CHANCE = 0.001

# What people and labelling tools call images that await a label, with only the letters left.
_UNLABELLED = re.compile(
    "((un|non|not|notyet|tobe)(labell?ed|sorted|classified|annotated|tagged|categori[sz]ed|assigned)"
    "|(no|without|to|needs?)(labels?|labell?ing|annotations?|annotate|classify|sort)|todo|tbd)"
    "(yet|images?|photos?|data|set|pool)?"
)
# What programs write for a missing value. NA and None are left out, as both name real classes.
_MISSING = re.compile(r"|#n/a|#[a-z/0]+[!?]|n/a|<na>|nan|null|\\n|\?+", re.IGNORECASE)
_NO_GROUP = {"na", "none", "unknown", "-", "-1"}
# Colour codes, control characters, and zero-width and direction marks. Joiners stay, as they are
# part of the spelling in some scripts.
_INVISIBLE = re.compile(
    r"\x1b\[[\d;]*m|[\x00-\x08\x7f\xad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]"
)
# What copying from a page or a sentence leaves around a name.
_DECORATION = re.compile(
    r"</?(b|i|em|strong)>|&nbsp;|^\*\*(?=\w.*\*\*$)|(?<=\w\w)\*\*$|(?<=\w\w)\.$"
)
_NUMBER = re.compile(r"[+-]?\d+(\.\d*|,\d\d?)?")
# As numpy.savetxt and spreadsheets write numbers. 1e5, with no sign, may be a code.
_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE][+-]\d\d")
_GAP_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])")
# Roboflow names each augmented copy of photo.jpg as photo_jpg.rf.HASH.jpg.
_ROBOFLOW_COPY = re.compile(r"\.rf\.[0-9a-f]+\.\w+$")


def clean(collection: Collection, data: DataConfig) -> Collection:
    """Return the collection with one spelling for each label and group, and no unlabelled image.

    Its notes say what was done. A name in data.classes is always a class.
    """
    notes = list(collection.notes)
    listed = [tidy(name) for name in data.classes or ()]
    all_labels = [entry.label for entry in collection.entries] + sorted(collection.declared_classes)
    spellings = _choose_spellings(all_labels, listed)
    notes += _describe_merges(spellings, "class", "To keep them apart, list both in data.classes.")
    entries = [_respell(entry, spellings) for entry in collection.entries]

    unlabelled = {name for name in spellings.values() if is_unlabelled(name) and name not in listed}
    if names := [entry.name for entry in entries if entry.label in unlabelled]:
        notes.append(
            f"Unlabelled images are set aside: {len(names):,} ({join_names(names, 2)}). If "
            f"{join_names(sorted(unlabelled))} is a class, list every class in data.classes."
        )
        entries = [entry for entry in entries if entry.label not in unlabelled]
    entries = _drop_filler_splits(entries, notes)
    _refuse_missing_labels(entries, listed)
    entries = _drop_repeated_rows(entries, notes)
    if not listed:
        _refuse_joined_labels(entries)

    if data.columns.get("split") == NO_COLUMN:
        entries = [entry._replace(split=TRAIN) for entry in entries]
    entries = _clean_groups(entries, collection.group_column, data, notes)
    declared = frozenset(spellings[name] for name in collection.declared_classes) - unlabelled
    return dataclasses.replace(collection, entries=entries, declared_classes=declared, notes=notes)


# Spelling


def tidy(text: str) -> str:
    """Remove what cannot be seen: zero-width marks, and spaces at the ends or in a row."""
    return " ".join(normalize_name(_INVISIBLE.sub("", text)).split())


def spelling_key(text: str) -> str:
    """Return the same text for all the ways to write one name or number."""
    text = _DECORATION.sub("", tidy(text)).replace("\u200c", "").replace("\u200d", "")
    text = _without_exponent(text)
    if _NUMBER.fullmatch(text):
        digits = f"{Decimal(text.replace(',', '.')):f}"
        # 1.1 and 1.10 stay apart, as they can be a code's first and tenth parts.
        return digits.rstrip("0").rstrip(".") if re.search(r"^-?0\.|\.0+$", digits) else digits
    # A and a can be two classes of letters, but Cat and cat are a slip.
    if len(text) == 1:
        return text
    return _GAP_BETWEEN_WORDS.sub(" ", unicodedata.normalize("NFKC", text).casefold())


def _without_exponent(text: str) -> str:
    return f"{Decimal(text).normalize():f}" if _EXPONENT.fullmatch(text) else text


def is_unlabelled(name: str) -> bool:
    """Return whether a folder's name, or a label, says that its images have no label yet."""
    return bool(_UNLABELLED.fullmatch(re.sub(r"[\W\d_]", "", name.lower())))


def is_missing(text: str) -> bool:
    return bool(_MISSING.fullmatch(tidy(text)))


def _choose_spellings(names: Iterable[str], listed: Sequence[str] = ()) -> dict[str, str]:
    """Map each name to its spelling in `listed`, or else to its commonest."""
    counts = Counter(names)
    chosen = {spelling_key(name): name for name in listed}
    for name in sorted(counts, key=lambda name: (-counts[name], len(name), name.swapcase())):
        chosen.setdefault(spelling_key(name), _without_exponent(tidy(name)))
    return {
        name: tidy(name) if tidy(name) in listed else chosen[spelling_key(name)] for name in counts
    }


def _describe_merges(spellings: dict[str, str], kind: str, advice: str = "") -> list[str]:
    variants = defaultdict(list)
    for name, spelling in sorted(spellings.items()):
        variants[spelling].append(repr(name))
    merged = [" and ".join(names) for names in variants.values() if len(names) > 1]
    if not merged:
        return []
    return [f"These are read as spellings of one {kind}: {join_names(merged, 5)}. {advice}".strip()]


def _respell(entry: Entry, spellings: dict[str, str]) -> Entry:
    if entry.soft_label:
        soft_label: dict[str, float] = {}
        for name, probability in entry.soft_label.items():
            name = spellings.get(name, name)
            soft_label[name] = soft_label.get(name, 0) + probability
        entry = entry._replace(soft_label=soft_label)
    label = spellings[entry.label]
    return entry if label == entry.label else entry._replace(label=label)


# Images with no label, or with several


def _is_in_class_folder(entry: Entry) -> bool:
    return entry.label in normalize_name(folder_of(entry.name)).split("/")


def _drop_filler_splits(entries: list[Entry], notes: list[str]) -> list[Entry]:
    """Set aside each held-out split whose labels are all missing, or all the same filler."""
    train_counts = Counter(entry.label for entry in entries if entry.split == TRAIN)
    for split in sorted({entry.split for entry in entries} - {TRAIN}):
        held_out = [entry for entry in entries if entry.split == split]
        labels = {entry.label for entry in held_out}
        label = held_out[0].label
        share = train_counts[label] / max(1, train_counts.total())
        # The images of one group may well share a label, so they count once.
        chance = share ** len({entry.group or entry.name for entry in held_out})
        # A person put these in their class's folder, unless it is the 0/ that loaders ask for.
        is_filed = share > 0 and label != "0" and _is_in_class_folder(held_out[0])
        if all(map(is_missing, labels)):
            reason, advice = "has no labels", ""
        elif (
            len(labels) == 1
            and len(train_counts) > 1
            and chance < MAX_FILLER_CHANCE
            and not is_filed
        ):
            reason = f"gives every image the label {label}, which looks like a placeholder"
            advice = " If the labels are real, add images of another class to that split."
        else:
            continue
        images = count(len(held_out), "image")
        notes.append(f"The {SPLITS[split]} split {reason}, so it is set aside ({images}).{advice}")
        entries = [entry for entry in entries if entry.split != split]
    return entries


def _refuse_missing_labels(entries: list[Entry], listed: list[str]) -> None:
    """Refuse gaps among the labels. A gap can mean "not looked at" or "nothing found"."""
    if names := [entry.name for entry in entries if not entry.label]:
        raise UserError(
            f"Some labels are missing: those of {join_names(names, 3)}. Fill them in, or write "
            f"{UNLABELLED} to set an image aside."
        )
    labels = natural_sorted({entry.label for entry in entries})
    doubtful = list(filter(is_missing, labels))
    # Beside 0, 1, 2 and so on, -1 is scikit-learn's mark for no label.
    if {"-1", "0", "2"} <= set(labels) and "-2" not in labels:
        doubtful.append("-1")
    # One cell of text among numbers, such as inf or "2?", is a slip.
    counts = Counter(entry.label for entry in entries)
    words = [label for label in labels if not _NUMBER.fullmatch(label) and label not in doubtful]
    if len(labels) - len(doubtful) - len(words) > 1 and all(counts[word] == 1 for word in words):
        doubtful += words
    if doubtful and not listed:
        names = [entry.name for entry in entries if entry.label in doubtful]
        others = [label for label in labels if label not in doubtful]
        raise AmbiguousSourceError(
            f"{join_names(doubtful)} could be a class, or mean no label ({join_names(names, 3)})",
            {"To leave them out": {"classes": others}, "If it is a class": {"classes": labels}},
        )


def several_labels_error(image: str, labels: Iterable[object], advice: str = "") -> UserError:
    """Return the refusal of multi-label data, with an image that shows it."""
    advice = advice or (
        "give each image yes or no for that label. In a table, put those in a column, and name it "
        "in params.yaml, under data, as in columns: {label: COLUMN}."
    )
    return UserError(
        f"{image} has several labels ({join_names(labels, 5)}), and multi-label data are not "
        f"supported yet. To study one label at a time, {advice}"
    )


def _drop_repeated_rows(entries: list[Entry], notes: list[str]) -> list[Entry]:
    """Keep one entry for an image that a split lists twice, or refuse it if the labels differ."""
    if len({entry.name for entry in entries}) == len(entries):
        return entries
    first_entries: dict[tuple[str, int], Entry] = {}
    for entry in entries:
        first = first_entries.setdefault((entry.name, entry.split), entry)
        if first.label != entry.label:
            error = several_labels_error(entry.name, [first.label, entry.label])
            raise UserError(f"{error} If one of its rows is wrong, remove that row.")
        # A batch that is labelled in full is a fair sample only with its requested images.
        if first.weight and not entry.weight:
            first_entries[entry.name, entry.split] = entry
    if repeats := len(entries) - len(first_entries):
        notes.append(f"Rows that repeat an image and its label are left out: {repeats:,}.")
    return list(first_entries.values())


def _refuse_joined_labels(entries: list[Entry]) -> None:
    """Refuse labels such as cat|dog, which are made of other labels."""
    examples = {entry.label: entry for entry in entries}
    # Labels that all have equally many parts, such as Aves;Corvidae;Corvus, are a taxonomy.
    depths = {len(re.split("[|;]", label)) for label in examples}
    if len(depths) == 1 and depths != {1}:
        return
    for label, entry in examples.items():
        for separator in (r"\s*[|;]\s*", r"\s*,\s*", " "):
            parts = re.split(separator, label)
            # Commas and spaces also occur within one name, as in "hot dog".
            are_labels = "|" in separator or all(part in examples for part in parts)
            is_joined = len(set(parts)) > 1 and all(parts) and are_labels
            if is_joined and not _is_in_class_folder(entry):
                raise UserError(
                    f"{several_labels_error(entry.name, parts)}\nIf {label} is one class, write:\n"
                    + format_params({"classes": natural_sorted(examples)})
                )


# Groups


def _clean_groups(
    entries: list[Entry], column: str | None, data: DataConfig, notes: list[str]
) -> list[Entry]:
    """Give every entry a group, or none. `column` is one that was recognised, and not asked for."""
    if data.group:
        if not column and any(entry.group for entry in entries):
            raise UserError("data.group: the manifest has a group column too. Keep one of them.")
        groups, column = [capture_group(data.group, entry.name) for entry in entries], None
    elif data.columns.get("group") == NO_COLUMN and column:
        return [entry._replace(group=None) for entry in entries]
    elif any(entry.group for entry in entries):
        groups = [known_group(entry.group or "") for entry in entries]
    elif data.columns.get("group") != NO_COLUMN and _has_roboflow_copies(entries):
        groups = [_ROBOFLOW_COPY.sub("", entry.name) for entry in entries]
        column = "original photo"
    else:
        return entries
    spellings = _choose_spellings(filter(None, groups))
    # An image of no known group is a group of its own.
    grouped = [
        entry._replace(group=spellings.get(group) or entry.name)
        for entry, group in zip(entries, groups, strict=True)
    ]
    if column:
        group_count = len({entry.group for entry in grouped})
        # Groups of one image change nothing. With one group to a class, they are the classes.
        pair_count = len({(entry.group, entry.label) for entry in grouped})
        if group_count in (1, len(entries)) or pair_count == len({e.label for e in entries}):
            return [entry._replace(group=None) for entry in entries]
        notes.append(
            f"Images with the same {column} stay in one split: {count(group_count, 'group')}. "
            f"If they are unrelated, set data.columns to {{group: {NO_COLUMN}}}."
        )
    notes += _describe_merges(spellings, "group")
    return grouped


def known_group(group: str) -> str:
    return "" if is_missing(group) or tidy(group).lower() in _NO_GROUP else group


def _has_roboflow_copies(entries: list[Entry]) -> bool:
    return any(".rf." in entry.name for entry in entries)


def capture_group(pattern: str, name: str) -> str:
    group = capture(re.compile(pattern), name)
    if not group:
        raise UserError(f"data.group: {pattern} finds no group in {name}.")
    return group


def refuse_parted_groups(entries: Sequence[Entry], column: str | None, data: DataConfig) -> None:
    """Refuse a source whose own split puts one group on two sides."""
    splits_by_group = defaultdict(set)
    for entry in entries:
        if entry.group:
            splits_by_group[entry.group].add(entry.split)
    parted = [
        f"{group} ({' and '.join(SPLITS[split] for split in sorted(splits))})"
        for group, splits in splits_by_group.items()
        if len(splits) > 1
    ]
    if not parted:
        return
    if not column or data.group:
        raise UserError(
            f"data.source: its own split parts these groups: {join_names(parted)}. Move each "
            "group to one split. To have fitgap draw a split that keeps them together, write in "
            "params.yaml, under data:\n"
            + format_params({"columns": data.columns | {"split": NO_COLUMN}})
        )
    raise AmbiguousSourceError(
        f"its own split parts images with the same {column}: {join_names(parted, 3)}",
        {
            "To draw a split that keeps them together": {
                "columns": data.columns | {"split": NO_COLUMN}
            },
            "If they are unrelated": {"columns": data.columns | {"group": NO_COLUMN}},
        },
    )
