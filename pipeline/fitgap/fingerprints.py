"""Digests of each stage's code, which stand in for it among DVC's dependencies.

DVC could depend on the code's files in a checkout, but not in an installed package.
"""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from fitgap import user_code
from fitgap.files import digest
from fitgap.recipe import Recipe

PACKAGE = Path(__file__).parent

# What can change the weights that a recipe learns from given data. Part of every trial's id.
LEARNING_CODE = (
    "recipe.py",
    "learning/*.py",
    "training/inputs.py",
    "training/features.py",
    "training/job.py",
    "data/splitting.py",
    "data/identity.py",
)
_DATASET_CODE = ("files.py", "data/dataset.py", "data/identity.py")
_RESULTS_CODE = ("results.py", "choice.py", "analysis/selection.py", "analysis/mistakes.py")
STAGE_CODE = {
    "download": ("stages/download.py", *_DATASET_CODE, "data/images.py", "data/sources/*.py"),
    "split": ("stages/split.py", *_DATASET_CODE, "data/splitting.py", "data/leaks.py"),
    "train": (
        "stages/train.py",
        "params.py",
        "training/*.py",
        *_DATASET_CODE,
        *_RESULTS_CODE,
        *LEARNING_CODE,
    ),
    "report": (
        "stages/report.py",
        "labels.py",
        "analysis/*.py",
        "markdown.py",
        "spreadsheet.py",
        "data/splitting.py",
        "data/leaks.py",
        "reporting/**/*.py",
        "reporting/templates/*",
        *_RESULTS_CODE,
    ),
}


def _text_digest(paths: Iterable[Path]) -> str:
    # By line, so a checkout with CRLF has the same digest.
    return digest([line.hex() for path in paths for line in path.read_bytes().splitlines()])


@cache
def package_code(patterns: tuple[str, ...]) -> str:
    files = (sorted(PACKAGE.glob(pattern), key=Path.as_posix) for pattern in patterns)
    return _text_digest(path for paths in files for path in paths)


def users_code(recipes: Iterable[Recipe]) -> dict[str, str]:
    names = {name for recipe in recipes for name in (recipe.model, recipe.features) if ":" in name}
    return {name: _text_digest(user_code.source_files(name)) for name in sorted(names)}
