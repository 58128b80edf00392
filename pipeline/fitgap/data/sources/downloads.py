"""Fetches a data set's files into a cache that all projects share."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import platformdirs
import requests

from fitgap.errors import UserError
from fitgap.project import paths
from fitgap.text.progress import progress, say

TRIES_A_HOST = 3
FIRST_RETRY_SECONDS = 1.0
STALL_SECONDS = 30.0
CHUNK_BYTES = 2**16


@dataclass(frozen=True)
class RemoteFile:
    dataset: str
    name: str
    hosts: tuple[str, ...]
    checksum: str
    # Gives a file's checksum, or None if it cannot even be unpacked.
    checksum_of: Callable[[Path], str | None]

    def is_at(self, path: Path) -> bool:
        return path.is_file() and self.checksum_of(path) == self.checksum


class _Refused(Exception):
    """A failure that asking the same place again would not mend."""


def cache_folder() -> Path:
    folder = os.environ.get("FITGAP_CACHE") or platformdirs.user_cache_dir("fitgap")
    return paths.home() / Path(folder).expanduser()


def fetch(file: RemoteFile) -> Path:
    """The file's path in the cache. It only ever appears there whole and verified."""
    target = cache_folder() / file.dataset / file.name
    if file.is_at(target):
        return target
    failures = [f"{target}: wrong checksum"] if target.exists() else []
    mirror = os.environ.get("FITGAP_MIRROR", "").rstrip("/")
    places = [f"{mirror}/{file.dataset}/"] if mirror else []
    for address in (place + file.name for place in (*places, *file.hosts)):
        try:
            _copy_with_retries(address, file, target)
        except _Refused as failure:
            failures.append(f"{_without_password(address)}: {failure}")
        else:
            return target
    tried = "".join(f"\n  {failure}" for failure in failures)
    raise UserError(
        f"Could not get {file.name} for {file.dataset}:{tried}\n"
        f"Download it by hand into {target.parent}, or set FITGAP_MIRROR to a URL or folder that "
        f"holds {file.dataset}/{file.name}. The source fashion-mnist-sample needs no network."
    )


def _without_password(address: str) -> str:
    scheme, slashes, rest = address.partition("://")
    return scheme + slashes + rest.rpartition("@")[2]


def _copy_with_retries(address: str, file: RemoteFile, target: Path) -> None:
    for attempt in range(1, TRIES_A_HOST + 1):
        say(f"Fetching {_without_password(address)}")
        try:
            return _copy(address, file, target)
        except requests.RequestException as error:
            if attempt == TRIES_A_HOST:
                raise _Refused(_cause(error)) from error
            time.sleep(FIRST_RETRY_SECONDS * attempt)
    return None


def _cause(error: requests.RequestException) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP {error.response.status_code}"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the download was cut off"
    return "stalled" if "timed out" in str(error) else "no connection"


def _copy(address: str, file: RemoteFile, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    remote = address.startswith(("http://", "https://"))
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".part-") as scratch:
        part = Path(scratch, file.name)
        with part.open("wb") as out:
            out.writelines(_from_web(address, file.name) if remote else _from_disk(address))
        if not file.is_at(part):
            raise _Refused("wrong checksum (an error page, a cut-off file or other data)")
        part.replace(target)


def _from_disk(address: str) -> Iterator[bytes]:
    path = paths.home() / Path(address.removeprefix("file://")).expanduser()
    if not path.is_file():
        raise _Refused("no such file")
    with path.open("rb") as source:
        yield from iter(partial(source.read, CHUNK_BYTES), b"")


def _from_web(address: str, title: str) -> Iterator[bytes]:
    with requests.get(address, stream=True, timeout=STALL_SECONDS) as response:
        if response.status_code in (401, 403, 404, 410):
            raise _Refused(f"HTTP {response.status_code}")
        response.raise_for_status()
        done, total = 0, int(response.headers.get("Content-Length", 0))
        with progress(title, total or None, "bytes") as advance:
            for chunk in response.iter_content(CHUNK_BYTES):
                yield chunk
                done += len(chunk)
                advance(done)
