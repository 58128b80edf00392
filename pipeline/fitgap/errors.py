"""Mistakes that a user can mend."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Its message names the cause and the cure; the command prints it and exits with status 2."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them."""
    known = list(known)
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {listing(known, 40)}."


def listing(items: Iterable[object], most: int = 10) -> str:
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
