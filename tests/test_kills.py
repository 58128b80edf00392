"""Real `dvc repro`, killed at seeded points, and two experiments at once."""

import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from projects import Project, run_stages
from servers import kill_tree, wait_until

pytestmark = pytest.mark.slow

EPOCHS = 60
PARAMS = f"""\
data: {{source: xor, samples: 1000}}
studies:
  mlp:
    model: mlp
    hidden: 8
    batch_size: 20
    epochs: {EPOCHS}
    sweep: {{weight_decay: [0, 1e-3]}}
run: {{checkpoint_seconds: 0.05}}
"""
# As `dvc exp run --queue` runs them: in a copy, with DVC_ROOT naming the project.
STAGES = "fitgap stage train && fitgap stage report && fitgap stage track"


def started(project, *command):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, cwd=project.root, start_new_session=True, **quiet)


def after_checkpoints(project, count):
    def times():
        return {
            path.stat().st_mtime_ns for path in project.root.glob(".fitgap/stacks/*.checkpoint")
        }

    seen = times()
    wanted = len(seen) + count
    wait_until(lambda: seen.update(times()) or len(seen) >= wanted)


def one_whole_run_a_trial(project):
    runs, curves = project.runs(), project.curves()
    everything = project.client.search_runs([runs[0].info.experiment_id], run_view_type=3)
    assert "RUNNING" not in {run.info.status for run in everything}
    trials = [run.data.tags for run in runs if run.data.tags["fitgap.kind"] == "trial"]
    for tags in trials:
        steps = [step for step, _ in curves[tags["fitgap.result"], "test_error"]]
        assert steps == list(range(1, EPOCHS + 1))
    return sorted(tags["fitgap.trial"] for tags in trials), len(runs) - len(trials)


def test_kills_end_as_an_unbroken_run_and_twin_experiments_log_once():
    Path("params.yaml").write_text(PARAMS)
    unbroken = run_stages(tracked=False).files("models")
    project, seeded = Project(Path("killed").resolve(), PARAMS), random.Random(6)

    def ctrl_c(process):
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() != 0

    moments = [
        (lambda: after_checkpoints(project, seeded.randint(2, 8)), kill_tree),
        (lambda: after_checkpoints(project, seeded.randint(2, 8)), ctrl_c),
        (lambda: wait_until(lambda: list(project.root.glob("mlflow.db*"))), kill_tree),
        (lambda: wait_until(lambda: list(project.root.glob("mlartifacts/**/*.png"))), kill_tree),
    ]
    for wait, stop in moments:
        process = started(project, "dvc", "repro")
        try:
            wait()
            stop(process)
        finally:
            kill_tree(process)
    project.repro()
    assert project.files("models") == unbroken
    assert one_whole_run_a_trial(project) == (sorted(row["trial"] for row in project.trials()), 1)

    project.commit()
    project.edit("params.yaml", "hidden: 8", "hidden: 4")
    copies = [Project(shutil.copytree(project.root, Path(name).resolve())) for name in "ab"]
    both = [started(one, "env", f"DVC_ROOT={project.root}", "sh", "-c", STAGES) for one in copies]
    assert [process.wait() for process in both] == [0, 0]
    assert copies[0].files("models") == copies[1].files("models")
    trials, summaries = one_whole_run_a_trial(project)
    assert (len(trials), len(set(trials)), summaries) == (4, 4, 2)
