"""Keeps finished trials, unfinished stacks and computed features in .fitgap/.

DVC deletes a stage's outputs before it runs, so this is what lets an edited study train only its
new trials. Everything appears by an atomic rename, so a kill or a second experiment never meets
half of it, and everything is checked when it is read.
"""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fitgap.config import paths
from fitgap.errors import NewerFormatError, UserError
from fitgap.results import TRIAL_FILE, Result
from fitgap.utils.files import digest, read_checksummed, write_checksummed


def _load_if_intact(folder: Path) -> Result | None:
    try:
        return Result.load(folder)
    except NewerFormatError:
        raise
    except UserError:
        return None


def _copy_trial(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    for path in source.iterdir():
        # Not copytree, which keeps modes: DVC can make its files read-only.
        shutil.copyfile(path, target / path.name)


class TrialCache:
    """A stack is named here by the ids of its trials, in order."""

    def __init__(self, root: Path, write_only: bool = False) -> None:
        """With `write_only`, nothing that was cached before is used."""
        self.root, self.write_only = root, write_only
        self.trials = root / "trials"
        self.stacks = root / "stacks"
        self.features = root / "features"
        self.scratch = root / "scratch"
        for folder in (self.trials, self.stacks, self.features, self.scratch):
            folder.mkdir(parents=True, exist_ok=True)

    @classmethod
    def in_project(cls) -> "TrialCache":
        return cls(paths.cache_dir(), paths.ignores_caches())

    def add(self, result: Result) -> None:
        target = self.trials / result.trial.id
        with tempfile.TemporaryDirectory(dir=self.scratch) as staging:
            _copy_trial(result.folder, Path(staging, "new"))
            with contextlib.suppress(FileNotFoundError):
                target.rename(Path(staging, "old"))
            try:
                Path(staging, "new").rename(target)
            except OSError:
                # Another experiment may have just cached the same trial.
                if not target.is_dir():
                    raise

    def fetch(self, trial_id: str, study_folder: Path) -> Result | None:
        """Copies a cached trial to the study's folder. Returns None if it has to be trained."""
        if self.write_only or not (self.trials / trial_id).is_dir():
            return None
        # Another experiment may be replacing it.
        with contextlib.suppress(FileNotFoundError):
            _copy_trial(self.trials / trial_id, study_folder / trial_id)
        return _load_if_intact(study_folder / trial_id)

    def import_models(self, models: Path) -> None:
        """Caches the trials that came into `models` by dvc pull or dvc checkout."""
        for path in models.glob(f"*/*/{TRIAL_FILE}"):
            cached = self.trials / path.parent.name / TRIAL_FILE
            if cached.is_file() and cached.read_bytes() == path.read_bytes():
                continue
            if result := _load_if_intact(path.parent):
                self.add(result)

    def checkpoint_path(self, stack: Sequence[str]) -> Path:
        return self.stacks / f"{digest(stack)}.ckpt"

    def begin_stack(self, stack: Sequence[str]) -> None:
        """Records which trials share a stack, since another grouping would round differently."""
        if self.write_only:
            self.end_stack(stack)
        write_checksummed(self.stacks / f"{digest(stack)}.trials", json.dumps(stack).encode())

    def end_stack(self, stack: Sequence[str]) -> None:
        for path in self.stacks.glob(f"{digest(stack)}.*"):
            # Another experiment may be writing a .part file.
            if path.suffix != ".part":
                path.unlink(missing_ok=True)

    def unfinished_stacks(self) -> Iterator[list[str]]:
        if self.write_only:
            return
        for path in sorted(self.stacks.glob("*.trials")):
            if content := read_checksummed(path):
                yield json.loads(content)

    def unused_paths(self, models: Path, keep_features: bool = False) -> list[Path]:
        """Returns what can be deleted: everything but the trials that `models` holds."""
        in_use = {path.name for path in models.glob("*/*")}
        folders = [self.trials, self.stacks, self.scratch, self.root / paths.IMAGE_CACHE]
        if not keep_features:
            folders.append(self.features)
        return [path for folder in folders for path in folder.glob("*") if path.name not in in_use]
