"""Text that stays text in Markdown."""

import re
from collections.abc import Sequence
from typing import Any

# An underscore inside a word is plain in Markdown, so weight_decay stays readable as source.
_MARKDOWN_SIGNS = re.compile(
    r"[\\`*\[\]>|&$~#@]|<(?! )|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
)


class Verbatim(str):
    """Text of fitgap's own that Markdown must get as it is: a path, or code."""


def _escaped(sign: str) -> str:
    """MLflow's Markdown would show a backslash before these four."""
    return f"&#{ord(sign)};" if sign in "<&$@" else f"\\{sign}"


def markdown_text(value: Any) -> str:
    if isinstance(value, Verbatim):
        return value
    return _MARKDOWN_SIGNS.sub(lambda sign: _escaped(sign[0]), " ".join(str(value).split()))


def markdown_code(line: str) -> Verbatim:
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return Verbatim(f"{fence} {' '.join(line.split())} {fence}")


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(markdown_text, line))} |" for line in lines)
