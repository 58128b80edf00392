"""Live curves and their repair, on a real MLflow store."""

import http.server
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from fitgap.config.params import SplitConfig
from fitgap.config.parsing import parse_study
from fitgap.errors import UserError
from fitgap.tracking import live
from fitgap.tracking.store import Store, explained_failures
from fitgap.tracking.stream import Stream
from fitgap.tracking.sync import Sync
from fitgap.tracking.writers import WRITER, abandoned
from fitgap.utils.files import write_json
from servers import wait_until
from support import fashion, run_study, serving

pytestmark = pytest.mark.slow

STUDY = parse_study("study", {"epochs": 3, "sweep": {"weight_decay": [0.01, 1e30]}})


def steps(store, run):
    return [point.step for point in store.client.get_metric_history(run.info.run_id, "test_error")]


def sync(store, view):
    verdict = {"headline": "", "markdown": "", "selected": list(view.selected), "delivered": None}
    write_json(Path("reports/verdicts.json"), {"studies": {"study": verdict}})
    write_json(Path("reports/metrics.json"), {"study": view.metrics})
    Sync(store, Path("reports")).run([view.stored])
    return [run for run in store.runs() if "fitgap.trial" in run.data.tags]


def test_curves_appear_during_training_and_an_interrupted_run_is_made_whole(monkeypatch):
    folder = Path("50% sûr? #1")
    folder.mkdir()
    monkeypatch.chdir(folder)
    view, store = run_study(fashion(), STUDY, SplitConfig()), Store("fitgap")
    assert Path("mlflow.db").is_file()
    result = view.delivered
    with live.LiveTracker("fitgap", STUDY, "data") as tracker:
        tracker.log_epoch(result.trial, result.history[0])
        (run,) = wait_until(lambda: [run for run in store.runs() if steps(store, run)])
        assert (run.info.status, steps(store, run)) == ("RUNNING", [1])
    assert store.runs()[0].info.status == "KILLED"

    whole, lost = sorted(sync(store, view), key=lambda run: run.data.metrics["weight_decay"])
    assert (whole.info.status, steps(store, whole)) == ("FINISHED", [1, 2, 3])
    assert (lost.info.status, lost.data.tags["fitgap.status"]) == ("FAILED", "diverged")

    Stream("fitgap", STUDY, "data").write([(result.trial, result)])
    assert len(store.runs()) == 3

    store.client.delete_run(whole.info.run_id)
    assert len(sync(store, view)) == 2
    store.client.delete_experiment(store.experiment_id)
    assert len(sync(Store("fitgap"), view)) == 2


@pytest.mark.parametrize(("drift", "runs"), [(0, 1), (1e-9, 0)])
def test_a_retried_trial_keeps_its_live_run_only_if_it_repeats_itself(drift, runs):
    result = run_study(fashion(), STUDY, SplitConfig()).delivered
    first, second, _ = result.history
    stream = Stream("fitgap", STUDY, "data")
    stream.write([(result.trial, first | {"gap": first["gap"] + drift}), (result.trial, second)])
    stream.write([(result.trial, first), (result.trial, result)])
    assert [steps(stream.store, run) for run in stream.store.runs()] == [[1, 2, 3]] * runs


def test_a_server_that_is_down_fails_tracking_with_no_password_in_sight(monkeypatch, capfd):
    with serving(http.server.BaseHTTPRequestHandler) as closed:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", closed.replace("//", "//me:secret@"))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(live, "SECONDS_TO_DRAIN_TO_A_SERVER", 120)
    with live.LiveTracker("fitgap", STUDY, "data"):
        pass
    said = capfd.readouterr().err
    assert "Training goes on" in said
    with pytest.raises(UserError, match="safe on disk") as failure, explained_failures():
        Store("fitgap")
    assert "secret" not in said + str(failure.value)


def test_a_server_that_never_answers_does_not_hold_training(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "100000")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with live.LiveTracker("fitgap", STUDY, "data") as tracker, silent.accept()[0]:
            result = run_study(fashion(), STUDY, SplitConfig(), watcher=tracker).delivered
            # Far more than a pipe holds.
            for _ in range(2000):
                tracker.log_epoch(result.trial, result.history[0])
    assert result.status == "finished"


@pytest.mark.parametrize(("days", "gone"), [(6, False), (8, True)])
def test_another_machines_unfinished_run_is_given_a_week(days, gone):
    tags = {WRITER: f"elsewhere 1 {time.time() - days * 24 * 3600:.0f}"}
    assert bool(abandoned([SimpleNamespace(data=SimpleNamespace(tags=tags))])) == gone
