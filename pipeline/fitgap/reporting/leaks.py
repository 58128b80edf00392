"""What the report says of copies across the sides, and of files that were passed over."""

import numpy as np

from fitgap.analysis.uncertainty import interval
from fitgap.data.leaks import Copies
from fitgap.data.splitting import Sides
from fitgap.errors import listing
from fitgap.reporting.study import StudyView
from fitgap.text.wording import count, percent

COLUMNS = ("kind", "side", "image", "label", "other_image", "other_label")
# From this share of a side's images, leaks are told beside the verdict.
ALARMING_SHARE = 0.01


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
    clean = "No copy or near-copy was found across the sides, and no image with two labels."
    return notes + (copies.warnings(sides) or [clean])


def restated(view: StudyView, copies: Copies) -> dict[str, float]:
    """The test error without the leaked images. Empty if none leaked."""
    leaked = [
        copies.leaks(
            trial.predictions("test")["row"],
            trial.predictions("train")["row"] if view.nested else view.sides.non_test,
        )[:, 0]
        for trial in view.tested
    ]
    if not sum(map(len, leaked)):
        return {}
    test = view.test_predictions
    clean = ~np.isin(test["row"], np.concatenate(leaked))
    amounts = [np.nan] * 3
    if clean.any():
        mistakes = view.judge.mistakes({key: values[clean] for key, values in test.items()})
        amounts = [round(at, 12) for at in (mistakes.error, *interval(mistakes))]
    names = (f"test_{view.protocol.metric}_without_leaks{end}" for end in ("", "_low", "_high"))
    return {"leaked_test_images": int((~clean).sum()), **dict(zip(names, amounts, strict=True))}


def restated_in_words(view: StudyView, metrics: dict[str, float]) -> list[str]:
    if not metrics:
        return []
    leaked, error, low, high = metrics.values()
    if np.isnan(error):
        return ["Every test image repeats one that the model has seen, so none tests it."]
    return [
        f"Without the {count(int(leaked), 'leaked image')}, the {view.metric_words} is "
        f"{percent(error)} ({percent(low)} to {percent(high)})."
    ]
