"""Errors that a user can fix, and helpers for their messages."""

import difflib
import errno
from collections.abc import Iterable
from pathlib import Path

NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


class UserError(Exception):
    """An error whose message names the cause and the fix. Commands print it and exit with 2."""


class DamagedFileError(UserError):
    """A stage's output cannot be parsed, or does not match its checksum."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is damaged. Run dvc repro, which makes it again. Should this message return, "
            "DVC's copy is damaged too: run fitgap mend."
        )


class MissingFileError(UserError):
    """A stage's output does not exist."""

    def __init__(self, path: Path) -> None:
        # Outside a fresh clone, dvc pull would also undo the user's edits to their images.
        super().__init__(f"{path} is missing. Run dvc repro or, in a fresh clone, dvc pull.")


class NewerFormatError(UserError):
    """A file was stored by a newer version of fitgap."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the nearest choice or, if none is near, lists them."""
    choices = list(choices)
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    if matches:
        return f"Did you mean {by_lower_case[matches[0]]}?"
    return f"Choose from: {join_names(choices, limit=40)}."


def join_names(items: Iterable[object], limit: int = 10) -> str:
    """Joins the first `limit` items with commas, and counts the rest: "a, b and 3 more"."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
