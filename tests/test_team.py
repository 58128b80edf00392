"""A team's story: a bare git repository, MLflow on PostgreSQL, and an S3 remote."""

import json
import subprocess
from pathlib import Path

import pytest
from mlflow import MlflowClient

from fitgap.tracking import views
from fitgap.utils.console import mask_credentials
from projects import Project
from servers import free_port, mlflow_server, postgresql, program, s3_server
from support import REPOSITORY, browser_page, fashion, write_folder
from workflow import Job

KEY, SECRET, PASSWORD = "team-access-key", "s3-secret-7f3a9c", "mlflow-pass-52e1d8"
PARAMS = "data: {source: photos}\nstudies:\n  linear:\n    weight_decay: 0.01\n"


@pytest.fixture
def team():
    Path("s3/bucket").mkdir(parents=True)
    with (
        s3_server("s3", KEY, SECRET) as s3,
        postgresql() as database,
        mlflow_server(database, str(Path("served").resolve())) as mlflow,
    ):
        yield Team(s3, mlflow)


def outcome(project):
    verdict = project.root / "gate/verdict.json"
    return json.loads(verdict.read_text())["outcome"] if verdict.exists() else None


class Team:
    def __init__(self, s3, mlflow):
        self.s3, self.client, self.log = s3, MlflowClient(mlflow), ""
        self.secrets = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "MLFLOW_TRACKING_URI": mlflow.replace("//", f"//ci:{PASSWORD}@"),
        }
        subprocess.run(["git", "init", "--quiet", "--bare", "origin.git"], check=True)
        self.origin = Path("origin.git").resolve()

    def clone(self, name):
        subprocess.run(["git", "clone", "--quiet", self.origin, name], check=True)
        return Project(Path(name).resolve())

    def share(self, project):
        commit = project.commit()
        project.run("git", "push", self.origin, "HEAD")
        return commit

    def retrain(self, project, installs=False, **changed):
        job = Job(project.root, self.secrets, Path("no cache", project.root.name).resolve())
        self.job = job.run(installs, **changed)
        self.output = job.output
        self.log += self.output
        return job.status, outcome(project)

    def runs(self):
        experiment = self.client.get_experiment_by_name("fitgap").experiment_id
        return {run.info.run_id: run for run in self.client.search_runs([experiment])}

    def champion(self):
        return self.client.get_model_version_by_alias("fitgap-linear", "champion")


@pytest.mark.slow
def test_the_story(team):
    first = Project(Path("first").resolve(), PARAMS)
    write_folder(fashion(None, train=70, test=90), first.root / "photos")
    first.run("dvc", "remote", "add", "--default", "team", "s3://bucket/fitgap")
    first.run("dvc", "remote", "modify", "team", "endpointurl", team.s3)
    first.run("dvc", "add", "photos")
    first.commit()
    assert team.retrain(first, installs=True) == (0, "promoted"), team.output
    team.share(first)
    runs = team.runs()

    second = team.clone("second")
    assert team.retrain(second) == (0, "kept"), team.output
    assert "Running stage 'train" not in team.output
    assert team.runs().keys() == runs.keys()

    write_folder(fashion(None, train=600, test=0), second.root / "photos")
    second.run("dvc", "add", "photos")
    second.run("dvc", "push", "photos.dvc", **team.secrets)
    team.share(second)
    runner = team.clone("runner")
    assert team.retrain(runner) == (0, "promoted"), team.output
    assert (team.champion().version, team.champion().tags["fitgap.commit"]) == ("2", "uncommitted")
    assert "train images" in team.job.summary.read_text()
    assert "pr create --head fitgap/retrained" in team.job.propose()
    proposed = runner.run("git", "rev-parse", "origin/fitgap/retrained").stdout.strip()

    runner.edit("params.yaml", "0.01", "1000000")
    lost = {"MLFLOW_TRACKING_URI": f"http://ci:{PASSWORD}@127.0.0.1:{free_port()}"}
    assert team.retrain(runner, **lost, MLFLOW_HTTP_REQUEST_MAX_RETRIES="0") == (2, None)
    assert "it fills the gap without training" in team.output
    # The next job has neither this one's disk nor its dvc.lock.
    runner = team.clone("next runner")
    runner.edit("params.yaml", "0.01", "1000000")
    assert team.retrain(runner) == (3, "regression"), team.output
    assert "Running stage 'train" not in team.output
    assert (team.champion().version, len(team.runs())) == ("2", 6)
    assert team.champion().tags["fitgap.commit"] == proposed

    experiment = team.client.get_experiment_by_name("fitgap").experiment_id
    with browser_page(1280, 800) as page:
        page.goto(views.link(team.client.tracking_uri, experiment, views.study_view("linear")))
        # With one decay there is no line to draw, so each side has a bar.
        page.locator(".barlayer .point").nth(2).wait_for(timeout=90_000)
        assert page.get_by_role("link", name="★").count() == 1
        page.goto("about:blank")
        page.goto(views.link(team.client.tracking_uri, experiment, views.HISTORY))
        page.locator(".barlayer .point").nth(2).wait_for(timeout=90_000)
        assert "Override saved view" in page.locator("body").text_content()
        page.get_by_role("button", name="Override saved view").click()
        page.reload()
        page.get_by_text("is current").wait_for(timeout=90_000)

    kept = [*runner.files("reports").values(), *runner.files("gate").values()]
    kept += Project(Path.cwd()).files("served").values()
    described = repr([*team.runs().values(), team.champion()])
    everything = b"".join([*kept, team.log.encode(), described.encode()])
    assert [word for word in (KEY, SECRET, PASSWORD) if word.encode() in everything] == []


def test_the_workflows_pass_actionlint():
    workflows = sorted((REPOSITORY / ".github/workflows").glob("*.yml"))
    done = subprocess.run([program("actionlint"), *workflows], capture_output=True, text=True)
    assert (len(workflows), done.returncode, done.stdout) == (2, 0, "")


def test_credentials_are_hidden_wherever_they_stand(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    told = mask_credentials(f"true: {SECRET} at postgresql://me:p@ss@host/db")
    assert told == "true: *** at postgresql://host/db"
