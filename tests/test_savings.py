"""Each way of saving time gives what the slow way would."""

import io
import os
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import fitgap
from fitgap.commands.gate import gate
from fitgap.config.params import DataConfig
from fitgap.config.parsing import load_params
from fitgap.data import images, sources
from fitgap.results import StudyResults
from projects import run_stages
from support import fashion, read, save, scene, write_folder


def test_unchanged_files_are_not_read_again_and_a_disguised_change_is_noticed(monkeypatch):
    for seed in range(4):
        save(scene(seed, 8), f"photos/{seed % 2}/{seed}.bmp")
    time.sleep(0.1)
    first = sources.fingerprint(data := DataConfig(source="photos"))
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
