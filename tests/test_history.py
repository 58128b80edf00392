"""What MLflow says of the past, and what it leaves to its users, on a real store."""

import colorsys
import json
import math
import sqlite3
import subprocess
import time
from pathlib import Path

import pytest
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED
from mlflow.store.entities import PagedList

from fitgap.commands.gate import gate
from fitgap.config.parsing import load_params
from fitgap.errors import UserError
from fitgap.stages import track
from fitgap.tracking import views, writers
from fitgap.tracking.commits import folder_hash
from fitgap.tracking.registry import Registry
from fitgap.tracking.store import Store, explained_failures
from fitgap.tracking.trials import decay_colour
from fitgap.utils.escaping import markdown_text
from projects import run_stages

DATA = {"source": "gaussians", "samples": 300}


def swept(*decays, **keys):
    project = run_stages(
        data=DATA, studies={"a": {"dimensions": 4, "sweep": {"weight_decay": decays}} | keys}
    )
    # As DVC would write it.
    Path("dvc.lock").write_text(
        f"outs:\n    - path: a\n      md5: {folder_hash(Path('models/a'))}\n"
    )
    return project


def of_kind(project, kind):
    return [run for run in project.runs() if run.data.tags["fitgap.kind"] == kind]


def in_view(project, key):
    experiment = project.client.get_experiment_by_name("fitgap")
    state = json.loads(json.loads(experiment.tags[views.VIEW_TAG + key])["state"])
    order = f"{state['orderByKey']} {'ASC' if state['orderByAsc'] else 'DESC'}"
    ids = [experiment.experiment_id]
    return project.client.search_runs(ids, state["searchFilter"], order_by=[order])


@pytest.mark.slow
def test_a_result_names_the_commit_that_holds_it_and_history_has_a_row_a_model():
    subprocess.run(["git", "init", "--quiet"], check=True)
    Path(".gitignore").write_text("*\n!dvc.lock\n!params.yaml\n")
    project = swept(0.1, 1000)
    gate(load_params(), "a", 1, False, False)

    def credited():
        track.run(load_params())
        version = Registry("fitgap", "a").versions["1"].tags["fitgap.commit"]
        runs = (run.data for run in of_kind(project, "trial"))
        return version, {one.metrics["weight_decay"]: one.tags["fitgap.commit"] for one in runs}

    assert credited() == ("uncommitted", {0.1: "uncommitted", 1000: "uncommitted"})
    swept(0.1, 1000, 3000)
    first = project.commit()
    assert credited() == (first, dict.fromkeys([0.1, 1000, 3000], first))
    (summary,) = of_kind(project, "summary")
    found = project.run("sh", "-c", summary.data.tags["fitgap.find_commit"]).stdout
    assert found.startswith(f"commit {first}")

    swept(7)
    assert of_kind(project, "summary")[0].data.tags["fitgap.started_from"] == (
        f"{first}, with uncommitted edits"
    )
    with pytest.MonkeyPatch.context() as dry_run:
        dry_run.setenv("FITGAP_DRY_RUN", "1")
        swept(6)
    swept(5)
    second = project.commit()
    project.run("git", "revert", "--no-edit", "HEAD")
    swept(0.1, 1000, 3000)
    assert credited()[1] == {
        0.1: first,
        1000: first,
        3000: first,
        7: "uncommitted",
        6: "uncommitted",
        5: second,
    }
    history = in_view(project, views.HISTORY)
    marks = [(run.data.metrics["weight_decay"], run.info.run_name[0]) for run in history]
    assert (marks[0], sorted(marks[1:])) == ((0.1, "★"), [(5, "a"), (7, "a")])
    assert [run.info.run_id for run in in_view(project, views.WINNERS)] == [summary.info.run_id]

    (model,) = project.client.search_logged_models(
        [summary.info.experiment_id], f"source_run_id = '{summary.info.run_id}'"
    )
    metrics = {one.key: (one.value, one.dataset_digest) for one in model.metrics}
    claim = project.metrics()["a"]["claimed_error"]
    assert metrics["claimed_error"] == (claim, summary.data.tags["fitgap.data"])
    assert str(model.status) == "READY"
    assert Path(model.artifact_location.removeprefix("file://"), "MLmodel").is_file()


