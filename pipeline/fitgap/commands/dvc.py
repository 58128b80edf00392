"""Starts DVC and fitgap as programs, from this Python, whether or not it is activated."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path


def started(module: str, *arguments: str, folder: Path | None = None) -> subprocess.Popen[str]:
    """Its output and its errors come as one text."""
    # DVC calls `fitgap` by name, and cron's PATH does not have it.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", module, *arguments],
        cwd=folder,
        env={key: at for key, at in os.environ.items() if key != "DVC_ROOT"} | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def asked(*arguments: str) -> str:
    """DVC's answer. Empty where it fails."""
    with started("dvc", *arguments) as process:
        answer = process.communicate()[0].strip()
    return "" if process.returncode else answer
