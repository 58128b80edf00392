"""`fitgap.study` and `fitgap.load`."""

import functools
import json
import logging
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import fitgap
from fitgap.api import functions
from fitgap.config import user_code
from fitgap.data.dataset import TEST
from fitgap.reporting import figures
from projects import Project
from support import REPOSITORY, fashion, write_folder

DATA = fashion(train=120, test=40)
(X, Y), TESTED = (
    (DATA.inputs[rows, ..., 0], np.array(DATA.classes)[DATA.labels[rows]])
    for rows in (DATA.given != TEST, DATA.given == TEST)
)
SWEEP = {"weight_decay": [0.01, 1]}


@pytest.fixture(autouse=True)
def without_the_studies_figures(monkeypatch):
    monkeypatch.setattr(figures, "SECTIONS", {})


@functools.cache
def plain():
    return fitgap.study(X, Y, test=TESTED, sweep=SWEEP)


def test_importing_fitgap_imports_no_library():
    code = "import sys, fitgap; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"numpy", "pydantic", "torch"}.isdisjoint(loaded)


def test_a_study_gives_its_tables_verdict_report_and_model_and_leaves_no_file():
    found = plain.__wrapped__()
    assert list(Path().iterdir()) == []
    assert list(found.trials.weight_decay) == SWEEP["weight_decay"]
    assert found.trials[found.trials.selected].test_error.item() == found.metrics["test_error"]
    assert (found.model.predict(TESTED[0]).label != TESTED[1]).mean() == found.metrics["test_error"]
    assert f"Claim {100 * found.metrics['test_error']:.1f}% test error" in found.verdict
    assert "<img" in found.report.read_text()


def torchvision_folder(side):
    from torchvision import datasets, transforms

    return datasets.ImageFolder(write_folder(DATA, Path("photos")) / side, transforms.ToTensor())


@pytest.mark.parametrize(
    "given",
    [
        lambda: (
            [torch.tensor(X / 255)[:, None], list(Y)],
            (torch.tensor(TESTED[0] / 255), TESTED[1]),
        ),
        lambda: ([list(map(Image.fromarray, X[::-1])), pd.Series(Y[::-1])], TESTED),
        lambda: ([torchvision_folder("train")], torchvision_folder("test")),
        lambda: ([write_folder(DATA, Path("photos"))], None),
    ],
    ids=["tensors", "PIL images in another order", "torchvision", "a folder"],
)
def test_every_form_of_the_data_gives_the_same_trials(given):
    arguments, test = given()
    assert fitgap.study(*arguments, test=test, sweep=SWEEP).trials.equals(plain().trials)


def test_floats_of_any_range_are_learned_and_predicted_alike():
    x, tested = ((one - 70.0) / 9000 for one in (X, TESTED[0]))
    keys = {"weight_decay": 0.1, "refit": True}
    found = fitgap.study(x, Y, test=(tested, TESTED[1]), **keys)
    of_bytes = fitgap.study(X, Y, test=TESTED, **keys).model.predict(TESTED[0])
    assert list(found.model.predict(tested).probability) == pytest.approx(
        list(of_bytes.probability), abs=0.02
    )
    assert (found.model.predict(tested).label != TESTED[1]).mean() == found.metrics["test_error"]


def test_groups_stay_whole():
    found = fitgap.study(X, Y, groups=np.arange(120) // 6, weight_decay=1)
    assert "come in" in found.report.read_text()


def test_a_model_takes_every_form_of_an_image():
    model, picture = plain().model, Image.fromarray(X[0])
    picture.save("one.png")
    forms = ["one.png", Path("one.png").read_bytes(), picture, X[0], torch.tensor(X[:1] / 255)]
    said = model.predict(forms)
    assert list(said) == ["label", "probability", *(f"probability_{one}" for one in model.classes)]
    assert np.ptp(said.probability) < 1e-6
    assert [len(model.predict(one)) for one in (*forms, X[:3], np.dstack([X[0]] * 3))] == [
        1
    ] * 5 + [3, 1]
    with pytest.raises(fitgap.UserError, match=r"absent\.png: No such file"):
        model.predict(["absent.png"])


@pytest.mark.parametrize(
    ("arguments", "keys", "message"),
    [
        ((X, Y[1:]), {}, "120 images, but 119 labels"),
        ((X,), {}, "labels are missing"),
        ((X.reshape(120, -1), Y), {}, r"^images holds uint8 of shape \(120, 64\)"),
        ((X[:0], Y[:0]), {}, "no images"),
        ((X, np.linspace(0, 1, 120)), {}, "whole numbers or names"),
        ((X, [None, *Y[1:]]), {}, "labels are missing"),
        ((X, np.zeros(120)), {}, "two classes or more"),
        ((X * np.nan, Y), {}, "NaN"),
        ((X, Y), {"test": TESTED[0]}, "test should be a pair"),
        ((X, Y), {"test": (TESTED[0], Y)}, "40 images, but 120 test labels"),
        ((X, Y), {"groups": [1, 2]}, "120 images, but 2 groups"),
        ((X, Y), {"wieght_decay": 1}, "^wieght_decay: unknown key. Did you mean weight_decay"),
        ((X, Y), {"sweep": {"weight_decay": 1}}, r"^sweep\.weight_decay: should list"),
        ((X, Y), {"split": {"tset": 0}}, r"^split\.tset: unknown key"),
        ((X, Y), {"model": nn.Linear(1, 1)}, "function that builds a network"),
        (("mnist", Y), {}, "labels goes with images in memory"),
        (("absent",), {}, "neither a path nor a known data set"),
    ],
)
def test_a_mistake_raises_one_error_that_names_it(arguments, keys, message):
    with pytest.raises(fitgap.UserError, match=message):
        fitgap.study(*arguments, **keys)


def test_a_folder_of_the_users_own_is_never_overwritten():
    Path("models").mkdir()
    with pytest.raises(fitgap.UserError, match=r"holds models, which fitgap\.study did not write"):
        fitgap.study(X, Y, folder=".")


def callers_state():
    loggers = [logging.getLogger(name) for name in (None, "pytorch_lightning", "matplotlib")]
    return (
        (Path.cwd(), list(sys.path), torch.get_num_threads(), torch.is_grad_enabled()),
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),  # noqa: NPY002
        [(one.level, list(one.handlers), one.disabled) for one in loggers],
        (signal.getsignal(signal.SIGINT), (torch.tensor(1e-40) * 1).item()),
    )


