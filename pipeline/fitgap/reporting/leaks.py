"""What the report says of copies across the sides, and of files that were passed over."""

import itertools

import numpy as np

from fitgap.analysis.study import ALARMING_SHARE, StudyAnalysis
from fitgap.analysis.uncertainty import interval
from fitgap.data.dataset import Caution
from fitgap.data.leaks import Copies
from fitgap.data.splitting import Splits
from fitgap.errors import join_names
from fitgap.reporting.galleries import Gallery, ThumbnailCache
from fitgap.utils.formatting import count, percent

COLUMNS = ("kind", "side", "image", "label", "other_image", "other_label")
MOST_PAIRS = 6


def rows(copies: Copies, splits: Splits) -> list[dict[str, str]]:
    dataset = copies.dataset

    def described(row: int) -> tuple[str, str]:
        return dataset.names[row], dataset.classes[dataset.labels[row]]

    return [
        dict(zip(COLUMNS, (*kind, *described(one), *described(other)), strict=True))
        for kind, pairs in copies.by_kind(splits).items()
        for one, other in pairs
    ]


def are_alarming(copies: Copies, splits: Splits) -> bool:
    sizes = {
        "test": len(splits.test),
        "validation": len(splits.validation),
        "": len(copies.dataset),
    }
    shares = (len(pairs) / sizes[side] for (_, side), pairs in copies.by_kind(splits).items())
    return sum(shares) >= ALARMING_SHARE


def data_notes(copies: Copies, splits: Splits) -> list[str]:
    dataset, notes = copies.dataset, list(copies.dataset.notes)
    if dataset.ignored:
        ignored = count(dataset.ignored, "file")
        notes.append(f"Ignored as hidden, not images or in no class folder: {ignored}.")
    if dataset.skipped:
        skipped = count(len(dataset.skipped), "file")
        notes.append(f"Skipped as unreadable: {skipped} ({join_names(dataset.skipped)}).")
    return notes + (copies.warnings(splits) or [in_brief(copies, splits)])


def in_brief(copies: Copies, splits: Splits) -> str:
    """Where there are too few for a caution."""
    if found := sum(map(len, copies.by_kind(splits).values())):
        return f"Copies across the sides, or with two labels, are too few to matter: {found:,}."
    kind = "near-copy" if copies.drawn_by is None else "sibling"
    return f"No copy or {kind} was found across the sides, and no image with two labels."


def gallery(view: StudyAnalysis, darkroom: ThumbnailCache) -> Gallery:
    """Some pairs of each kind."""
    dataset = view.dataset
    by_kind = [
        [(kind, pair) for pair in own[:MOST_PAIRS]]
        for (kind, _), own in view.copies.by_kind(view.splits).items()
    ]
    in_turn = filter(None, itertools.chain(*itertools.zip_longest(*by_kind)))
    photos = [
        darkroom.photo(
            row,
            f"Pair {number}, {'two labels' if kind == 'conflict' else kind}: "
            + dataset.classes[dataset.labels[row]]
            + view.side_in_words(row),
        )
        for number, (kind, pair) in enumerate(itertools.islice(in_turn, MOST_PAIRS), 1)
        for row in pair
        if dataset.is_images
    ]
    return Gallery("Copies", photos)


def restated(view: StudyAnalysis, copies: Copies) -> dict[str, float]:
    """The test error without the leaked images. Empty if none leaked."""
    if view.copies is not copies:
        view = StudyAnalysis(view.stored, view.dataset, view.splits, copies)
    if not view.leaked.any():
        return {}
    test, clean = view.test_predictions, ~view.leaked
    amounts = [np.nan] * 3
    if clean.any():
        mistakes = view.judge.mistakes({key: values[clean] for key, values in test.items()})
        amounts = [round(at, 12) for at in (mistakes.error, *interval(mistakes))]
    names = (f"test_{view.protocol.metric}_without_leaks{end}" for end in ("", "_low", "_high"))
    return {"leaked_test_images": int((~clean).sum()), **dict(zip(names, amounts, strict=True))}


def restated_in_words(view: StudyAnalysis, metrics: dict[str, float]) -> list[str]:
    if "leaked_test_images" not in metrics:
        return []
    leaked, name = metrics["leaked_test_images"], f"test_{view.protocol.metric}"
    error, low, high = (metrics[f"{name}_without_leaks{end}"] for end in ("", "_low", "_high"))
    if np.isnan(error):
        return ["Every test image repeats one that the model has seen, so none tests it."]
    return [
        f"Without the {count(int(leaked), 'leaked image')}, the {view.metric_words} is "
        f"{percent(error)} ({percent(low)} to {percent(high)})."
        + f" With them it is {percent(view.metrics[name])}, which is not to be claimed."
        * bool(view.left_out)
    ]


def cautions(view: StudyAnalysis, metrics: dict[str, float]) -> list[Caution]:
    tested, claimed = (
        set(at.get("label", ())) for at in (view.test_predictions, view.claimed_predictions)
    )
    lost = [view.dataset.classes[at] for at in sorted(tested - claimed)]
    if not lost and not are_alarming(view.copies, view.splits):
        return []
    told = [f"{view.name}: {sentence}" for sentence in restated_in_words(view, metrics)]
    told += [
        f"No test image of {join_names(lost)} is left, so the claim says nothing of that."
    ] * bool(lost)
    cure = "reports/leaks.csv names each pair. Keep one of the two, or put both on one side."
    return [Caution("leaks", " ".join([*view.copies.warnings(view.splits), *told, cure]))]
