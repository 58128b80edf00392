"""Digests of each stage's code, which stand in for that code among DVC's dependencies.

DVC could depend on the code's files in a checkout, but not in an installed package.
"""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from fitgap.utils.files import digest

PACKAGE = Path(__file__).parents[1]
CODE_SUFFIXES = (".py", ".jinja", ".css", ".js")

# Whole packages are listed, since running a stage too often costs little: trials are cached.
# tracking/ is left out, since it changes no output. tests/test_fingerprints.py checks that
# nothing else that a stage imports is missing.
_DATA_CODE = ("__init__.py", "errors.py", "utils", "config", "data")
# Every node of a Ray cluster must have identical copies of these.
TRAINING_CODE = (*_DATA_CODE, "results.py", "analysis", "models", "training")
_EVERY_STAGE = ("stages/__init__.py", "stages/record.py")
STAGE_CODE = {
    "download": (*_EVERY_STAGE, "stages/download.py", *_DATA_CODE),
    "split": (*_EVERY_STAGE, "stages/split.py", *_DATA_CODE),
    "train": (
        *_EVERY_STAGE,
        "stages/train.py",
        *TRAINING_CODE,
        "serving/__init__.py",
        "serving/classifier.py",
        "serving/costs.py",
        "serving/explain.py",
        "serving/profile.py",
        "serving/reference.py",
        "serving/requests.py",
    ),
    "report": (
        *_EVERY_STAGE,
        "stages/report.py",
        *_DATA_CODE,
        "results.py",
        "analysis",
        "reporting",
    ),
}


def text_digest(files: Iterable[Path]) -> str:
    """Returns a digest of the files' lines, which is the same in a checkout with CRLF."""
    return digest([line.hex() for file in files for line in file.read_bytes().splitlines()])


def code_files(name: str) -> list[Path]:
    """Returns the code files at or under a path within the package."""
    path = PACKAGE / name
    files = [
        file for file in (path, *path.rglob("*")) if file.suffix in CODE_SUFFIXES and file.is_file()
    ]
    if not files:
        # Otherwise a stage would silently stop depending on code that has moved.
        raise FileNotFoundError(f"{name} names no code in {PACKAGE}")
    return sorted(files, key=Path.as_posix)


@cache
def package_code(names: tuple[str, ...]) -> str:
    """Returns a digest of these files and folders of the package."""
    return text_digest(file for name in names for file in code_files(name))
