"""A table's time column: which column it is, and how its cells become numbers that order images."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

from fitgap.config.params import DataConfig
from fitgap.data.sources.collection import NO_COLUMN, Entry, format_params, natural_sorted
from fitgap.data.sources.labels import is_missing, spelling_key, tidy
from fitgap.errors import UserError
from fitgap.utils.formatting import count

# A column is judged by this many of its distinct values.
SAMPLE_VALUES = 50
SECONDS_PER_DAY = 86_400
# A spreadsheet counts days from 1899-12-30. This is its number for 1970-01-01.
SPREADSHEET_EPOCH = 25_569
# Under a header such as scan_time, smaller numbers are durations, and not Unix times.
MIN_UNIX_TIME = 1e8

_EVENT = (
    "captured?|acquisition|acquired|acq|taken|shot|original|recorded|recording|collected|collection"
    "|scan(?:ned)?|study|series|exam|visit|inspection|inspected|observation|observed|event"
    "|production|sample|sampling|content|image|img|photo|frame|created|creation"
)
# As in date, Time (s), captured_at or DateTimeOriginal, but not exposure_time or birth_date.
_HEADER = re.compile(
    rf"(?P<before>(?:exif|unix|utc|local)?(?:{_EVENT}){{0,2}})"
    r"(?P<kind>datetime|dateandtime|timestamp|date|time|at|on|(?<=taken)|(?<=captured)|(?<=acquired))"
    rf"(?:of)?(?P<after>{_EVENT}|)(?:utc|gmt|local|iso|unix|[mun]?s|sec|seconds)?"
)
# Beside such a column, created_at is when the label was made.
_ANNOTATION_HEADER = re.compile("annotat|labell?e[rd]|leadtime|createdby|updatedat|reviewe")

_NO_TIME = re.compile(r"na|nat|none|unknown|[-\u2013\u2014.]+|0000.00.00.*", re.IGNORECASE)
_CLOCK = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]\.?m\.?)?", re.IGNORECASE)
# Also 10-15-00, as file names have it, in which Python would read -15 as a zone.
_ANY_CLOCK = re.compile(r"^(\d\d?)[-._h:](\d\d)(?:[-._:](\d\d))?(?: ?([aApP])\.?[mM]\.?)?")
_YEAR_FIRST = re.compile(r"(\d{4})[-/.:_年] ?(\d\d?)[-/.:_月] ?(\d\d?)(?!\d)[.日]?(.*)")
_YEAR_LAST = re.compile(r"(\d\d?)[-/. ] ?(\d\d?)[-/. ] ?(\d{4}|\d\d)(?![\d:])\.?(.*)")
_MONTH_AND_YEAR = re.compile(r"(0?[1-9]|1[0-2])[-/.]((?:19|20)\d\d)")
# Day, month and year with no separator. A spreadsheet drops the first zero.
_PACKED_DATE = re.compile(r"([0-3]?\d)([0-3]\d)((?:19|20)\d\d)")
_MONTH_NAME = re.compile(
    r"(?<![a-z])(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)(?![a-z])",
    re.IGNORECASE,
)
# Text that must not be sorted as a name, even though it cannot be read.
_BROKEN_TIME = re.compile(r"\d[-/.:]\d+[-/.:]\d|^\d\d?\W+[^\W\d]+\W+\d\d|^\d+[.,:]\d+$|^#+$")
# The places of the year, the month and the day in a date such as 01/02/03.
_DATE_ORDERS = {"day first": (2, 1, 0), "month first": (2, 0, 1), "year first": (0, 1, 2)}

# Gives a cell's number, or raises ValueError.
Parser = Callable[[str], float]


# Which column


def is_time_header(name: str) -> bool:
    return _match_header(name) is not None


def _match_header(name: str) -> re.Match[str] | None:
    match = _HEADER.fullmatch(re.sub(r"\(.*\)|\[.*\]|[\W_]", "", name.lower()))
    return match if match and match[0] not in ("at", "on") else None


def are_dates(cells: Iterable[str]) -> bool:
    """Return whether most cells are dates with a day, a month and a year."""
    sample = _sample(cells)
    dates = [cell for cell in sample if _YEAR_FIRST.fullmatch(cell) or _YEAR_LAST.fullmatch(cell)]
    return len(dates) > len(sample) / 2


def find_column(columns: dict[str, list[str]], header: Sequence[str]) -> str | None:
    """Return which of these columns says when the images were taken. `header` is the table's."""
    is_export = any(_ANNOTATION_HEADER.search(re.sub(r"[\W_]", "", n.lower())) for n in header)
    ranks = {}
    for name, cells in columns.items():
        if match := _match_header(name):
            event, kind = match["before"] + match["after"], match["kind"]
            is_creation = "creat" in event
            could_be_duration = bool(event) and kind == "time"
            if not (is_export and is_creation) and _are_times(cells, could_be_duration):
                is_constant = len(_sample(cells)) == 1
                ranks[name] = (is_creation, kind == "time", is_constant, not event, kind == "date")
    return min(ranks, key=lambda name: ranks[name], default=None)


