"""The registry and DVC's files after a rename, a rollback, a kill or a bad disk."""

import errno
import hashlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from mlflow import MlflowClient
from typer.testing import CliRunner

from fitgap import cli
from fitgap.commands import dvc, retrain
from fitgap.commands.edits import edited_data
from fitgap.commands.gate import gate
from fitgap.commands.mend import mend
from fitgap.config.parsing import load_params
from fitgap.errors import DamagedFileError, UserError
from fitgap.tracking.registry import Registry
from fitgap.tracking.store import explained_failures
from projects import run_stages
from support import REPOSITORY, fashion, save, scene, write_folder

DATA = {"source": "photos", "image_size": 8}
GOOD, POOR = {"weight_decay": 0.01}, {"weight_decay": 0.01, "train_size": 14}


def gated(study="a", **options):
    return gate(load_params(), study, 1, False, False, **options)


@pytest.fixture(scope="module")
def two_versions(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := tmp_path_factory.mktemp("versions"))
        write_folder(fashion(train=400, test=90, size=12), Path("photos"))
        for keys in (POOR, GOOD):
            run_stages(data=DATA, studies={"a": keys})
            assert gated().outcome == "promoted"
    return root


@pytest.fixture
def project(two_versions):
    shutil.copytree(two_versions, ".", dirs_exist_ok=True)


@pytest.mark.slow
def test_rolled_back_weights_do_not_return_with_one_more_test_image(project):
    Registry("fitgap", "a").roll_back(None)
    save(scene(0, 12), "photos/test/shirt/new.png")
    run_stages(data=DATA, studies={"a": GOOD})
    assert "version 2, which was rolled back" in gated().reason
    # As the first release registered it.
    Registry("fitgap", "a").client.delete_model_version_tag("fitgap-a", "2", "fitgap.weights")
    assert (gated().outcome, gated().version) == ("kept", "1")


