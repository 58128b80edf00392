"""`fitgap mend`: sets aside what a kill or a bad disk has left of DVC's own files."""

import hashlib
import shutil
from pathlib import Path

from fitgap.commands import dvc
from fitgap.config import paths
from fitgap.config.parsing import parse_yaml
from fitgap.errors import UserError, join_names
from fitgap.utils.files import file_digest


def _set_aside(path: Path, name: str) -> None:
    (folder := paths.cache_dir() / "damaged").mkdir(exist_ok=True)
    shutil.move(path, folder / name)


def mend_lock(project: Path = Path()) -> bool:
    """DVC writes dvc.lock in place, and refuses to start from one that a kill has cut short."""
    if not (lock := project / "dvc.lock").is_file():
        return False
    try:
        tree = parse_yaml(lock.read_bytes(), lock)
    except UserError:
        tree = None
    if isinstance(tree, dict) and tree.get("schema") and tree.get("stages") is not None:
        return False
    with paths.use_project(project):
        _set_aside(lock, f"{lock.name}.{file_digest(lock)[:8]}")
    return True


def _is_sound(path: Path) -> bool:
    """A file in DVC's cache is named by its checksum."""
    with path.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    return found == path.parent.name + path.name.removesuffix(".dir")


def mend() -> str:
    names = ["dvc.lock"] * mend_lock()
    cache = Path(dvc.asked("cache", "dir") or ".dvc/cache")
    for path in sorted(cache.glob("files/md5/??/*")):
        if not path.name.endswith(".tmp") and not _is_sound(path):
            _set_aside(path, name := path.parent.name + path.name)
            names.append(name)
    if not names:
        return (
            "DVC's files are sound. dvc repro -f makes the outputs again, and keeps sound trials."
        )
    return (
        f"Moved to .fitgap/damaged: {join_names(names)}. Now run dvc fetch if there is a remote, and "
        "dvc repro -f. Sound trials are not trained again."
    )
