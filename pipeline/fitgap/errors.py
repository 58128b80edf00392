"""Mistakes that a user can mend."""

import difflib
import errno
from collections.abc import Iterable
from pathlib import Path

NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


class UserError(Exception):
    """Its message names the cause and the cure; the command prints it and exits with status 2."""


class DamagedFileError(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is damaged. Run dvc repro, which makes it again. Should this message return, "
            "DVC's copy is damaged too: run fitgap mend."
        )


class MissingFileError(UserError):
    def __init__(self, path: Path) -> None:
        # Anywhere else, a pull would also put back the user's images as they were last added.
        super().__init__(f"{path} is missing. Run dvc repro or, in a fresh clone, dvc pull.")


class NewerFormatError(UserError):
    """A newer fitgap stored it."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them."""
    known = list(known)
    by_lower_case = {name.lower(): name for name in known}
    for nearest in difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest]}?"
    return f"Choose from: {join_names(known, 40)}."


def join_names(items: Iterable[object], most: int = 10) -> str:
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
