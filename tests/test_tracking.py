"""Live curves and their repair, on a real MLflow store."""

import http.server
import time
from pathlib import Path

import pytest

from fitgap.errors import UserError
from fitgap.files import write_json
from fitgap.params import Split
from fitgap.params_file import parse_study
from fitgap.tracking import live
from fitgap.tracking.store import Store, explained_failures
from fitgap.tracking.sync import Sync
from support import fashion, run_study, serving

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
    monkeypatch.setattr(live, "SECONDS_BETWEEN_WRITES", 0.05)
    view, store = run_study(fashion(), STUDY, Split()), Store("fitgap")
    assert Path("mlflow.db").is_file()
    result = view.delivered
    with live.LiveTracker("fitgap", STUDY, "data") as tracker:
        tracker.epoch(result.trial, result.history[0])
        for _ in range(600):
            if (runs := store.runs()) and steps(store, runs[0]):
                break
            time.sleep(0.05)
        assert (runs[0].info.status, steps(store, runs[0])) == ("RUNNING", [1])
    assert store.runs()[0].info.status == "KILLED"

    whole, lost = sorted(sync(store, view), key=lambda run: run.data.metrics["weight_decay"])
    assert (whole.info.status, steps(store, whole)) == ("FINISHED", [1, 2, 3])
    assert (lost.info.status, lost.data.tags["fitgap.status"]) == ("FAILED", "diverged")

    with live.LiveTracker("fitgap", STUDY, "data") as tracker:
        tracker.epoch(result.trial, result.history[0])
        tracker.finished(result)
    assert len(store.runs()) == 3

    store.client.delete_experiment(store.experiment_id)
    assert len(sync(Store("fitgap"), view)) == 2


def test_a_server_that_is_down_fails_tracking_but_not_training(monkeypatch, capsys):
    with serving(http.server.BaseHTTPRequestHandler) as closed:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", closed.replace("//", "//me:secret@"))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with live.LiveTracker("fitgap", STUDY, "data"):
        pass
    said = capsys.readouterr().err
    assert "Training goes on" in said
    with pytest.raises(UserError, match="safe on disk") as failure, explained_failures():
        Store("fitgap")
    assert "secret" not in said + str(failure.value)
