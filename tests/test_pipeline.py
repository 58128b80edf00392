"""A small project's life, through real DVC and a real MLflow store.

The project is run once, and each test gets a copy of it.
"""

import copy
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import fitgap
from fitgap.results import StudyResults
from fitgap.tracking.provenance import dvc_folder_hash as folder_hash
from projects import Project
from support import browser_page, printed_pages

pytestmark = pytest.mark.slow

PARAMS = """\
data:
  source: fashion-mnist-sample
  classes: [t-shirt, pullover, shirt]
  image_size: 14
studies:
  linear:
    train_size: 200
    sweep:
      weight_decay: [1e-4, 0.1, 10]
  own:
    model: network:build
    train_size: 200
    epochs: 3
    weight_decay: 0.01
"""
NETWORK = """\
from torch import nn

def build(shape, outputs):
    return nn.Sequential(nn.Conv2d(1, 4, 3, 2), nn.Flatten(), nn.Dropout(), nn.Linear(144, outputs))
"""


def new_project(root, params):
    project = Project(root)
    (root / "params.yaml").write_bytes(params)
    (root / "network.py").write_text(NETWORK)
    project.first_commit = project.commit()
    assert project.repro() == {"download", "split", "train@linear", "train@own", "report"}
    return project


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    project = new_project(tmp_path_factory.mktemp("pipeline") / "my study", PARAMS.encode())
    project.first = project.files("models") | project.files("reports")
    project.first_output = project.output
    return project


@pytest.fixture
def project(first_run):
    project = copy.copy(first_run)
    project.root = shutil.copytree(first_run.root, Path("my study").resolve())
    return project


def current(project, kind):
    runs = (run for run in project.runs() if run.data.tags["fitgap.current"] == "true")
    return [run for run in runs if run.data.tags["fitgap.kind"] == kind]


def test_the_run_shows_overfitting_and_says_where_to_look(project):
    weak, right, _ = (row for row in project.trials() if row["study"] == "linear")
    assert float(weak["gap"]) > float(right["gap"]) + 0.05 > 0.05
    assert project.metrics()["linear"]["weight_decay"] == 0.1
    assert re.search(r"(?s)linear +0\.1 +[\d.]+% .*report\.html.*fitgap ui", project.first_output)


def test_each_trial_is_one_flat_run_with_its_settings_and_curves(project):
    runs = {run.data.tags["fitgap.trial"]: run for run in current(project, "trial")}
    assert runs.keys() == {row["trial"] for row in project.trials()}
    curves = project.curves()
    studies = map(StudyResults.load, (project.root / "models").glob("*/"))
    histories = {one.trial.id: one.history for study in studies for one in study.results}
    for row in project.trials():
        run = runs[row["trial"]]
        tags = run.data.tags
        assert (tags["fitgap.study"], run.info.status) == (row["study"], "FINISHED")
        assert (tags["fitgap.started_from"], len(tags["fitgap.data"])) == (project.first_commit, 16)
        assert tags["fitgap.commit"] == "uncommitted"
        assert tags["fitgap.locks"] == folder_hash(project.root / "models" / row["study"])
        assert tags["fitgap.locks"] in (project.root / "dvc.lock").read_text()
        assert "mlflow.parentRunId" not in tags
        assert float(run.data.params["weight_decay"]) == float(row["weight_decay"])
        for name in ("train_error", "validation_loss", "test_error", "gap", "weight_norm"):
            steps, values = zip(*curves[tags["fitgap.result"], name], strict=True)
            assert values[-1] == pytest.approx(float(row[name]))
            assert steps == tuple(record["epoch"] for record in histories[row["trial"]])
            assert steps[:2] == (1, 2)
    assert "★ decay=0.1 linear" in {run.info.run_name for run in runs.values()}
    summaries = {run.data.tags["fitgap.study"]: run for run in current(project, "summary")}
    assert summaries["linear"].data.metrics == project.metrics()["linear"]
    artifacts = {one.path for one in project.client.list_artifacts(summaries["linear"].info.run_id)}
    assert {"verdict.md", "error-by-decay.png"} <= artifacts


