"""Pixels of more than 8 bits, and the preprocessing that travels with a model."""

import io
from pathlib import Path

import imagecodecs
import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

from fitgap.commands.gate import gate
from fitgap.config.parsing import load_params
from fitgap.serving.predict import predict
from projects import run_stages
from support import fashion, read

SMALL = fashion(train=90, test=0, size=16)
DEEP = {
    "12-bit.tif": lambda pixels: (900 + 2 * pixels).astype(np.uint16),
    "12-bit.png": lambda pixels: (16 * pixels).astype(np.uint16),
    "signed.tif": lambda pixels: (8 * pixels - 1024).astype(np.int16),
    "signed bytes.tif": lambda pixels: (pixels - 128).astype(np.int8),
    "float.tif": lambda pixels: (5 * pixels - 400).astype(np.float32),
    "double.tif": lambda pixels: pixels * 1e-9,
    "colour.tif": lambda pixels: np.dstack([900 + 2 * pixels] * 3).astype(np.uint16),
    "colour.png": lambda pixels: np.dstack([900 + 2 * pixels] * 3).astype(np.uint16),
}


def write_scans(kind, dataset=SMALL):
    for row, pixels in enumerate(dataset.inputs[..., 0].astype(int)):
        path = Path("scans", dataset.classes[dataset.labels[row]], f"{row:03} {kind}")
        path.parent.mkdir(parents=True, exist_ok=True)
        imwrite = tifffile.imwrite if kind.endswith("tif") else imagecodecs.imwrite
        imwrite(path, DEEP[kind](pixels))


def inputs_in_file_order(dataset):
    return dataset.inputs[np.argsort([Path(name).name for name in dataset.names])]


@pytest.mark.parametrize("kind", DEEP)
def test_deep_pixels_keep_their_detail_on_one_scale(kind):
    write_scans(kind)
    dataset = read("scans")
    # One straight line leads from every original value to its byte.
    assert np.corrcoef(inputs_in_file_order(dataset).ravel(), SMALL.inputs.ravel())[0, 1] > 0.9999
    assert len(np.unique(dataset.inputs)) > 150
    assert "90 images with more than 8 bits" in dataset.notes[0]


def test_a_few_odd_images_cost_the_others_neither_their_detail_nor_their_identity():
    write_scans("12-bit.tif")
    before = read("scans")
    for number, value in enumerate((0, 9000, 65535)):
        odd = np.full((16, 16), 1000, np.uint16)
        odd[:4] = value
        tifffile.imwrite(f"scans/shirt/odd {number}.tif", odd)
    after = read("scans")
    usual, odd = np.split(inputs_in_file_order(after), [90])
    assert np.corrcoef(usual.ravel(), SMALL.inputs.ravel())[0, 1] > 0.999
    assert odd[0, 0, 0] < usual.min() < usual.max() < odd[1, 0, 0] < odd[2, 0, 0]
    assert set(before.identities) < set(after.identities)
    assert after.cautions == []
    clipped = read("scans", pixel_range=[900, 1400])
    assert "set it to [0, 65535]" in clipped.cautions[0].text


def test_the_report_says_what_cropping_loses():
    write_scans("12-bit.png")
    for path in Path("scans").glob("*/*"):
        Image.open(path).resize((16, 64 + len(path.parent.name))).save(path)
    run_stages(tracked=False, data={"source": "scans", "resize": "crop"}, studies={"a": {}})
    page = Path("reports/README.md").read_text()
    top_of_page = page.partition("\n## Does it overfit")[0]
    assert "Cropping cuts into 90 of 90 images. It removes 77." in top_of_page
    assert "is read as black and" in page
    assert read("scans").cautions == []


@pytest.mark.slow
@pytest.mark.parametrize("resize", ["stretch", "pad"])
def test_the_preprocessing_travels_into_predict_mlflow_and_the_gate(resize):
    write_scans("float.tif", fashion(train=300, test=0, size=16))
    for path in Path("scans").glob("*/*"):
        tifffile.imwrite(path, np.pad(tifffile.imread(path), ((32, 0), (0, 0)), "edge"))
    data = {"source": "scans", "resize": resize, "image_size": 18}
    project = run_stages(data=data, studies={"a": {"weight_decay": 0.1}})
    first = gate(load_params(), "a", margin=1)
    assert first.test.candidate == pytest.approx(project.metrics()["a"]["claimed_error"])

    mistakes = pd.read_csv("reports/mistakes.csv")
    files = [Path("scans", name) for name in mistakes.image]
    out = io.StringIO()
    predict(Path("models/a"), files, out)
    champion = project.client.get_model_version_by_alias("fitgap-a", "champion")
    served = mlflow.pyfunc.load_model(champion.source).predict(
        [file.read_bytes() for file in files]
    )
    for predictions in (pd.read_csv(io.StringIO(out.getvalue())), served):
        assert list(predictions.probability) == pytest.approx(list(mistakes.probability), abs=1e-4)

    run_stages(data=data | {"resize": "crop", "pixel_range": [-9999, 9999]}, studies={"a": {}})
    assert gate(load_params(), "a", margin=1, dry_run=True).test.rival == first.test.candidate
