"""Digests of each stage's code, which stand in for it among DVC's dependencies.

DVC could depend on the code's files in a checkout, but not in an installed package.
"""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from fitgap.project.files import digest
from fitgap.settings import user_code
from fitgap.settings.recipe import Recipe

PACKAGE = Path(__file__).parents[1]

# A folder stands for everything in it, at any depth.
LEARNING_CODE = (
    "settings/recipe.py",
    "learning",
    "training/inputs.py",
    "training/features.py",
    "training/job.py",
    "data/splitting.py",
    "data/identity.py",
)
_DATASET_CODE = ("project/files.py", "data/dataset.py", "data/identity.py")
_SPLIT_CODE = ("data/splitting.py", "data/leaks.py")
_RESULTS_CODE = ("results.py", "analysis/selection.py", "analysis/mistakes.py")
STAGE_CODE = {
    "download": ("stages/download.py", *_DATASET_CODE, "data/images.py", "data/sources"),
    "split": ("stages/split.py", *_DATASET_CODE, *_SPLIT_CODE),
    "train": (
        *("stages/train.py", "settings/params.py", "training"),
        *(*_DATASET_CODE, *_RESULTS_CODE, *LEARNING_CODE),
    ),
    "report": (
        *("stages/report.py", "analysis", "reporting", "text", "training/choice.py"),
        *(*_SPLIT_CODE, *_RESULTS_CODE),
    ),
}
CODE_SUFFIXES = (".py", ".jinja", ".css")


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


def users_code(recipes: Iterable[Recipe]) -> dict[str, str]:
    names = {name for recipe in recipes for name in (recipe.model, recipe.features) if ":" in name}
    return {name: _text_digest(user_code.source_files(name)) for name in sorted(names)}