def find_clock_column(date_column: str, columns: dict[str, list[str]]) -> str | None:
    """Return the column with the time of day of a column of dates, as `time` is for `date`."""
    dates = _sample(columns[date_column])
    if not are_dates(dates) or any(map(_CLOCK.search, dates)):
        return None
    for name, cells in columns.items():
        if name.lower() == date_column.lower().replace("date", "time"):
            return name if all(map(_CLOCK.fullmatch, filter(_is_given, cells))) else None
    return None


def join_clock(date: str, clock: str) -> str:
    return f"{date} {clock}" if _is_given(date) and _is_given(clock) else date


def _are_times(cells: list[str], could_be_duration: bool) -> bool:
    """Return whether most cells are dates or numbers. A time of day alone orders nothing."""
    sample, times = _sample(cells), 0
    for cell in sample:
        numbers = [_try(parse, cell) for parse in _NUMBER_PARSERS.values()]
        if not np.isnan(numbers).all():
            times += not could_be_duration or np.nanmax(numbers) >= MIN_UNIX_TIME
        elif not _CLOCK.fullmatch(cell):
            is_date = not np.isnan(_try(_date_parser("day first"), cell))
            times += is_date or bool(_BROKEN_TIME.search(cell))
    return times > len(sample) / 2


def _tidy_digits(cell: str) -> str:
    """Tidy a cell, and narrow the wide digits and signs of East Asian keyboards."""
    return unicodedata.normalize("NFKC", tidy(cell))


def _is_given(cell: str) -> bool:
    return not (is_missing(cell) or _NO_TIME.fullmatch(tidy(cell)))


def _sample(cells: Iterable[str]) -> list[str]:
    sample = []
    for cell in filter(_is_given, dict.fromkeys(cells)):
        sample.append(_tidy_digits(cell))
        if len(sample) == SAMPLE_VALUES:
            break
    return sample


# From cells to numbers


def read_times(
    entries: Sequence[Entry], column: str | None, data: DataConfig
) -> tuple[dict[str, float], list[str]]:
    """Return a number for each time cell that is filled in, and notes. One rule reads them all."""
    is_named = data.columns.get("time", NO_COLUMN) != NO_COLUMN
    if column is None:
        if is_named:
            raise UserError("data.columns.time: the source has no table of its images. Remove it.")
        return {}, []
    image_by_cell = {entry.time: entry.name for entry in reversed(entries) if entry.time}
    cells = sorted(filter(_is_given, image_by_cell))
    texts = list(map(_tidy_digits, cells))
    turn_off = "To do without the column, write in params.yaml, under data:\n" + format_params(
        {"columns": data.columns | {"time": NO_COLUMN}}
    )

    readings = _list_readings(texts)
    fitting = {name: values for name, values in readings.items() if not np.isnan(values).any()}
    if not fitting and is_named and not any(map(_looks_like_a_time, texts)):
        fitting = {"sorted as names": _rank_names(texts)}
    if not fitting:
        best = min(readings.values(), key=lambda values: np.isnan(values).sum())
        cell = cells[int(np.isnan(best).argmax())]
        raise UserError(
            f"data.source: the column {column} has {cell!r} for {image_by_cell[cell]}, which "
            "cannot be read as a time in the way that its other cells are. Write a number or a "
            f"date such as 2024-01-31 in every cell, or leave the cell empty. {turn_off}"
        )
    (how, values), *rivals = fitting.items()
    for rival, rival_values in rivals:
        differs = _ranks(values) != _ranks(rival_values)
        if differs.any():
            example = "2024-01-31" if how in _DATE_ORDERS else "1234.5"
            raise UserError(
                f"data.source: the column {column} could be read {how} or {rival}, as in "
                f"{cells[int(differs.argmax())]}, and the two put the images in different orders. "
                f"Save its cells in the form {example}. {turn_off}"
            )

    if len(set(values.tolist())) < 2:
        note = f"The column {column} has no two different times, so it does not order the images."
        return {}, [note] if is_named else []
    numbers = dict(zip(cells, values.tolist(), strict=True))
    is_plain = how == "with a decimal point" or (how in _DATE_ORDERS and bool(rivals))
    note = (
        f"The column {column}{'' if is_plain else f', {how},'} gives the order in which the images "
        f"were taken, from {texts[int(values.argmin())]} to {texts[int(values.argmax())]}."
    )
    if undated := sum(entry.time not in numbers for entry in entries):
        note += f" It is empty for {count(undated, 'image')}."
    if not is_named:
        note += f" If it means something else, set data.columns to {{time: {NO_COLUMN}}}."
    return numbers, [note]


