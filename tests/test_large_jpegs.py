"""Large JPEGs, which are decoded at a reduced scale."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import fitgap
from fitgap.commands.gate import gate
from fitgap.config.parsing import load_params
from fitgap.data import images
from fitgap.results import StudyResults
from projects import run_stages
from support import fashion, read, save, scene, write_folder


def test_a_large_jpeg_is_decoded_small_upright_and_with_one_identity_at_any_size():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for seed in range(2):
        photo = scene(seed, 200).resize((2403, 1700)).convert("RGB")
        save(photo, f"photos/{seed}/a.jpg", exif=exif)
    small, large = (read("photos", image_size=size) for size in (64, 400))
    assert np.array_equal(small.identities, large.identities)
    assert small.file_info[:, :2].tolist() == [[2403, 1700]] * 2
    content = Path("photos", small.names[0]).read_bytes()
    assert images.read(content, 64).shape == (301, 213, 1)
    whole = images.prepare(images.read(content), small.inputs.shape[1:], small.preprocessing)
    # An eighth of 2,403 rounds up, which moves the picture by a fraction of a pixel.
    assert abs(whole - small.inputs[0].astype(float)).mean() < 255 / 200
    ordinary = io.BytesIO()
    scene(0, 200).save(ordinary, "JPEG")
    assert images.read(ordinary.getvalue(), 8).shape == (200, 200, 1)


@pytest.mark.slow
def test_a_champion_from_before_jpegs_were_reduced_still_has_its_images_left_out(monkeypatch):
    folder = write_folder(fashion(train=150, test=30, size=28), Path("photos"))
    for path in list(folder.rglob("*.png")):
        Image.open(path).resize((128, 128)).save(path.with_suffix(".jpg"))
        path.unlink()
    sections = {"data": {"source": "photos", "image_size": 8}, "studies": {"a": {}}}
    # That release stored no perceptual hashes.
    monkeypatch.setattr("fitgap.training.study.hash_images", lambda dataset: {})
    run_stages(**sections)
    assert gate(load_params(), "a", margin=1).outcome == "promoted"

    monkeypatch.setattr(images, "LARGE_JPEG", 128**2)
    run_stages(tracked=False, **sections)
    verdict = gate(load_params(), "a", margin=1, dry_run=True)
    assert (verdict.vanished, verdict.left_out > 10) == (0, True)
    stored = StudyResults.load(Path("models/a"))
    assert stored.jpeg_size == 8
    predictions = fitgap.load("models/a").predict(sorted(Path("photos/test").rglob("*.jpg")))
    trained = stored.delivered.predictions("test")["confidence"]
    assert sorted(predictions.probability) == pytest.approx(sorted(trained), abs=1e-4)
