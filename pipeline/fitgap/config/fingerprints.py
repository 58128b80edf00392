"""Digests of each stage's code, which stand in for it among DVC's dependencies.

DVC could depend on the code's files in a checkout, but not in an installed package.
"""

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from fitgap.config import user_code
from fitgap.config.recipe import Recipe
from fitgap.utils.files import digest

PACKAGE = Path(__file__).parents[1]

# Whole packages, so that no file can be forgotten. A stage that runs again keeps its trials.
_DATA_CODE = ("errors.py", "utils", "config", "data")
# Ray's nodes must agree on this.
TRAINING_CODE = (*_DATA_CODE, "results.py", "analysis", "models", "training")
STAGE_CODE = {
    "download": ("stages/download.py", *_DATA_CODE),
    "split": ("stages/split.py", *_DATA_CODE),
    "train": ("stages/train.py", *TRAINING_CODE),
    "report": ("stages/report.py", *_DATA_CODE, "results.py", "analysis", "reporting"),
}
CODE_SUFFIXES = (".py", ".jinja", ".css", ".js")


def _text_digest(paths: Iterable[Path]) -> str:
    # By line, so a checkout with CRLF has the same digest.
    return digest([line.hex() for path in paths for line in path.read_bytes().splitlines()])


def _code_files(pattern: str) -> list[Path]:
    found = (path for match in PACKAGE.glob(pattern) for path in (match, *match.rglob("*")))
    files = sorted((path for path in found if path.suffix in CODE_SUFFIXES), key=Path.as_posix)
    if not files:
        # Or a stage would quietly stop depending on code that has moved.
        raise FileNotFoundError(f"{pattern} names no code in {PACKAGE}")
    return files


@cache
def package_code(patterns: tuple[str, ...]) -> str:
    return _text_digest(path for pattern in patterns for path in _code_files(pattern))


def _meaning(source: bytes) -> Iterator[Any]:
    """The syntax tree without comments, docstrings or layout, alike in every Python version."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = (line for line in body if not _is_remark(line))
    for node in ast.walk(tree):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            parts = value if isinstance(value, list) else [] if value is None else [value]
            yield from ((name, isinstance(one, ast.AST) or repr(one)) for one in parts)


def _is_remark(line: ast.AST) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)


def _references(recipes: Iterable[Recipe]) -> list[str]:
    return sorted({name for one in recipes for name in (one.model, one.features) if ":" in name})


def users_code(recipes: Iterable[Recipe]) -> dict[str, str]:
    """A digest of what each `module:function` does."""

    def meaning(name: str) -> str:
        sources = (path.read_bytes() for path in user_code.source_files(name))
        # The empty __init__.py of a package that the file was moved into means nothing.
        return digest([own for own in map(list, map(_meaning, sources)) if own != ["Module"]])

    # A function from a Python session has its digest in its name.
    return {
        name: name if name in user_code.GIVEN else meaning(name) for name in _references(recipes)
    }


def users_files(recipes: Iterable[Recipe]) -> dict[str, str]:
    """By their text, since a study's folder holds a copy of it."""
    return {name: _text_digest(user_code.source_files(name)) for name in _references(recipes)}