@pytest.mark.slow
def test_a_renamed_study_keeps_its_champion_or_is_told_how_to(project):
    run_stages(data=DATA, studies={"b": GOOD})
    followed = gated("b")
    assert (followed.outcome, followed.registered_model) == ("kept", "fitgap-a")

    run_stages(data=DATA, studies={"c": POOR | {"train_size": 15}})
    assert re.search(r"not compared with the champion of .*--follows", gated("c").markdown())
    assert gated("c", follows="a").rival == "champion"
    assert (gated("c").registered_model, gated("c").version) == ("fitgap-a", "2")

    run_stages(tracked=False, data=DATA, studies={"c": GOOD, "a": POOR})
    with pytest.raises(UserError, match="of the study c, so a cannot join it"):
        gated("a")

    done = CliRunner().invoke(cli.app, ["rollback", "--study", "a"])
    assert "fitgap-a is now version 1" in done.stdout
    assert not Path("gate/verdict.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "write", ["set_model_version_tag", "set_registered_model_alias", "delete_registered_model_tag"]
)
def test_a_rollback_that_was_cut_short_goes_back_once(project, monkeypatch, write):
    with monkeypatch.context() as killed:
        killed.setattr(MlflowClient, write, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            Registry("fitgap", "a").roll_back(None)
    assert "now version 1. The gate will not promote version 2" in Registry(
        "fitgap", "a"
    ).roll_back(None)


@pytest.mark.slow
def test_a_rollback_after_a_restored_version_returns_to_the_champion_before_it(project):
    client, first = (registry := Registry("fitgap", "a")).client, registry.versions["1"]
    client.create_model_version("fitgap-a", first.source, tags={"fitgap.replaced": "2"})
    client.set_registered_model_alias("fitgap-a", "champion", "3")
    told = [Registry("fitgap", "a").roll_back(to) for to in (None, None, "3", None)]
    assert [re.search(r"now version (\d)", one)[1] for one in told] == ["2", "1", "3", "1"]


@pytest.mark.slow
def test_a_missing_split_is_not_blamed_on_mlflow(project):
    Registry("fitgap", "a").client.delete_registered_model_alias("fitgap-a", "champion")
    shutil.rmtree("data/split")
    with pytest.raises(UserError, match=r"^\S*data/split\S* is missing\. Run dvc repro"):
        gated()
    with pytest.raises(FileNotFoundError), explained_failures():
        Path("reports/gone.json").read_text()


@pytest.mark.parametrize("command", ["gate", "retrain"])
def test_a_mistake_in_params_leaves_no_verdict(command):
    Path("gate").mkdir()
    Path("gate/verdict.json").write_text('{"outcome": "promoted"}')
    Path("params.yaml").write_text("data: {source: xor}\nstudies: {a: {wieght_decay: 1}}")
    assert "weight_decay" in str(CliRunner().invoke(cli.app, [command]).exception)
    assert list(Path("gate").iterdir()) == []


@pytest.mark.slow
def test_a_pull_brings_newer_images_but_never_undoes_a_move():
    def run(command):
        subprocess.run(command, shell=True, check=True, capture_output=True)

    run(
        "git init && dvc init && dvc remote add -d store store && mkdir -p photos/cat photos/dog "
        "&& echo 1 > photos/cat/1 && dvc add photos && cp -r photos earlier "
        "&& echo 2 > photos/cat/2 && dvc add photos && git add photos.dvc && git commit -m Two "
        "&& rm -r photos && mv earlier photos"
    )
    assert retrain._pull(summary := []), summary
    # Also where that leaves a version that DVC has seen before.
    Path("photos/cat/2").rename("2")
    assert edited_data(["photos.dvc"]) == ["photos"]
    Path("2").rename("photos/2")
    # And where git has brought a newer version since.
    Path("photos.dvc").touch()
    assert not retrain._pull(summary)
    assert "changes to photos, and a pull would undo them" in summary[0]
    assert Path("photos/2").read_text() == "2\n"
    run("rm -r photos/*")
    assert edited_data(["photos.dvc"]) == []


@pytest.mark.slow
def test_a_full_disk_is_not_blamed_on_the_champion_and_leaves_no_verdict(project, monkeypatch):
    run_stages(data=DATA, studies={"a": GOOD | {"weight_decay": 0.1}})
    assert json.loads(Path("gate/verdict.json").read_text())["outcome"] == "promoted"

    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    # Within MLflow, which words the error anew.
    monkeypatch.setattr(shutil, "copyfile", full)
    with pytest.raises(UserError, match=r"^This machine could not write a file") as refused:
        gated()
    assert "champion" not in str(refused.value)
    assert list(Path("gate").glob("verdict*")) == []


def test_mending_sets_aside_only_what_is_damaged(monkeypatch):
    monkeypatch.setattr(dvc, "asked", lambda *_: "")
    places = []
    for content in (b"an old photo", b"weights"):
        name = hashlib.md5(content).hexdigest()
        places.append(Path(".dvc/cache/files/md5", name[:2], name[2:]))
        places[-1].parent.mkdir(parents=True)
        places[-1].write_bytes(content)
    places[1].write_bytes(b"wei")
    Path("dvc.lock").touch()
    assert "Moved to .fitgap/damaged: dvc.lock, " in mend()
    assert [path.exists() for path in (*places, Path("dvc.lock"))] == [True, False, False]
    assert {path.read_bytes() for path in Path(".fitgap/damaged").iterdir()} == {b"", b"wei"}
    shutil.copy(REPOSITORY / "dvc.lock", "dvc.lock")
    assert mend().startswith("DVC's files are sound")


def test_no_message_advises_what_destroys_data_or_a_champion():
    harmful = re.compile(r"(?i)dvc gc|delete \.dvc|remove (its|the) alias")
    files = (REPOSITORY / "pipeline").rglob("*.py")
    assert [path.name for path in files if harmful.search(path.read_text())] == []
    assert "Run dvc repro" in str(DamagedFileError(Path("models/a")))
