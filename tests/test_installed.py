"""fitgap installed outside the checkout: from a wheel, then upgraded from a git URL.

The new environment borrows this one's third-party packages, which would take gigabytes to fetch.
"""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from projects import Project
from support import REPOSITORY, fashion, write_folder

pytestmark = pytest.mark.slow

OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def test_a_wheel_runs_the_main_job_and_an_upgrade_reruns_what_it_affects(monkeypatch):
    home = Path("où ça/env").resolve()
    unbuilt = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(REPOSITORY / "pipeline", "source/pipeline", ignore=unbuilt)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, "source")
    source = Project(Path("source").resolve())
    source.run("git", "init")
    source.commit()
    subprocess.run([sys.executable, "-m", "pip", "wheel", *OFFLINE, "./source"], check=True)

    venv.create(home)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    install = [home / "bin/python", "-m", "pip", "install", *OFFLINE, "--ignore-installed"]
    subprocess.run([*install, next(Path().glob("fitgap-*.whl"))], check=True)
    monkeypatch.setenv("PATH", f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("PYTHONPATH", raising=False)

    photos = write_folder(fashion(train=60, test=30), Path("mes photos d'été"))
    subprocess.run(["fitgap", "init", "mon étude", "--data", photos], check=True)
    project = Project(Path("mon étude").resolve())
    text = (project.root / "params.yaml").read_text()
    (project.root / "params.yaml").write_text(text[: text.index("  convnet:")])
    project.edit("params.yaml", "cures: true", "cures: false")
    project.run("fitgap", "retrain", CI="true")
    summary = (project.root / "gate/summary.md").read_text()
    assert "**not gated**" in summary
    assert "no DVC remote" in summary
    assert len(project.trials()) == 8
    assert (project.root / "reports/figures/images.svg").is_file()
    assert ".whl" in (project.root / "requirements.txt").read_text()

    source.run("git", "clean", "-dfx")
    source.edit("pipeline/fitgap/reporting/notes.py", "Chosen on", "Picked on")
    commit = source.commit()
    subprocess.run([*install, f"git+{source.root.as_uri()}"], check=True)
    assert project.repro() == {"report"}
    assert "Picked on" in (project.root / "reports/README.md").read_text()
    subprocess.run(["fitgap", "init", "another", "--example", "classroom"], check=True)
    assert Path("another/requirements.txt").read_text().endswith(f"@{commit}\n")
    Project(Path("another")).run("dvc", "repro", "split")
