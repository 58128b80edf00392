"""What is known of a source's files from an earlier run, so that they need not be read again."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import PIL

from fitgap.config import fingerprints, paths
from fitgap.utils.files import digest, read_checksummed, write_checksummed

SECOND = 10**9
# A smaller file is decoded as quickly as it would be fetched.
SMALLEST_KEPT = 12_000


def _states(files: Iterable[str]) -> np.ndarray | None:
    """None if one is missing, or so new that a further edit could leave its times as they are."""
    now = time.time_ns()
    try:
        # No program can set the time of the last change of status, as it can that of a write.
        times = [
            (one.st_ctime_ns, one.st_mtime_ns, one.st_size, one.st_ino >> 32, one.st_ino % 2**32)
            for one in map(os.stat, files)
        ]
        states = np.array(times, np.int64)
    except (OSError, ValueError, OverflowError):
        return None
    # Some file systems count in steps of two seconds.
    tick = SECOND // 20 if (states[:, :2] % SECOND).any(0).all() else 2 * SECOND
    return states if states[:, 0].max() < now - tick else None


def unless_changed(files: Iterable[str], about: Any, by_content: Callable[[], str]) -> str:
    """The fingerprint that `by_content` last gave, if the files and `about` are as they were."""
    states, path = _states(files), paths.cache_dir() / "fingerprint"
    if states is None:
        return by_content()
    key = hashlib.sha256(repr(about).encode(errors="backslashreplace") + states.tobytes()).digest()
    known = None if paths.ignores_caches() else read_checksummed(path)
    if known and known.startswith(key):
        return known.removeprefix(key).decode()
    write_checksummed(path, key + (found := by_content()).encode())
    return found


class KeptImages:
    """Decoded images by their files' checksums, each with some facts about it."""

    def __init__(self, *settings: Any) -> None:
        code = fingerprints.package_code(fingerprints.STAGE_CODE["download"])
        kind = digest(code, PIL.__version__, settings)
        self.folder, self.fresh = (
            paths.cache_dir() / paths.KEPT_IMAGES / kind,
            paths.ignores_caches(),
        )

    def get(self, checksum: str) -> tuple[bytes, Any] | None:
        if self.fresh or not (kept := read_checksummed(self.folder / checksum)):
            return None
        facts, _, pixels = kept.partition(b"\n")
        return pixels, json.loads(facts)

    def add(self, checksum: str, pixels: bytes, facts: Any) -> None:
        # Another thread may be keeping a copy of the same file.
        with suppress(FileNotFoundError):
            write_checksummed(self.folder / checksum, json.dumps(facts).encode() + b"\n" + pixels)
