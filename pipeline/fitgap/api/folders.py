"""The folder of a study that Python runs: laid out as a project is, without git or DVC."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from fitgap.commands.delivery import delivered_study
from fitgap.config import paths
from fitgap.config.parsing import load_params
from fitgap.data.siblings import memory
from fitgap.errors import UserError, join_names

MARK = "# Written by fitgap.study, which writes it again on each call.\n"


@contextmanager
def project(folder: str | Path | None) -> Iterator[Path]:
    """With no folder, a temporary one, of which only the report lasts until Python ends."""
    if folder is not None:
        yield _claimed(Path(folder).expanduser().resolve())
        return
    root = Path(tempfile.mkdtemp(prefix="fitgap-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    try:
        yield root
    finally:
        for path in root.iterdir():
            if path.name != paths.REPORTS.name:
                shutil.rmtree(path, ignore_errors=True)


def _claimed(root: Path) -> Path:
    """Refuses a folder in which files of the user's own would be replaced."""
    params = root / paths.PARAMS
    if root.is_file():
        raise UserError(f"folder: {root} is a file. Name a new folder.")
    if not (params.is_file() and params.read_bytes().startswith(MARK.encode())):
        names = (paths.PARAMS, *paths.STAGE_OUTPUTS)
        if taken := [name for name in names if (root / name).exists()]:
            raise UserError(
                f"folder: {root} holds {join_names(taken)}, which fitgap.study did not write and "
                "would replace. Name a new folder."
            )
        root.mkdir(parents=True, exist_ok=True)
        params.write_text(MARK)
    return root


def begin(tree: dict[str, Any], study: str) -> None:
    """Writes params.yaml for the commands, and empties the outputs as DVC would."""
    with paths.in_project(paths.PARAMS).open("w", encoding="utf-8", newline="\n") as file:
        file.write(MARK)
        YAML().dump(tree, file)
    memory.harvest()
    for output in (paths.SPLIT, paths.MODELS / study, paths.REPORTS):
        shutil.rmtree(paths.in_project(output), ignore_errors=True)


def track(root: Path) -> None:
    """In a process of its own: importing MLflow would close the caller's log files."""
    command = [sys.executable, "-P", "-m", "fitgap", "stage", "track"]
    environment = os.environ | {"DVC_ROOT": str(root)}
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise UserError(done.stderr.strip().removeprefix("fitgap: "))


def study_folder(folder: Path, study: str | None) -> Path:
    if (folder / "study.json").is_file() and study is None:
        return folder
    if not (folder / paths.PARAMS).is_file():
        raise UserError(f"{folder} is neither a project nor one of its models/STUDY folders.")
    if study and (folder / paths.MODELS / study / "study.json").is_file():
        return folder / paths.MODELS / study
    return (
        folder / paths.MODELS / delivered_study(study, load_params(folder / paths.PARAMS), folder)
    )
