"""JSON, arrays and digests that come out the same on every machine."""

import hashlib
import io
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from fitgap.errors import DamagedFileError, MissingFileError


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", errors="replace", newline="\n")


def write_json(path: Path, value: Any) -> None:
    """JSON has no NaN, so a missing number is written as null."""
    write_text(path, json.dumps(_without_nan(value), indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise DamagedFileError(path) from None


def write_checked_json(path: Path, content: dict[str, Any]) -> None:
    content = _without_nan(content)
    write_json(path, content | {"checksum": digest(content)})


def checked(path: Path, stored: Any) -> dict[str, Any]:
    """What `write_checked_json` was given, from what was read at its path."""
    if not isinstance(stored, dict) or stored.pop("checksum", None) != digest(stored):
        raise DamagedFileError(path)
    return stored


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*values: Any) -> str:
    """Sixteen hex digits that stand for these JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def array_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """What a .npy file starts with."""
    header = io.BytesIO()
    about = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(header, about)
    return header.getvalue()


def _npy_parts(array: np.ndarray) -> tuple[bytes, memoryview]:
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return array_header(array.dtype, array.shape), content


def array_checksum(array: np.ndarray) -> str:
    """That of its .npy file."""
    hasher = hashlib.sha256()
    for part in _npy_parts(array):
        hasher.update(part)
    return hasher.hexdigest()


def save_arrays(folder: Path, arrays: dict[str, np.ndarray]) -> dict[str, str]:
    """Returns each array's checksum."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        path, mapped = folder / f"{name}.npy", getattr(array, "filename", None)
        whole = len(_npy_parts(array)[0]) + array.nbytes if mapped else 0
        if mapped and Path(mapped).resolve() == path.resolve() and path.stat().st_size == whole:
            continue
        # A new file, since the old one may be mapped, or linked to DVC's cache.
        path.unlink(missing_ok=True)
        with path.open("wb") as file:
            # Not numpy.save, whose error on a full disk does not say so.
            file.writelines(_npy_parts(array))
    checksums = {name: file_digest(folder / f"{name}.npy") for name in arrays}
    write_json(folder / "checksums.json", checksums)
    return checksums


def load_arrays(folder: Path) -> dict[str, Any]:
    """Memory-mapped. They are checked, since DVC trusts what lies in its cache."""
    if not (checksums := folder / "checksums.json").is_file():
        raise MissingFileError(folder)
    arrays = {}
    for name, checksum in read_json(checksums).items():
        if not (path := folder / f"{name}.npy").is_file():
            raise MissingFileError(path)
        if file_digest(path) != checksum:
            raise DamagedFileError(path)
        arrays[name] = np.load(path, "r")
    return arrays


def write_checksummed(path: Path, content: bytes) -> None:
    """With its checksum, and in one move, so that a kill leaves the old file or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        unfinished.write_bytes(hashlib.sha256(content).digest() + content)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def read_checksummed(path: Path) -> bytes | None:
    """None if the file is missing or damaged."""
    try:
        sealed = path.read_bytes()
    except FileNotFoundError:
        return None
    checksum, content = sealed[:32], sealed[32:]
    return content if hashlib.sha256(content).digest() == checksum else None
