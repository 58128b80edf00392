"""`predict`, the loaded model and the served model, against the predictions stored at training."""

import base64
import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import requests
from mlflow.exceptions import MlflowException
from PIL import Image

from fitgap.data.dataset import Dataset
from fitgap.errors import UserError
from fitgap.results import StudyResults
from fitgap.serving.classifier import Classifier
from fitgap.serving.predict import predict
from fitgap.serving.requests import answer
from projects import run_stages
from servers import free_port, run_server
from support import fashion, generated, train, write_folder

USER_CODE = """\
from torch import nn
from scipy import special

def build(shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(shape[0], outputs))

def row_means(images):
    return images.mean(axis=(2, 3))
"""
PREDICT_WITHOUT_FITGAP = """
import json, pathlib, sys
sys.path = [path for path in sys.path if not pathlib.Path(path, "fitgap").exists()]
import mlflow.pyfunc
model = mlflow.pyfunc.load_model(sys.argv[1])
table = model.predict([pathlib.Path(name).read_bytes() for name in sys.argv[2:]])
print(json.dumps([sys.modules["fitgap"].__file__, list(table.label)]))
"""
STUDIES = {
    "convnet": {"model": "convnet", "channels": [4], "batch_norm": True, "epochs": 3},
    "hinge": {"loss": "squared_hinge", "features": "hog", "refit": True},
    "user": {"model": "served_code:build", "features": "served_code:row_means", "epochs": 3},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A project on files of mixed sizes and modes, with a class named like a formula."""
    root = tmp_path_factory.mktemp("serving")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        folder = write_folder(fashion(train=60, test=12, size=28), Path("photos"))
        for number, path in enumerate(sorted(folder.rglob("*.png"))):
            mode = "L" if number % 2 else "RGB"
            Image.open(path).resize((30 + number % 9, 33)).convert(mode).save(path)
        for split in ("train", "test"):
            (folder / split / "shirt").rename(folder / split / "=été")
        Path("served_code.py").write_text(USER_CODE)
        project = run_stages(data={"source": "photos", "image_size": 12}, studies=STUDIES)
        # A model must run the copy of the code that was stored with it.
        Path("served_code.py").write_text("raise RuntimeError")
    return project


def stored_predictions(project, study):
    """Returns the test images' files, and the label and confidence that training gave each."""
    dataset = Dataset.load(project.root / "data/decoded")
    test = StudyResults.load(project.root / "models" / study).delivered.predictions("test")
    files = [project.root / "photos" / dataset.names[row] for row in test["row"]]
    return files, [dataset.classes[number] for number in test["predicted"]], test["confidence"]


def model_folder(project, study):
    tags = {"fitgap.study": study, "fitgap.kind": "summary"}
    (run,) = (run for run in project.runs() if tags.items() <= run.data.tags.items())
    return Path(run.info.artifact_uri.removeprefix("file://"), "model")


@pytest.mark.parametrize("study", STUDIES)
def test_predict_and_the_loaded_model_agree_with_training(trained, study):
    files, labels, confidences = stored_predictions(trained, study)
    out = io.StringIO()
    predict(trained.root / "models" / study, files, out)
    printed = pd.read_csv(io.StringIO(out.getvalue()))
    model = mlflow.pyfunc.load_model(str(model_folder(trained, study)))
    loaded = model.predict([file.read_bytes() for file in files])

    column = "score" if study == "hinge" else "probability"
    assert list(printed) == ["path", "label", column, "unknown"]
    assert list(loaded) == model.metadata.get_output_schema().input_names()
    assert list(printed.label) == [label.replace("=", "'=") for label in labels]
    assert list(loaded.label) == labels
    assert list(loaded.unknown) == list(printed.unknown)
    assert list(model.predict([np.full((30, 30), 255, np.uint8)]).unknown) == [True]
    assert model.predict([base64.encodebytes(file.read_bytes()) for file in files]).equals(loaded)
    assert model.predict([np.asarray(Image.open(file)) for file in files]).equals(loaded)
    assert model.predict(np.asarray(Image.open(files[0]))).label.tolist() == labels[:1]
    assert list(printed[column]) == pytest.approx(list(loaded[column]), abs=1e-5)
    by_class = np.sort(loaded.filter(like=f"{column}_"))
    confidence = by_class[:, -1] - by_class[:, -2] if study == "hinge" else by_class[:, -1]
    assert confidence == pytest.approx(confidences, abs=1e-4)


def test_the_model_holds_no_pickle_and_refuses_what_is_no_image(trained):
    folder = model_folder(trained, "user")
    # Python may leave its bytecode beside a model that another test has loaded.
    suffixes = {path.suffix for path in folder.rglob("*.*") if path.parent.name != "__pycache__"}
    assert suffixes == {".csv", ".json", ".py", ".safetensors", ".txt", ".yaml", ".zip"}
    assert "\nscipy==" in (folder / "requirements.txt").read_text()
    with pytest.raises(MlflowException, match="Input 0, counted from 0, is not an image"):
        mlflow.pyfunc.load_model(str(folder)).predict([b"text"])


def test_a_request_never_opens_a_path(trained):
    files, _, _ = stored_predictions(trained, "convnet")
    classifier, path = Classifier.load(trained.root / "models/convnet"), files[0]
    for item in (path, str(path), bytes(path)):
        for request in (item, [item], [[item]], {"image": [item]}, pd.DataFrame({"image": [item]})):
            with pytest.raises(UserError, match="Send an image file's bytes"):
                answer(classifier, request)


def test_unreadable_files_are_named_after_the_others_are_predicted(trained):
    Path("broken.png").write_text("")
    paths, out = [Path("broken.png"), trained.root / "photos/test"], io.StringIO()
    with pytest.raises(UserError, match=r"broken\.png: is not an image"):
        predict(trained.root / "models/convnet", paths, out)
    assert len(out.getvalue().splitlines()) == 1 + 12


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_a_model_of_points_with_one_output_agrees_with_training(loss):
    dataset = generated("gaussians", 100)
    study = train(dataset, loss=loss, dimensions=3, epochs=2).stored
    test = study.delivered.predictions("test")
    predicted, by_class = Classifier(study).predict(dataset.inputs[test["row"]])
    assert predicted.tolist() == test["predicted"].tolist()
    assert by_class.max(1) == pytest.approx(test["confidence"], abs=1e-5)


@pytest.mark.slow
def test_the_command_and_a_real_server_agree_with_training(trained):
    files, labels, confidences = stored_predictions(trained, "convnet")
    printed = trained.run("fitgap", "predict", "photos/test").stdout
    by_path = {trained.root / row["path"]: row for row in csv.DictReader(io.StringIO(printed))}
    assert [float(by_path[file]["probability"]) for file in files] == pytest.approx(
        confidences, 1e-4
    )

    port, encoded = free_port(), [base64.b64encode(file.read_bytes()).decode() for file in files]
    command = ["mlflow", "models", "serve", "--model-uri", model_folder(trained, "convnet")]
    with run_server([*command, "--env-manager", "local", "-h", "127.0.0.1", "-p", str(port)], port):
        address = f"http://127.0.0.1:{port}/invocations"
        for body in (
            {"inputs": encoded},
            {"dataframe_records": [{"image": image} for image in encoded]},
        ):
            response = requests.post(address, json=body, timeout=60)
            assert response.ok, response.text
            served = pd.DataFrame(response.json()["predictions"])
            assert list(served.label) == labels
            assert list(served.unknown) == [by_path[file]["unknown"] == "true" for file in files]
            assert list(served.probability) == pytest.approx(confidences, abs=1e-4)
        assert requests.post(address, json={"inputs": ["dGV4dA=="]}, timeout=60).status_code == 400


@pytest.mark.slow
def test_the_model_loads_where_fitgap_is_not_installed(trained):
    files, labels, _ = stored_predictions(trained, "user")
    command = [sys.executable, "-c", PREDICT_WITHOUT_FITGAP, model_folder(trained, "user"), *files]
    origin, predicted = json.loads(subprocess.check_output(command))
    assert "fitgap.zip" in origin
    assert predicted == labels


def test_loading_a_model_reads_no_other_trial():
    stored = train(fashion(), sweep={"weight_decay": [0.01, 100]}).stored
    (other,) = (result for result in stored.results if result is not stored.delivered)
    (other.folder / "weights.safetensors").unlink()
    assert Classifier.load(other.folder.parent).recipe == stored.delivered.recipe
