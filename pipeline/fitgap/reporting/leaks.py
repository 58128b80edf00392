"""What the report says of copies across the sides, and of files that were passed over."""

import itertools

import numpy as np

from fitgap.analysis.uncertainty import interval
from fitgap.data.dataset import Caution
from fitgap.data.leaks import Copies
from fitgap.data.splitting import Sides
from fitgap.errors import listing
from fitgap.reporting.galleries import Darkroom, Gallery
from fitgap.reporting.study import ALARMING_SHARE, StudyView
from fitgap.text.wording import count, percent

COLUMNS = ("kind", "side", "image", "label", "other_image", "other_label")
MOST_PAIRS = 6


def rows(copies: Copies, sides: Sides) -> list[dict[str, str]]:
    dataset = copies.dataset

    def described(row: int) -> tuple[str, str]:
        return dataset.names[row], dataset.classes[dataset.labels[row]]

    return [
        dict(zip(COLUMNS, (*kind, *described(one), *described(other)), strict=True))
        for kind, pairs in copies.by_kind(sides).items()
        for one, other in pairs
    ]


def are_alarming(copies: Copies, sides: Sides) -> bool:
    sizes = {"test": len(sides.test), "validation": len(sides.validation), "": len(copies.dataset)}
    shares = (len(pairs) / sizes[side] for (_, side), pairs in copies.by_kind(sides).items())
    return sum(shares) >= ALARMING_SHARE


def data_notes(copies: Copies, sides: Sides) -> list[str]:
    dataset, notes = copies.dataset, list(copies.dataset.notes)
    if dataset.ignored:
        ignored = count(dataset.ignored, "file")
        notes.append(f"Ignored as hidden, not images or in no class folder: {ignored}.")
    if dataset.skipped:
        skipped = count(len(dataset.skipped), "file")
        notes.append(f"Skipped as unreadable: {skipped} ({listing(dataset.skipped)}).")
    return notes + (copies.warnings(sides) or [in_brief(copies, sides)])


def in_brief(copies: Copies, sides: Sides) -> str:
    """Where there are too few for a caution."""
    if found := sum(map(len, copies.by_kind(sides).values())):
        return f"Copies across the sides, or with two labels, are too few to matter: {found:,}."
    kind = "near-copy" if copies.drawn_by is None else "sibling"
    return f"No copy or {kind} was found across the sides, and no image with two labels."


def gallery(view: StudyView, darkroom: Darkroom) -> Gallery:
    """Some pairs of each kind."""
    dataset = view.dataset
    by_kind = [
        [(kind, pair) for pair in own[:MOST_PAIRS]]
        for (kind, _), own in view.copies.by_kind(view.sides).items()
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


def restated(view: StudyView, copies: Copies) -> dict[str, float]:
    """The test error without the leaked images. Empty if none leaked."""
    if view.copies is not copies:
        view = StudyView(view.stored, view.dataset, view.sides, copies)
    if not view.leaked.any():
        return {}
    test, clean = view.test_predictions, ~view.leaked
    amounts = [np.nan] * 3
    if clean.any():
        mistakes = view.judge.mistakes({key: values[clean] for key, values in test.items()})
        amounts = [round(at, 12) for at in (mistakes.error, *interval(mistakes))]
    names = (f"test_{view.protocol.metric}_without_leaks{end}" for end in ("", "_low", "_high"))
    return {"leaked_test_images": int((~clean).sum()), **dict(zip(names, amounts, strict=True))}


def restated_in_words(view: StudyView, metrics: dict[str, float]) -> list[str]:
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


def cautions(view: StudyView, metrics: dict[str, float]) -> list[Caution]:
    tested, claimed = (
        set(at.get("label", ())) for at in (view.test_predictions, view.claimed_predictions)
    )
    lost = [view.dataset.classes[at] for at in sorted(tested - claimed)]
    if not lost and not are_alarming(view.copies, view.sides):
        return []
    told = [f"{view.name}: {sentence}" for sentence in restated_in_words(view, metrics)]
    told += [
        f"No test image of {listing(lost)} is left, so the claim says nothing of that."
    ] * bool(lost)
    cure = "reports/leaks.csv names each pair. Keep one of the two, or put both on one side."
    return [Caution("leaks", " ".join([*view.copies.warnings(view.sides), *told, cure]))]