def test_the_caller_is_left_as_it_was_even_after_ctrl_c():
    def interrupted(shape, outputs):
        network = nn.Sequential(nn.Flatten(), nn.Linear(64, outputs))
        network.register_full_backward_hook(lambda *_: signal.raise_signal(signal.SIGINT))
        return network

    torch.set_flush_denormal(False)
    with torch.no_grad():
        before = callers_state()
        fitgap.study(X, Y, model="mlp", dropout=0.1, epochs=1, weight_decay=0, run={"workers": 2})
        with pytest.raises(KeyboardInterrupt):
            fitgap.study(X, Y, model=interrupted)
        assert callers_state() == before


CELL = """
from torch import nn
HIDDEN = {hidden}
class Net(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(64, HIDDEN), nn.Linear(HIDDEN, outputs))
    def forward(self, batch):
        return {sign}self.layers(batch)
def build(shape, outputs):
    {remark}
    return Net(outputs)
"""


def defined(hidden=4, sign="", remark=""):
    exec(CELL.format(hidden=hidden, sign=sign, remark=remark), cell := {"__name__": "__main__"})
    return cell["build"]


def test_a_function_is_known_by_all_that_it_refers_to():
    def closure(scale):
        return lambda images: images * scale

    first = functions.register(defined())
    assert functions.register(defined(remark='"""Says why."""  # And how.')) == first
    assert first not in map(functions.register, (defined(hidden=5), defined(sign="-")))
    scales = (torch.ones(2), torch.ones(2), torch.zeros(2))
    assert len({functions.register(closure(scale)) for scale in scales}) == 2


@pytest.mark.slow
def test_a_folder_keeps_trials_logs_runs_and_retrains_a_redefined_function(capsys, monkeypatch):
    def study(build, decays):
        keys = {"model": build, "epochs": 2, "sweep": {"weight_decay": decays}}
        return fitgap.study(X, Y, folder="kept", **keys), capsys.readouterr().err

    first, _ = study(defined(), [0])
    second, said = study(defined(), [0, 0.1])
    assert ("1 trial kept from before" in said, "1 trial on" in said) == (True, True)
    third, said = study(defined(hidden=5), [0])
    assert "kept from before" not in said
    logged = {run.data.tags.get("fitgap.trial") for run in Project(Path("kept").resolve()).runs()}
    assert logged == {*second.trials.trial, *third.trials.trial, None}
    for folder in ("kept", "kept/models/study"):
        assert fitgap.load(folder).predict(X).equals(third.model.predict(X))
    assert not first.model.predict(X).equals(third.model.predict(X))
    # This function has no source, so another session cannot make it again.
    monkeypatch.setattr(user_code, "SESSION_FUNCTIONS", {})
    with pytest.raises(fitgap.UserError, match=r"Give it to fitgap\.study again"):
        fitgap.load("kept")


@pytest.mark.slow
def test_python_and_dvc_give_the_same_numbers():
    np.savez("data.npz", x_train=X, y_train=Y, x_test=TESTED[0], y_test=TESTED[1])
    keys = {"model": "convnet", "channels": 4, "epochs": 2, "folds": 2, "sweep": SWEEP}
    params = {"data": {"source": "../data.npz"}, "studies": {"study": keys}}
    project = Project(Path("project").resolve(), json.dumps(params))
    project.repro()
    found = fitgap.study(X, Y, test=TESTED, **keys)
    assert found.metrics == project.metrics()["study"]
    written = [root / "trials.csv" for root in (found.report.parent, project.root / "reports")]
    assert written[0].read_text() == written[1].read_text()
    assert fitgap.load(project.root).predict(X).equals(found.model.predict(X))


@pytest.mark.slow
def test_the_notebook_runs_and_its_model_loads_in_another_session(monkeypatch):
    notebook = nbformat.read(REPOSITORY / "docs/overfitting.ipynb", 4)
    monkeypatch.setenv("IPYTHONDIR", os.fspath(Path("ipython").resolve()))
    nbclient.NotebookClient(notebook).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [one.data["text/html"] for one in outputs if "text/html" in one.get("data", {})]
    assert sum("Claim" in page and "data:image/png" in page for page in pages) == 2
    from sklearn.datasets import load_digits

    digits = load_digits()
    assert (
        fitgap.load("digits").predict(digits.images).label.astype(int) == digits.target
    ).mean() > 0.9
