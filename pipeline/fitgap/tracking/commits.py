"""Which commit holds a result.

A result is made before it is committed, so a run notes the hash that DVC gives its study's folder.
Each later `dvc repro`, `fitgap gate` or `fitgap ui` looks for that hash in the history of dvc.lock.
"""

import hashlib
import json
import re
import shutil
import subprocess
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from fitgap.config import paths

COMMIT, UNCOMMITTED = "fitgap.commit", "uncommitted"
# What was checked out when the run was made.
STARTED_FROM = "fitgap.started_from"
# The hashes of the folders that have held it, and the command that finds their commit.
LOCKS, FIND = "fitgap.locks", "fitgap.find_commit"
MLFLOWS_COMMIT = "mlflow.source.git.commit"
MOST_LOCKS = 100


def git(*arguments: str) -> str:
    """Empty where it fails, as outside a repository."""
    if not shutil.which("git"):
        return ""
    command = ["git", "--no-optional-locks", *arguments]
    done = subprocess.run(command, cwd=paths.project_root(), capture_output=True, errors="replace")
    return done.stdout.strip()


def commit() -> str:
    return git("rev-parse", "--verify", "--quiet", "HEAD")


def started_from() -> str:
    outputs = (":!dvc.lock", f":!{paths.REPORTS}")
    edited = git("status", "--porcelain", "--untracked-files=no", "--", ".", *outputs)
    return (commit() or "no commit") + ", with uncommitted edits" * bool(edited)


def folder_hash(folder: Path) -> str:
    """As dvc.lock has it. From the files, since the lock file can be older than they are."""

    def md5(content: bytes) -> str:
        return hashlib.md5(content, usedforsecurity=False).hexdigest()

    names = sorted(one.relative_to(folder).as_posix() for one in folder.rglob("*") if one.is_file())
    listed = [{"md5": md5((folder / name).read_bytes()), "relpath": name} for name in names]
    return md5(json.dumps(listed).encode()) + ".dir"


class History:
    @cached_property
    def _first_with(self) -> dict[str, str]:
        """For each hash, the first commit that has it: of this branch, or else of another."""
        found: dict[str, str] = {}
        for tips in (["HEAD"], ["--branches", "--remotes", "--tags", "--not", "HEAD"]):
            changes = ("--reverse", "--format=commit %H", "--patch", "--unified=0", "--no-color")
            log = git("log", *changes, "--no-ext-diff", *tips, "--", "dvc.lock")
            latest = ""
            for named, held in re.findall(r"(?m)^commit (\w+)|^\+ +md5: (\w+\.dir)", log):
                latest = named or latest
                found.setdefault(held, latest)
        return found

    @cached_property
    def _is_whole(self) -> bool:
        return git("rev-parse", "--is-shallow-repository") == "false"

    def tags(self, tags: Mapping[str, str], held_by: str | None = None) -> dict[str, str]:
        """A run's tags about its commit. `held_by` is the hash of the folder that holds it now."""
        locks, known = tags.get(LOCKS, "").split(), tags.get(COMMIT, UNCOMMITTED)
        # An earlier release wrote there the commit that it started from.
        new = {} if STARTED_FROM in tags or not held_by else {STARTED_FROM: known}
        known = UNCOMMITTED if new else known
        if held_by and held_by not in locks and known == UNCOMMITTED:
            locks = [*locks, held_by][-MOST_LOCKS:]
        if not locks:
            return {}
        holders = [self._first_with[one] for one in locks if one in self._first_with]
        # A shallow clone may only lack the commit that is known. A whole one shows a rebase.
        if holders and (known == UNCOMMITTED or self._is_whole):
            known = holders[0]
        new |= {LOCKS: " ".join(locks), COMMIT: known}
        new[FIND] = (
            f"git log --all --reverse -G '{'|'.join(one[:12] for one in locks)}' -- dvc.lock"
        )
        return new | ({} if known == UNCOMMITTED else {MLFLOWS_COMMIT: known})
