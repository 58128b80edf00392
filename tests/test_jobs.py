"""Retraining with no MLflow server: CI jobs against a bare database, and cron on one machine."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from projects import Project
from servers import postgresql
from workflow import Job, read_verdict

pytestmark = pytest.mark.slow

PARAMS = """\
data: {source: gaussians, samples: 2000}
studies:
  first: {dimensions: 1}
"""


def test_jobs_resume_after_a_time_out_and_share_a_champion_through_a_database():
    origin = Project(Path("origin").resolve(), PARAMS)
    cache = Path("cache").resolve()

    with postgresql() as database:

        def new_job(name):
            origin.commit()
            subprocess.run(["git", "clone", "--quiet", origin.root, name], check=True)
            return Job(Path(name).resolve(), {"MLFLOW_TRACKING_URI": database}, cache)

        timed_out = new_job("timed-out")
        timed_out.run(time_out_when=lambda: any(timed_out.root.glob(".fitgap/trials/*")))
        assert timed_out.status != 0
        assert read_verdict(timed_out.root) is None

        first = new_job("first").run()
        assert "1 trial already trained" in first.output
        assert first.status == 0, first.output
        assert read_verdict(first.root)["version"] == "1"
        shutil.rmtree(first.root)

        origin.edit("params.yaml", "dimensions: 1", "dimensions: 4")
        second = new_job("second").run()
        assert second.status == 0, second.output
        verdict = read_verdict(second.root)
        assert (verdict["rival"], verdict["version"]) == ("champion", "2")


def test_cron_gates_with_the_local_store_even_after_a_kill_emptied_the_lock_file():
    project = Project(Path("mine").resolve(), PARAMS)
    (project.root / "dvc.lock").touch()
    cron_env = {"PATH": str(Path(shutil.which("git")).parent), "HOME": os.environ["HOME"]}
    process = subprocess.run(
        [shutil.which("fitgap"), "retrain"],
        cwd=project.root,
        env=cron_env,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout
    assert read_verdict(project.root)["outcome"] == "promoted"