@pytest.mark.slow
def test_what_a_user_writes_stays_and_the_rest_follows_the_files():
    project = swept(10, 1000)
    client, (summary,) = project.client, of_kind(project, "summary")
    chosen, other = in_view(project, views.study_view("a"))
    assert (chosen.info.run_name, other.info.run_name) == ("★ decay=10 a", "decay=1000 a")
    client.set_tag(summary.info.run_id, "mlflow.note.content", "Mine")
    client.update_run(other.info.run_id, name="My run")
    client.set_tag(other.info.run_id, "mlflow.runColor", "#123456")
    client.set_experiment_tag(summary.info.experiment_id, "mlflow.note.content", "Ours")

    swept(10, 1000, 3000)
    assert client.get_run(summary.info.run_id).data.tags["mlflow.note.content"] == "Mine"
    swept(0.1, 10, 1000)
    now = in_view(project, views.study_view("a"))
    assert [run.info.run_name for run in now] == ["★ decay=0.1 a", "decay=10 a", "My run"]
    colours = [run.data.tags["mlflow.runColor"] for run in now]
    assert colours[1:] == [chosen.data.tags["mlflow.runColor"], "#123456"]
    assert client.get_experiment_by_name("fitgap").tags["mlflow.note.content"] == "Ours"


def test_colours_run_through_the_hues_in_the_decays_order():
    colours = [bytes.fromhex(decay_colour(10 ** (at / 2))[1:]) for at in range(-10, 0)]
    hues = [colorsys.rgb_to_hsv(*one)[0] for one in colours]
    assert hues == sorted(set(hues), reverse=True)
    assert markdown_text("p < 0.001, <b>") == "p < 0.001, &#60;b\\>"


@pytest.mark.slow
def test_a_runs_table_has_the_numbers_of_the_weights_that_were_kept():
    project = swept(0, 1e30, model="mlp", early_stopping=3, train_size=30, learning_rate=0.5)
    runs = {run.data.tags["fitgap.trial"]: run.data for run in of_kind(project, "trial")}
    stopped, diverged = project.trials()
    steps = [
        step for step, _ in project.curves()[runs[stopped["trial"]].tags["fitgap.result"], "gap"]
    ]
    assert float(stopped["epoch"]) + 3 == steps[-2]
    for name in ("train_error", "validation_loss", "test_error", "gap", "weight_norm"):
        assert runs[stopped["trial"]].metrics[name] == pytest.approx(float(stopped[name]))
        assert math.isnan(runs[diverged["trial"]].metrics.get(name, math.nan))


@pytest.mark.slow
def test_a_repeated_row_another_jobs_run_and_a_refused_deletion_cost_no_run(monkeypatch):
    project = swept(0.1)
    (trial,), store = of_kind(project, "trial"), Store("fitgap")
    tags = {key: trial.data.tags[key] for key in ("fitgap.study", "fitgap.kind", "fitgap.trial")}
    # The same host name and a process id that is free here, as on another of GitHub's runners.
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(writers, "BOOT", Path("params.yaml"))
        machine = writers._machine.__wrapped__()
    live = store.start("live", tags | {writers.WRITER: f"{machine} 999999 {time.time():.0f}"}, {})
    ended = f"{writers._machine()} 999999 {time.time():.0f}"
    killed = store.start("killed", tags | {writers.WRITER: ended}, {})

    def refused(*_):
        raise MlflowException("Permission denied", PERMISSION_DENIED)

    search = type(store.client).search_runs

    def twice(*arguments, **keys):
        return PagedList([*search(*arguments, **keys)] * 2, None)

    with monkeypatch.context() as server:
        server.setattr(type(store.client), "search_runs", twice)
        server.setattr(type(store.client), "delete_run", refused)
        swept(0.1)
    left = {run.info.run_id: run.info.status for run in store.runs()}
    assert (left[trial.info.run_id], left[live], killed in left) == ("FINISHED", "RUNNING", False)


@pytest.mark.slow
def test_a_truncated_store_is_named_and_left_as_it_is():
    with sqlite3.connect("mlflow.db") as database:
        database.execute("CREATE TABLE runs AS SELECT zeroblob(100000)")
    Path("mlflow.db").write_bytes(cut := Path("mlflow.db").read_bytes()[:9000])
    with pytest.raises(UserError, match=r"mlflow\.db is damaged.*backup"), explained_failures():
        Store("fitgap")
    assert Path("mlflow.db").read_bytes() == cut
    Path("mlflow.db").write_bytes(b"")
    Path("mlartifacts/a run").mkdir(parents=True)
    with pytest.raises(UserError, match=r"damaged \(it is empty\).*backup"):
        Store("fitgap")
    assert Path("mlflow.db").read_bytes() == b""
    with pytest.raises(UserError, match="pip install boto3"), explained_failures():
        raise ModuleNotFoundError(name="botocore")