def test_the_printed_link_opens_on_train_against_test_and_survives_a_reload_and_back(project):
    def lines(wanted):
        """Found and read in one step, since MLflow removes a chart that scrolls out of view."""
        read = f"""[...document.querySelectorAll(".js-plotly-plot")]
            .find((plot, place) => plot.data && plot.querySelector(".trace") && {wanted})
            ?.data.map(one => [one.line.dash, one.x, one.y])"""
        return page.wait_for_function(read, timeout=90_000).json_value()

    def by_decay():
        drawn = lines("place == 0 && plot.data.filter(one => one.x.length).length >= 4")
        return {dash: (xs, pytest.approx(ys)) for dash, xs, ys in drawn}

    trials = [row for row in project.trials() if row["study"] == "linear"]
    train, test = ([float(row[name]) for row in trials] for name in ("train_error", "test_error"))
    command = ["fitgap", "ui", "--port", "0"]
    with (
        browser_page(1280, 800) as page,
        subprocess.Popen(command, cwd=project.root, stdout=subprocess.PIPE, text=True) as ui,
    ):
        try:
            linear, _, chosen, winners = [ui.stdout.readline().strip() for _ in range(8)][1::2]
            assert linear.startswith("http://127.0.0.1:")
            page.goto(linear)
            first = by_decay()
            assert (first["solid"], first["dash"]) == (([-4, -1, 1], train), ([-4, -1, 1], test))
            assert [-1, -1] in [xs for xs, _ in first.values()]
            box = page.locator(".js-plotly-plot").first.bounding_box()
            assert (box["width"] > 600, box["y"] + box["height"] < 800) == (True, True)

            page.reload()
            assert by_decay().keys() == first.keys()
            page.get_by_role("link", name="★ decay=0.1").click()
            page.get_by_role("tab", name="Artifacts").wait_for()
            page.go_back()
            assert by_decay()["solid"] == ([-4, -1, 1], train)
            page.get_by_text("By epoch:").evaluate("title => title.scrollIntoView()")
            # Its lines start at an epoch, and those by decay at a negative logarithm.
            traces = lines("plot.data.filter(one => one.x[0] >= 0).length >= 6")

            for link in (chosen, winners):
                page.goto(link)
                page.locator(".barlayer .point").nth(1).wait_for(timeout=90_000)
            page.goto("about:blank")
            page.goto(linear.partition("#")[0])
            assert by_decay()["solid"] == ([-4, -1, 1], train)
        finally:
            ui.terminate()
        # Here, since this project has several studies and the browser is open.
        page.goto((project.root / "reports/report.html").as_uri())
        assert 2 <= printed_pages(page) <= 6

    curves = project.curves()
    runs = [run for run in current(project, "trial") if run.data.tags["fitgap.study"] == "linear"]
    for name, solid in (("train_error", True), ("test_error", False)):
        logged = [[at for _, at in curves[run.data.tags["fitgap.result"], name]] for run in runs]
        # Equal to the last digit, so nothing is smoothed.
        assert {tuple(ys) for dash, _, ys in traces if (dash == "solid") is solid} == set(
            map(tuple, logged)
        )


def test_a_second_run_trains_nothing_and_adds_no_run(project):
    before = {run.info.run_id for run in project.runs()}
    commit = project.commit()
    assert project.repro() == set()
    assert {run.info.run_id for run in project.runs()} == before
    assert {run.data.tags["fitgap.commit"] for run in project.runs()} == {commit}


def test_a_deleted_store_is_restored_without_training(project):
    wanted = {
        run.data.tags["fitgap.result"]
        for kind in ("trial", "summary")
        for run in current(project, kind)
    }
    before = {key: curve for key, curve in project.curves().items() if key[0] in wanted}
    (project.root / "mlflow.db").unlink()
    assert project.repro() == set()
    assert project.curves() == before


def test_two_clean_runs_give_the_same_bytes_even_from_a_windows_file(project):
    windows = b"\xef\xbb\xbf" + PARAMS.replace("1e-4", '"0.0001"').replace("\n", "\r\n").encode()
    other = new_project(Path("mon étude").resolve(), windows)
    again = other.files("models") | other.files("reports")
    assert again.keys() == project.first.keys()
    assert [name for name in again if again[name] != project.first[name]] == []


def test_editing_a_figures_code_retrains_nothing(project):
    package = shutil.copytree(Path(fitgap.__file__).parent, Path("edited/fitgap").resolve())
    code = package / "reporting/figures/decay.py"
    code.write_text(code.read_text().replace("Error against weight decay", "A new title"))
    before = len(project.runs())
    assert project.repro(PYTHONPATH=str(package.parent)) == {"report"}
    assert "A new title" in (project.root / "reports/figures/linear/error-by-decay.svg").read_text()
    assert len(project.runs()) == before


def test_editing_one_study_retrains_it_alone_and_keeps_its_history(project):
    project.commit()
    before = {run.info.run_id for run in project.runs()}
    project.edit("params.yaml", "epochs: 3", "epochs: 4")
    assert project.repro() == {"train@own", "report"}
    assert before < {run.info.run_id for run in project.runs()}
    assert (len(project.runs()), len(current(project, "trial"))) == (len(before) + 2, 4)

    changed = json.loads(project.run("dvc", "params", "diff", "--json").stdout)["params.yaml"]
    assert changed == {"studies.own.epochs": {"old": 3, "new": 4, "diff": 1}}
    assert "linear.test_error" in project.run("dvc", "metrics", "show").stdout
    project.run("dvc", "plots", "show")
    plots = (project.root / "dvc_plots/index.html").read_text()
    assert "overview" in plots
    assert project.trials()[0]["trial"] in plots


def test_an_experiment_in_a_temporary_copy_retrains_edited_code_and_logs_to_the_project(project):
    project.commit()
    before = {run.data.tags.get("fitgap.trial") for run in project.runs()}
    project.edit("network.py", "Dropout()", "Dropout(0.1)")
    done = project.run("dvc", "exp", "run", "--temp", "-S", "studies.linear.train_size=100")
    assert "Running stage 'train@own'" in done.stdout + done.stderr
    added = [run for run in project.runs() if run.data.tags.get("fitgap.trial") not in before]
    assert sorted(run.data.params["train_size"] for run in added) == ["100"] * 3 + ["200"]
    assert {run.data.tags["fitgap.current"] for run in added} == {"false"}
