"""The id that tells a project from others in a shared MLflow store.

It lies in a committed file, so clones and CI jobs have it too. Projects of earlier releases have
none, and so keep the names under which their runs and champions are stored.
"""

import re
import secrets
from pathlib import Path

from fitgap.config import paths

FILE = ".fitgap-id"


def new_id(folder: Path) -> str:
    """Returns the folder's name, made safe for URIs and search filters, with a random suffix."""
    name = re.sub(r"[^A-Za-z0-9]+", "-", folder.resolve().name)[:40].strip("-")
    return f"{name or 'fitgap'}-{secrets.token_hex(4)}"


def read_id() -> str | None:
    file = paths.project_root() / FILE
    if not file.is_file():
        return None
    return file.read_text("utf-8-sig", errors="replace").strip() or None
