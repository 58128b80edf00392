"""Fetches a data set's files into a cache that all projects share."""

import contextlib
import gzip
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import requests
import urllib3

from fitgap.config import paths
from fitgap.errors import UserError
from fitgap.utils.console import echo, progress

TRIES_A_HOST = 3
FIRST_RETRY_SECONDS = 1.0
# A host that asks for a longer wait is passed over for the next.
MOST_RETRY_SECONDS = 60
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
    return paths.project_root() / Path(folder).expanduser()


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
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".part-") as scratch:
        part = Path(scratch, file.name)
        for attempt in range(1, TRIES_A_HOST + 1):
            echo(f"Fetching {_without_password(address)}")
            try:
                remote = address.startswith(("http://", "https://"))
                encoding = _from_web(address, part) if remote else _from_disk(address, part)
                break
            except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
                wait = _seconds_to_wait(error, attempt)
                if attempt == TRIES_A_HOST or wait > MOST_RETRY_SECONDS:
                    raise _Refused(_cause(error)) from error
                time.sleep(wait)
        # The header can describe the .gz file itself, or a second packing of it.
        if encoding == "gzip" and not file.is_at(part):
            with contextlib.suppress(OSError, EOFError, zlib.error):
                part.write_bytes(gzip.decompress(part.read_bytes()))
        if not file.is_at(part):
            raise _Refused("wrong checksum (an error page, a cut-off file or other data)")
        part.replace(target)


def _seconds_to_wait(error: Exception, attempt: int) -> float:
    response = getattr(error, "response", None)
    with contextlib.suppress(KeyError, urllib3.exceptions.InvalidHeader):
        if response is not None:
            return urllib3.Retry().parse_retry_after(response.headers["Retry-After"])
    return FIRST_RETRY_SECONDS * attempt


def _cause(error: Exception) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        later = error.response.headers.get("Retry-After")
        return f"HTTP {error.response.status_code}" + f" (Retry-After: {later})" * bool(later)
    if isinstance(error, requests.exceptions.SSLError | urllib3.exceptions.SSLError):
        return "TLS failed. Behind a proxy, set REQUESTS_CA_BUNDLE to its certificate"
    if isinstance(error, urllib3.exceptions.ProtocolError):
        return "the download was cut off"
    return "stalled" if "timed out" in str(error) else "no connection"


def _from_disk(address: str, part: Path) -> str:
    path = paths.project_root() / Path(address.removeprefix("file://")).expanduser()
    if not path.is_file():
        raise _Refused("no such file")
    shutil.copyfile(path, part)
    return "identity"


def _from_web(address: str, part: Path) -> str:
    """Goes on from what `part` holds. Returns the encoding of the bytes, which are left as sent."""
    done = part.stat().st_size if part.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
    with requests.get(address, headers=headers, stream=True, timeout=STALL_SECONDS) as response:
        if response.status_code in (401, 403, 404, 410):
            raise _Refused(f"HTTP {response.status_code}")
        response.raise_for_status()
        done *= response.status_code == requests.codes.partial_content
        rest = int(response.headers.get("Content-Length", 0))
        with (
            part.open("ab" if done else "wb") as out,
            progress(part.name, done + rest if rest else None, "bytes") as advance,
        ):
            for chunk in response.raw.stream(CHUNK_BYTES, decode_content=False):
                advance(done := done + out.write(chunk))
        return response.headers.get("Content-Encoding", "identity")