def _list_readings(texts: list[str]) -> dict[str, np.ndarray]:
    """Return the cells' numbers under each way to read them, with NaN where a cell does not fit."""

    def read_with(parse: Parser) -> np.ndarray:
        return np.array([_try(parse, text) for text in texts], np.float64)

    if all(map(_CLOCK.fullmatch, texts)):
        texts = [f"1970-01-01 {text}" for text in texts]
    elif all(map(_PACKED_DATE.fullmatch, texts)):
        texts = [_PACKED_DATE.sub(r"\1/\2/\3", text) for text in texts]
    readings = {}
    # 01.2024 and 01.02.2024 can pass for numbers.
    if not all(_MONTH_AND_YEAR.fullmatch(text) or _YEAR_LAST.fullmatch(text) for text in texts):
        readings = {name: read_with(parse) for name, parse in _NUMBER_PARSERS.items()}
        if not all(np.isnan(values).any() for values in readings.values()):
            return readings

    day_first = read_with(_date_parser("day first"))
    matches = list(filter(None, map(_YEAR_LAST.fullmatch, texts)))
    month_first = read_with(_date_parser("month first")) if matches else day_first
    readings |= {"day first": day_first, "month first": month_first}
    if matches and all(len(match[3]) == 2 for match in matches):
        # 24/01/05 and 24/01/20 are more likely 15 days apart than 15 years.
        year_first = read_with(_date_parser("year first"))
        if not any(np.ptp(values) <= np.ptp(year_first) for values in (day_first, month_first)):
            readings["year first"] = year_first
    return readings


def _try(parse: Parser, text: str) -> float:
    try:
        return parse(text)
    except (ValueError, OverflowError):
        return np.nan


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _looks_like_a_time(text: str) -> bool:
    return bool(_BROKEN_TIME.search(text) or _MONTH_NAME.search(text))


def _rank_names(names: list[str]) -> np.ndarray:
    """Number names in natural order. Batch 2, batch_02 and batch2 are one."""
    keys = [re.sub(r"[ _-]?0*(\d+)", r" \1", spelling_key(name)) for name in names]
    ranks = {key: rank for rank, key in enumerate(natural_sorted(set(keys)))}
    return np.array([ranks[key] for key in keys], np.float64)


def _number_parser(point: str, thousands: str) -> Parser:
    whole = rf"\d*|[1-9]\d?\d?([{thousands} '\u2019]\d{{3}})+"
    pattern = re.compile(rf"[+-]?({whole})([{point}]\d*)?([eE][+-]?\d{{1,2}})?")
    signs = str.maketrans(point, ".", f"{thousands} '\u2019")

    def parse(text: str) -> float:
        text = text.replace("\u2212", "-")
        if not pattern.fullmatch(text):
            raise ValueError(text)
        return float(text.translate(signs))

    return parse


_NUMBER_PARSERS = {
    "with a decimal point": _number_parser(".", ","),
    "with a decimal comma": _number_parser(",", "."),
}


def _date_parser(order: str) -> Parser:
    """Return a parser of dates into Unix times. A date with no zone is taken for UTC."""

    def parse(text: str) -> float:
        if re.fullmatch(r"[2-6]\d{4}(\.\d+)?", text):
            return (float(text) - SPREADSHEET_EPOCH) * SECONDS_PER_DAY
        moment = _parse_date(_put_year_first(text, order))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    return parse


def _put_year_first(text: str, order: str) -> str:
    """Rewrite a date of digits as 2024-01-31. pandas would choose an order for each cell anew."""
    if not _MONTH_NAME.search(text):
        # A weekday, or the apostrophe that keeps a spreadsheet from changing a cell.
        text = re.sub(r"^((mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+|')", "", text, flags=re.I)
    if match := _YEAR_FIRST.fullmatch(text):
        year, month, day, rest = match.groups()
    elif match := _YEAR_LAST.fullmatch(text):
        year, month, day = (match[place + 1] for place in _DATE_ORDERS[order])
        rest = match[4]
        if len(year) < 4:
            # The rule of strptime's %y.
            year = str(int(year) + (2000 if int(year) < 69 else 1900))
    elif match := _MONTH_AND_YEAR.fullmatch(text):
        year, month, day, rest = match[2], match[1], "1", ""
    else:
        return text
    rest = _ANY_CLOCK.sub(_to_iso_clock, rest.lstrip("T_-, "))
    return f"{year}-{month:0>2}-{day:0>2} {rest}".strip()


def _to_iso_clock(match: re.Match[str]) -> str:
    hour, minute, second, half = match.groups()
    if half:
        hour = int(hour) % 12 + (12 if half in "pP" else 0)
    return f"{hour:0>2}:{minute}:{second or '00'}"


def _parse_date(text: str) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if match := re.match(r"(\d{4})[-/](\d\d?)(-\d\d|$)", text):
        # pandas would swap the month and the day of 2024-13-01.
        datetime(int(match[1]), int(match[2]), 1)
    elif not (_MONTH_NAME.search(text) and re.search(r"\d{4}|\d\D+\d", _CLOCK.sub("", text))):
        # pandas would complete a date that has no year.
        raise ValueError(text)
    # Every run of the source stage imports this module, and pandas is slow to import.
    import pandas as pd

    # In GMT+1, people mean an hour ahead of Greenwich, and pandas an hour behind.
    text = re.sub(r"(?:GMT|UTC)(?=[+-])| \(.*\)$", "", text)
    with warnings.catch_warnings(action="ignore"):
        moment: datetime = pd.Timestamp(text).to_pydatetime()
    return moment
