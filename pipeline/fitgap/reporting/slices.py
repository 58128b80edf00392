"""The result of a search for slices: as a part of a page, and as slices.csv."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fitgap.analysis.slices import IMAGE_BRIGHTNESS, IMAGE_SIZE, Slice
from fitgap.reporting.sentences import say
from fitgap.reporting.tables import MAX_ROWS, Table, format_share
from fitgap.utils.escaping import write_csv
from fitgap.utils.formatting import percent

CSV_HEADER = ["column", "value", "images", "error", "error_low", "error_high", "worse"]


@dataclass(frozen=True)
class SlicesText:
    """What `show_slices` in parts.html.jinja shows."""

    conclusion: str
    # The worse slices. None if there are none.
    table: Table | None


def describe_slices(slices: Sequence[Slice]) -> SlicesText | None:
    """Say what was searched and found. Returns None if there was no slice to test."""
    if not slices:
        return None
    worse = sorted((found for found in slices if found.worse), key=lambda found: found.p_value)
    columns = list(dict.fromkeys(found.column for found in slices))
    measured = [column for column in columns if column in (IMAGE_SIZE, IMAGE_BRIGHTNESS)]
    own = [f"“{column}”" for column in columns if column not in measured]
    conclusion = say("page.slices", own=own, measured=measured, worse=len(worse))
    rows = [
        [
            f"{found.column}: {found.value}",
            f"{found.images:,}",
            format_share(found.error),
            percent(found.error_of_others),
        ]
        for found in worse[:MAX_ROWS]
    ]
    header = ["kind of image", "images", "answered wrongly", "other images of the same classes"]
    table = Table(header, rows, 1, note=say("page.slices_note")) if rows else None
    return SlicesText(conclusion, table)


def write_slices(folder: Path, slices: Sequence[Slice]) -> None:
    """Write slices.csv, with a row for each slice that was tested."""
    rows = [
        {
            "column": found.column,
            "value": found.value,
            "images": found.images,
            "error": found.error.value,
            "error_low": found.error.low,
            "error_high": found.error.high,
            "worse": found.worse,
        }
        for found in slices
    ]
    write_csv(folder / "slices.csv", CSV_HEADER, rows)
