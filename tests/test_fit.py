"""`fitgap fit`: the project that suits the images, and the command from end to end."""

import json
import os
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fitgap
from fitgap.commands import fit, ladder, pace
from fitgap.commands.pace import Pace
from fitgap.commands.survey import Survey
from fitgap.config.parsing import load_params
from fitgap.errors import UserError
from projects import Project
from support import fashion, save, scene, write_folder


def photos(counts, side=500, test=False):
    return Survey(sum(counts), list(counts), test, test, side)


def test_sizes_and_studies_follow_the_images_and_not_the_machines_speed():
    for speed in (Pace(0.002), Pace(0.2)):
        few, many = (ladder.choose(photos([count] * 4), speed, None) for count in (100, 5000))
        assert (few.encoder_size, few.nested, few.fine_tunes) == (224, True, False)
        assert (many.encoder_size, many.folds, many.balanced) == (112, None, False)
    assert ladder.choose(photos([900, 60, 50]), Pace(), None).balanced
    assert not ladder.choose(photos([100, 100], test=True), Pace(), None).nested
    tiny = ladder.choose(photos([100, 100], side=28), Pace(), None)
    assert (tiny.image_size, tiny.encoder_size) == (28, 112)
    assert ladder.choose(photos([5000] * 4), Pace(0.0002, has_gpu=True), None).fine_tunes


def test_few_groups_get_no_more_folds_than_they_can_fill():
    chosen = ladder.choose(Survey(9000, [4500, 4500], False, False, 500, groups=4), Pace(), None)
    assert (chosen.folds, chosen.nested) == (4, True)


def test_a_larger_budget_buys_more_and_is_kept():
    chosen = [ladder.choose(photos([1000] * 4), Pace(), at) for at in (0.1, 3, 8, 15, 120)]
    assert [one.seconds for one in chosen] == sorted({one.seconds for one in chosen})
    assert all(one.seconds <= 60 * at for one, at in zip(chosen[1:], (3, 8, 15, 120), strict=True))
    assert chosen[0].encoder_size
    assert chosen[-1].fine_tunes


@pytest.mark.parametrize("speed", [Pace(), Pace(0.0002, True), Pace(failure="No network.")])
def test_the_project_excludes_masks_and_suits_uneven_classes(speed, monkeypatch, capsys):
    monkeypatch.setattr(pace, "measure", lambda: speed)
    monkeypatch.setattr(fit, "_reproduce", lambda _: None)
    for seed in range(40):
        stem = f"my: 'photos'/{'rare' if seed < 5 else 'usual'}/{seed}"
        save(scene(seed), f"{stem}.jpg")
        save(255 * (np.asarray(scene(seed)) > 120).astype(np.uint8), f"{stem}.png")
    folder = fit.fit_project("my: 'photos'", lines=["resize: pad"])
    params = load_params(folder / "params.yaml")
    assert (params.data.exclude, params.data.resize, params.deliver) == (("*.png",), "pad", "best")
    assert params.data.positive == "rare"
    wanted = ["pixels", "convnet", "encoder", "fine-tuned"][
        : 3 + speed.has_gpu - bool(speed.failure)
    ]
    assert list(params.studies) == wanted
    assert all(
        one.protocol.calibrate and one.protocol.folds and one.protocol.metric == "balanced_error"
        for one in params.studies.values()
    )
    assert params.studies["convnet" if speed.failure else "encoder"].protocol.cures
    assert speed.failure in capsys.readouterr().err
    with pytest.raises(UserError, match="is a project for"):
        fit.fit_project("mnist", folder)


@pytest.mark.slow
def test_with_no_network_fit_goes_on_and_a_second_run_keeps_edits_and_trials(tmp_path, monkeypatch):
    write_folder(fashion(train=240, test=60, size=16), Path("photos"))
    Path("photos/validation").mkdir()
    for path in sorted(Path("photos/train").glob("*/*"))[::4]:
        (folder := Path("photos/validation", path.parent.name)).mkdir(exist_ok=True)
        path.rename(folder / path.name)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        offline = {"HF_ENDPOINT": f"http://127.0.0.1:{unused.getsockname()[1]}"}
        offline |= {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_CACHE": str(tmp_path / "hub")}
        done = subprocess.run(
            ["fitgap", "fit", "photos"], env=os.environ | offline, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    assert f"The weights of {pace.ENCODER} could not be loaded" in done.stderr
    project = Project(Path("photos-study"))
    summary = json.loads((project.root / "reports/summary.json").read_text())
    assert f"Claim {summary['error']:.1%} test error" in done.stdout
    assert "cd photos-study && fitgap predict" in done.stdout.splitlines()[-1]

    before = project.files("models/convnet")
    project.edit("params.yaml", "[0.01, 0.1, 1, 10]", "[0.01, 0.1, 1, 10, 100]")
    found = fitgap.fit("photos")
    assert (found.study, found.metrics["claimed_error"]) == (summary["study"], summary["error"])
    assert 100 in set(found.trials.weight_decay)
    assert project.files("models/convnet") == before
    assert len(found.model.predict(sorted(Path("photos/test").glob("*/*")))) == 60
