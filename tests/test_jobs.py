"""Retraining with no MLflow server: CI jobs against a bare database, and cron on one machine."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from projects import Project
from servers import postgresql
from workflow import Job

pytestmark = pytest.mark.slow

PARAMS = """\
data: {source: gaussians, samples: 2000}
studies:
  first: {dimensions: 1}
"""


def verdict(root):
    return json.loads((root / "gate/verdict.json").read_text())


def test_jobs_share_a_champion_through_a_bare_database_and_go_on_after_a_time_out():
    origin, cache = Project(Path("origin").resolve(), PARAMS), Path("cache").resolve()

    def job(name, secrets):
        origin.commit()
        subprocess.run(["git", "clone", "--quiet", origin.root, name], check=True)
        return Job(Path(name).resolve(), secrets, cache)

    with postgresql() as database:
        secrets = {"MLFLOW_TRACKING_URI": database}
        late = job("late", secrets)
        late.run(time_out=lambda: list(late.root.glob(".fitgap/trials/*")))
        assert (late.status != 0, (late.root / "gate/verdict.json").exists()) == (True, False)

        first = job("first", secrets).run()
        assert "1 trial kept from before" in first.output
        assert (first.status, verdict(first.root)["version"]) == (0, "1"), first.output
        shutil.rmtree(first.root)

        origin.edit("params.yaml", "dimensions: 1", "dimensions: 4")
        second = job("second", secrets).run()
        told = verdict(second.root)
        assert (second.status, told["rival"], told["version"]) == (0, "champion", "2")


def test_cron_gates_with_the_local_store_even_after_a_kill_emptied_the_lock_file():
    project = Project(Path("mine").resolve(), PARAMS)
    (project.root / "dvc.lock").touch()
    bare = {"PATH": str(Path(shutil.which("git")).parent), "HOME": os.environ["HOME"]}
    command = [shutil.which("fitgap"), "retrain"]
    done = subprocess.run(command, cwd=project.root, env=bare, capture_output=True, text=True)
    assert (done.returncode, verdict(project.root)["outcome"]) == (0, "promoted"), done.stdout
