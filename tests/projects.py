"""Projects: driven through real DVC, or stage by stage in the test's own process."""

import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

from mlflow import MlflowClient

from fitgap.config.parsing import load_params
from fitgap.config.paths import STAGE_OUTPUTS
from fitgap.reporting import figures
from fitgap.reporting.figures.style import CaptionedFigure
from fitgap.stages import download, report, source, split, track, train


def unrendered(drawing, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for kind in ("svg", "png"):
        (folder / f"{drawing.name}.{kind}").write_text("<svg/>")


def run_stages(tracked=True, rendered=False, **sections):
    """The stages in this process and folder, without the studies' figures: far quicker than DVC."""
    if sections:
        Path("params.yaml").write_text(json.dumps(sections))
    params = load_params()
    source.run(params)
    for output in STAGE_OUTPUTS[1:]:
        shutil.rmtree(output, ignore_errors=True)
    download.run(params)
    split.run(params)
    for name in params.studies:
        train.run(params, name, tracked=False)
    save = CaptionedFigure.save if rendered else unrendered
    with (
        mock.patch.dict(figures.SECTIONS, clear=True),
        mock.patch.object(CaptionedFigure, "save", save),
    ):
        report.run(params)
    if tracked:
        track.run(params)
    return Project(Path.cwd())


class Project:
    def __init__(self, root, params=None):
        """A folder that exists is taken as it is."""
        self.root = root
        if not root.exists():
            subprocess.run(["fitgap", "init", root], check=True, capture_output=True)
        if params:
            (root / "params.yaml").write_text(params)

    def run(self, *command, check=True, **environment):
        done = subprocess.run(
            command, cwd=self.root, env=os.environ | environment, capture_output=True, text=True
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def repro(self, **environment):
        """The stages that ran, apart from the two that always do."""
        done = self.run("dvc", "repro", **environment)
        assert "Warning: " not in done.stderr
        self.output = done.stdout
        return set(re.findall(r"Running stage '(.+)'", self.output)) - {"source", "track"}

    def commit(self):
        self.run("git", "add", "--all")
        self.run("git", "commit", "--allow-empty", "--message", "Results")
        return self.run("git", "rev-parse", "HEAD").stdout.strip()

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    def trials(self):
        with (self.root / "reports/trials.csv").open() as file:
            return list(csv.DictReader(file))

    def metrics(self):
        return json.loads((self.root / "reports/metrics.json").read_text())

    def files(self, folder):
        paths = (path for path in (self.root / folder).rglob("*") if path.is_file())
        return {path.relative_to(self.root): path.read_bytes() for path in paths}

    @property
    def client(self):
        return MlflowClient(f"sqlite:///{self.root}/mlflow.db")

    def runs(self):
        experiment = self.client.get_experiment_by_name("fitgap")
        return self.client.search_runs([experiment.experiment_id])

    def curves(self):
        """Every point of every metric, by the run's result."""
        client = self.client
        return {
            (run.data.tags["fitgap.result"], name): sorted(
                (point.step, point.value)
                for point in client.get_metric_history(run.info.run_id, name)
            )
            for run in self.runs()
            for name in run.data.metrics
        }
