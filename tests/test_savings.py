"""Each way of saving time gives what the slow way would."""

import copy
import io
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import fitgap
from fitgap.data import images, sources
from fitgap.gate.gate import gate
from fitgap.learning.networks import build_network
from fitgap.learning.small_convnets import convnet_scores
from fitgap.results import StudyResults
from fitgap.settings.params import Data
from fitgap.settings.reading import load_params
from fitgap.settings.recipe import Recipe
from projects import run_stages
from support import fashion, read, save, scene, write_folder


@pytest.mark.parametrize(
    ("keys", "shape"),
    [
        ({}, (1, 12, 8)),
        ({"batch_norm": True}, (3, 8, 8)),
        ({}, (3, 7, 10)),
        ({"pooling": "average"}, (1, 8, 8)),
    ],
)
def test_a_small_convnets_scores_and_gradients_are_pytorchs(keys, shape):
    usual = build_network(Recipe(model="convnet", channels=[4, 6], **keys), shape, 3, 0).double()
    quick, batch = copy.deepcopy(usual), torch.randn(5, *shape, dtype=torch.double)
    # A plain background, on which a window's four values tie.
    batch[:, :, :6] = 0.5
    scores = usual(batch), convnet_scores(quick, batch)
    torch.testing.assert_close(*scores)
    for one in scores:
        one.square().sum().backward()
    for one, other in zip(usual.parameters(), quick.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad)
    with torch.no_grad():
        torch.testing.assert_close(usual.eval()(batch), convnet_scores(quick.eval(), batch))


def test_unchanged_files_are_not_read_again_and_a_disguised_change_is_noticed(monkeypatch):
    for seed in range(4):
        save(scene(seed, 8), f"photos/{seed % 2}/{seed}.bmp")
    time.sleep(0.1)
    first = sources.fingerprint(data := Data(source="photos"))
    assert first == read("photos").fingerprint
    with monkeypatch.context() as unread:
        unread.setattr(images, "content_of", None)
        assert sources.fingerprint(data) == first

    before = (path := Path("photos/0/0.bmp")).stat()
    scene(9, 8).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(0.1)
    assert path.stat().st_size == before.st_size
    assert first != sources.fingerprint(data) == read("photos").fingerprint


def test_only_new_photos_are_decoded_and_the_data_are_the_same(monkeypatch):
    for seed in range(5):
        save(scene(seed, 160), f"photos/{seed % 2}/{seed}.bmp")
        if seed == 3:
            read("photos", resize="pad")
    decoded, plain = [], images.read
    monkeypatch.setattr(images, "read", lambda *given: decoded.append(1) or plain(*given))
    # Looking for masks reads no file here, since no name suggests one.
    kept = read("photos", resize="pad")
    assert len(decoded) == 1
    monkeypatch.setenv("FITGAP_FRESH", "1")
    fresh = read("photos", resize="pad")
    assert (len(decoded), kept.digest) == (6, fresh.digest)
    assert np.array_equal(kept.thumbnails, fresh.thumbnails)
    assert np.array_equal(kept.originals, fresh.originals)


def test_a_large_jpeg_is_decoded_small_upright_and_with_one_identity_at_any_size():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    for seed in range(2):
        photo = scene(seed, 200).resize((2403, 1700)).convert("RGB")
        save(photo, f"photos/{seed}/a.jpg", exif=exif)
    small, large = (read("photos", image_size=side) for side in (64, 400))
    assert np.array_equal(small.identities, large.identities)
    assert small.originals[:, :2].tolist() == [[2403, 1700]] * 2
    content = Path("photos", small.names[0]).read_bytes()
    assert images.read(content, 64).shape == (301, 213, 1)
    whole = images.prepare(images.read(content), small.inputs.shape[1:], small.preparation)
    # An eighth of 2,403 rounds up, which moves the picture by a fraction of a pixel.
    assert abs(whole - small.inputs[0].astype(float)).mean() < 255 / 200
    scene(0, 200).save(ordinary := io.BytesIO(), "JPEG")
    assert images.read(ordinary.getvalue(), 8).shape == (200, 200, 1)


@pytest.mark.slow
def test_a_champion_from_before_jpegs_were_reduced_still_has_its_images_left_out(monkeypatch):
    for path in list(
        write_folder(fashion(train=150, test=30, size=28), Path("photos")).rglob("*.png")
    ):
        Image.open(path).resize((128, 128)).save(path.with_suffix(".jpg"))
        path.unlink()
    sections = {"data": {"source": "photos", "image_size": 8}, "studies": {"a": {}}}
    run_stages(**sections)
    assert gate(load_params(), "a", 1, False, False).outcome == "promoted"

    monkeypatch.setattr(images, "LARGE_JPEG", 128**2)
    run_stages(tracked=False, **sections)
    verdict = gate(load_params(), "a", 1, False, True)
    assert (verdict.vanished, verdict.left_out > 10) == (0, True)
    stored = StudyResults.load(Path("models/a"))
    assert stored.jpeg_side == 8
    said = fitgap.load("models/a").predict(sorted(Path("photos/test").rglob("*.jpg")))
    trained = stored.delivered.predictions("test")["confidence"]
    assert sorted(said.probability) == pytest.approx(sorted(trained), abs=1e-4)


@pytest.mark.slow
def test_a_stage_trains_without_the_libraries_that_it_never_uses():
    code = """if True:
        import os, sys, torch
        from fitgap.project.imports import import_lightning_lightly
        import_lightning_lightly()
        from fitgap.learning.batches import Examples
        from fitgap.learning.fit import fit
        from fitgap.settings.recipe import Recipe
        sides = {"train": Examples(torch.eye(4), torch.arange(4) % 2)}
        for optimizer in ("sgd", "adamw"):
            fit([Recipe(model="mlp", optimizer=optimizer, epochs=1)], sides, 2)
        print(*sys.modules, *os.environ)
    """
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    unwanted = {"torchmetrics", "torch._dynamo", "scipy", "PYTORCH_NVML_BASED_CUDA_CHECK"}
    assert unwanted.isdisjoint(loaded)
