"""What outlives a stage, in .fitgap/: finished trials, unfinished stacks and computed features.

DVC deletes a stage's outputs before it runs. Everything here appears in one move, so a kill or a
second experiment at the same time never meets half of it, and everything is checked when read.
"""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fitgap.config import paths
from fitgap.errors import NewerFormatError, UserError, join_names
from fitgap.results import Result
from fitgap.utils.files import digest, read_checksummed, write_checksummed


def _sound(folder: Path) -> Result | None:
    try:
        return Result.load(folder)
    except NewerFormatError:
        raise
    except UserError:
        return None


def _copy(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    for path in source.iterdir():
        # Without their modes: DVC can make its files read-only.
        shutil.copyfile(path, target / path.name)


def _description(trial: Path) -> bytes | None:
    path = trial / "trial.json"
    return path.read_bytes() if path.is_file() else None


class TrialCache:
    def __init__(self, root: Path, fresh: bool = False) -> None:
        """With `fresh`, nothing that was kept before is used."""
        self.trials, self.stacks, self.features, self.scratch = (
            root / name for name in ("trials", "stacks", "features", "scratch")
        )
        self.fresh = fresh
        for folder in (self.trials, self.stacks, self.features, self.scratch):
            folder.mkdir(parents=True, exist_ok=True)

    @classmethod
    def in_project(cls) -> "TrialCache":
        return cls(paths.cache_dir(), paths.ignores_caches())

    def add(self, result: Result) -> None:
        target = self.trials / result.trial.id
        with tempfile.TemporaryDirectory(dir=self.scratch) as unfinished:
            _copy(result.folder, Path(unfinished, "new"))
            with contextlib.suppress(FileNotFoundError):
                target.rename(Path(unfinished, "old"))
            try:
                Path(unfinished, "new").rename(target)
            except OSError:
                # Another experiment has just kept the same trial.
                if not target.is_dir():
                    raise

    def fetch(self, trial: str, study_folder: Path) -> Result | None:
        """Copies the trial to the study's folder. None if it has to be trained."""
        if self.fresh or not (self.trials / trial).is_dir():
            return None
        # Another experiment may be replacing it.
        with contextlib.suppress(FileNotFoundError):
            _copy(self.trials / trial, study_folder / trial)
        return _sound(study_folder / trial)

    def harvest(self, models: Path) -> None:
        """Keeps the trials that came by dvc pull or dvc checkout."""
        for folder in (path.parent for path in models.glob("*/*/trial.json")):
            differs = _description(folder) != _description(self.trials / folder.name)
            if differs and (result := _sound(folder)):
                self.add(result)

    def checkpoint(self, stack: Sequence[str]) -> Path:
        return self.stacks / f"{digest(stack)}.checkpoint"

    def begin(self, stack: Sequence[str]) -> None:
        """Records which trials share a stack, since other company would change their rounding."""
        if self.fresh:
            self.end(stack)
        write_checksummed(self.checkpoint(stack).with_suffix(".trials"), json.dumps(stack).encode())

    def end(self, stack: Sequence[str]) -> None:
        for path in self.stacks.glob(f"{digest(stack)}.*"):
            if path.suffix != ".part":
                path.unlink(missing_ok=True)

    def unfinished(self) -> Iterator[list[str]]:
        for path in () if self.fresh else sorted(self.stacks.glob("*.trials")):
            if content := read_checksummed(path):
                yield json.loads(content)

    def spare(self, models: Path, keep_features: bool = False) -> list[Path]:
        """All but the trials that are in `models`."""
        in_use = {path.name for path in models.glob("*/*")}
        folders = [self.trials, self.stacks, self.scratch, self.trials.with_name(paths.KEPT_IMAGES)]
        folders += [] if keep_features else [self.features]
        return [path for folder in folders for path in folder.glob("*") if path.name not in in_use]


def prune(dry_run: bool, keep_features: bool = False, studies: Sequence[str] = ()) -> str:
    """While one of `studies` is unfinished, `models` cannot tell which trials are in use."""
    kept = TrialCache.in_project()
    spare = kept.spare(paths.MODELS, keep_features)
    if waiting := [one for one in studies if not (paths.MODELS / one / "study.json").is_file()]:
        spare = [path for path in spare if path.parent not in (kept.trials, kept.stacks)]
    size = sum(
        file.stat().st_size for path in spare for file in (path, *path.rglob("*")) if file.is_file()
    )
    trials = sum(path.parent == kept.trials for path in spare)
    for path in () if dry_run else spare:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    done = f"{'Would remove' if dry_run else 'Removed'} {size / 1e6:,.1f} MB"
    cached = f"decoded images{', cached features' * (not keep_features)}"
    if waiting:
        return (
            f"{done}: {cached}. Trials and checkpoints stay. Not finished: {join_names(waiting)}."
        )
    return (
        f"{done}: checkpoints, {cached}, and the kept trials that models/ does not hold "
        f"({trials:,})."
    )
