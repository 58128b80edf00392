"""Unpacks a zip or tar file. Only plain files are written, and only inside the given folder."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

from fitgap.data.sources.folder import subfolders
from fitgap.errors import UserError

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MOST_ENTRIES = 5_000_000
MOST_BYTES = 500 * 10**9
DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, KeyError)

# A name, and the content; None for a folder.
Member = tuple[str, IO[bytes] | None]


def check_size(archive: Path, entries: int, size: int) -> None:
    if entries > MOST_ENTRIES or size > MOST_BYTES:
        raise UserError(
            f"data.source: {archive.name} holds more than {MOST_ENTRIES:,} entries or "
            f"{MOST_BYTES // 10**9} GB. If you trust it, unpack it and name the folder."
        )


def _zip_members(archive: Path) -> Iterator[Member]:
    with zipfile.ZipFile(archive, metadata_encoding="utf-8") as opened:
        infos = opened.infolist()
        check_size(archive, len(infos), sum(info.file_size for info in infos))
        for info in infos:
            yield info.filename, None if info.filename.endswith(("/", "\\")) else opened.open(info)


def _tar_members(archive: Path) -> Iterator[Member]:
    size = 0
    with tarfile.open(archive) as opened:
        for count, info in enumerate(opened, 1):
            check_size(archive, count, size + info.size)
            # A link is read as the member that it names, never from the disk.
            content = opened.extractfile(info)
            size += len(content.read()) if content and not info.isfile() else info.size
            if content:
                content.seek(0)
            if content or info.isdir():
                yield info.name, content


def _write(members: Iterable[Member], archive: Path, folder: Path) -> None:
    for name, content in members:
        # Windows' rules know both kinds of slash, and drive letters.
        path = PureWindowsPath(name)
        if path.anchor or ".." in path.parts:
            raise UserError(
                f"data.source: {archive.name} has an entry that points outside it: {name}. "
                "Pack the images again."
            )
        target = folder.joinpath(*path.parts)
        (target.parent if content else target).mkdir(parents=True, exist_ok=True)
        if content:
            with content, target.open("wb") as file:
                shutil.copyfileobj(content, file)


def unpack(archive: Path, folder: Path) -> Path:
    """Returns the folder that holds the classes or sides, inside any wrapping ones."""
    members = _zip_members if archive.suffix.lower() == ".zip" else _tar_members
    try:
        _write(members(archive), archive, folder)
    except UnicodeDecodeError:
        raise UserError(
            f"data.source: the names in {archive.name} are not UTF-8, so their accents are "
            "ambiguous. Unpack it and name the folder."
        ) from None
    # zipfile raises RuntimeError for a password, or a compression that it lacks.
    except (*DAMAGE, RuntimeError) as error:
        raise UserError(
            f"data.source: {archive.name} cannot be unpacked: {str(error).splitlines()[0]}. "
            "Fetch it again, or unpack it and name the folder."
        ) from None
    while len(inner := subfolders(folder)) == 1 and subfolders(inner[0]):
        folder = inner[0]
    return folder
