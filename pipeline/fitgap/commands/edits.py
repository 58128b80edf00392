"""Finds the user's changes to data that DVC tracks. A pull would undo a move or a deletion."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dvc.exceptions import DvcException
from dvc.repo import Repo

from fitgap.errors import UserError


def _is_edited(output: Any, pointer: Path) -> bool:
    """Data also differ from their .dvc file when git has brought a newer one, which is no edit."""
    place = Path(output.fs_path)
    parts = [place, *place.rglob("*")]
    if not any(part.is_file() for part in parts):
        return False
    now = output.get_hash()
    if now.value == output.hash_info.value:
        return False
    touched = max(part.lstat().st_mtime_ns for part in parts)
    return touched > pointer.stat().st_mtime_ns or not output.cache.exists(now.value)


def edited_data(pointers: Iterable[str]) -> list[str]:
    """`pointers` are .dvc files."""
    try:
        with Repo() as repository:
            return [
                str(output)
                for pointer in pointers
                for stage in repository.stage.load_file(pointer)
                for output in stage.outs
                if output.use_cache and _is_edited(output, Path(pointer))
            ]
    except DvcException as error:
        raise UserError(f"DVC cannot read the data's state: {error}") from error
