"""The fitgap command, short of training."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fitgap.commands import init
from fitgap.config.parsing import load_params
from fitgap.data import sources
from fitgap.errors import UserError
from support import REPOSITORY, fashion, write_folder


def fitgap(*arguments, **environment):
    return subprocess.run(
        ["fitgap", *arguments], capture_output=True, text=True, env=os.environ | environment
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs: 25", "epoch: 25", "studies.convnet.epoch: unknown key. Did you mean epochs?"),
        ("device: auto", "device: cuda", "run.device: cuda, but PyTorch finds no CUDA GPU"),
        ("source: fashion-mnist-sample", "source: MNIST", "Did you mean mnist?"),
        ("model: convnet", "model: absent:build", "there is no module absent"),
    ],
)
def test_the_first_stage_refuses_a_mistake_in_one_line(old, new, message):
    Path("params.yaml").write_text(init.params_text(None, None).replace(old, new))
    done = fitgap("stage", "source", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_outside_a_project_the_message_names_init():
    done = fitgap("ui")
    assert (done.returncode, "fitgap init DIR" in done.stderr) == (2, True)


def test_the_command_and_the_first_stage_import_nothing_heavy():
    code = "import sys, fitgap.cli, fitgap.stages.source; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "mlflow", "matplotlib", "scipy"}.isdisjoint(loaded)


def test_telemetry_is_off_by_default():
    code = "import fitgap.tracking.store, mlflow.telemetry as t; print(t.get_telemetry_client())"
    bare = {"PATH": os.environ["PATH"]}
    assert subprocess.check_output([sys.executable, "-c", code], text=True, env=bare) == "None\n"


@pytest.mark.parametrize("name", [name for name in init.PROJECT_FILES if name != ".gitignore"])
def test_the_checkout_and_a_new_project_share_their_files(name):
    init.create_project(Path("new"))
    assert Path("new", name).read_bytes() == (REPOSITORY / name).read_bytes()


def test_dvc_finds_one_pipeline_in_a_project_that_holds_the_package():
    init.create_project(Path("new"))
    shutil.copytree(init.TEMPLATES, "new/fitgap/templates")
    listed = subprocess.check_output(["dvc", "stage", "list", "--all", "--name-only"], cwd="new")
    assert listed.decode().split() == [
        *("source", "download", "split"),
        *("train@linear", "train@convnet", "train@noisy-labels"),
        *("report", "track"),
    ]


def test_init_overwrites_nothing():
    Path("mine").mkdir()
    Path("mine/params.yaml").write_text("precious")
    with pytest.raises(UserError, match=r"already holds params\.yaml"):
        init.create_project(Path("mine"))
    assert [path.read_text() for path in Path("mine").iterdir()] == ["precious"]


def test_init_says_what_the_users_own_requirements_lack(capsys):
    Path("mine").mkdir()
    Path("mine/requirements.txt").write_text("pandas\n")
    init.create_project(Path("mine"))
    assert Path("mine/requirements.txt").read_text() == "pandas\n"
    assert f"--constraint {init.CONSTRAINTS}" in capsys.readouterr().err
    assert "torch==" in Path("mine", init.CONSTRAINTS).read_text()


def test_init_keeps_an_awkward_path_whole():
    images = write_folder(fashion(train=9, test=9), Path.cwd() / 'mes "photos": été #1')
    init.create_project(Path("new"), data=images.name)
    assert load_params(Path("new/params.yaml")).data.source == str(images)


def test_init_with_an_unknown_example_makes_nothing():
    with pytest.raises(UserError, match="Did you mean classroom"):
        init.create_project(Path("new"), example="class-room")
    assert not Path("new").exists()


def test_the_lock_file_pins_torch_and_holds_no_address():
    lines = (REPOSITORY / "requirements.lock").read_text().splitlines()
    assert {"torch==2.14.1", "torchvision==0.29.1"} <= set(lines)
    assert (init.TEMPLATES / "constraints.txt").read_text().splitlines() == lines
    assert [line for line in lines if "://" in line or "@" in line] == []


def test_init_refuses_what_the_first_stages_would_and_takes_the_line_that_settles_it():
    for path in list(write_folder(fashion(train=30, test=0), Path("in")).rglob("*.png")):
        path.rename(f"in/{path.parent.name}_{path.name}")
    shutil.rmtree("in/train")
    refused = fitgap("init", "new", "--data", "in")
    assert (refused.returncode, sorted(os.listdir())) == (2, ["in"])  # noqa: PTH208
    line = next(line for line in refused.stderr.splitlines() if line.startswith("  label: "))
    assert (
        fitgap("init", "new", "--data", "in", "--set", line, "--set", "image_size: 6").returncode
        == 0
    )
    dataset = sources.read(
        load_params(Path("new/params.yaml")).data.model_copy(update={"source": "in"})
    )
    assert (dataset.classes, dataset.inputs.shape) == (
        ["pullover", "shirt", "t-shirt"],
        (30, 6, 6, 1),
    )
