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
from projects import run_stages
from servers import free_port, listening
from support import fashion, generated, train, write_folder

OWN_CODE = """\
from torch import nn
from scipy import special

def build(shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(shape[0], outputs))

def row_means(images):
    return images.mean(axis=(2, 3))
"""
STUDIES = {
    "convnet": {"model": "convnet", "channels": [4], "batch_norm": True, "epochs": 3},
    "hinge": {"loss": "squared_hinge", "features": "hog", "refit": True},
    "own": {"model": "served_code:build", "features": "served_code:row_means", "epochs": 3},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("serving")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        folder = write_folder(fashion(train=60, test=12, size=28), Path("photos"))
        for number, path in enumerate(sorted(folder.rglob("*.png"))):
            stretched = Image.open(path).resize((30 + number % 9, 33))
            (stretched if number % 2 else stretched.convert("RGB")).save(path)
        for side in ("train", "test"):
            (folder / side / "shirt").rename(folder / side / "=été")
        Path("served_code.py").write_text(OWN_CODE)
        project = run_stages(data={"source": "photos", "image_size": 12}, studies=STUDIES)
        # What was trained must not change with the file.
        Path("served_code.py").write_text("raise RuntimeError")
    return project


def stored(project, study):
    """The test images' files, and the label and confidence that training gave each."""
    dataset = Dataset.load(project.root / "data/decoded")
    test = StudyResults.load(project.root / "models" / study).delivered.predictions("test")
    files = [project.root / "photos" / dataset.names[row] for row in test["row"]]
    return files, [dataset.classes[at] for at in test["predicted"]], test["confidence"]


def model_folder(project, study):
    tags = {"fitgap.study": study, "fitgap.kind": "summary"}
    (run,) = (run for run in project.runs() if tags.items() <= run.data.tags.items())
    return Path(run.info.artifact_uri.removeprefix("file://"), "model")


@pytest.mark.parametrize("study", STUDIES)
def test_predict_and_the_loaded_model_agree_with_training(trained, study):
    files, labels, confidences = stored(trained, study)
    predict(trained.root / "models" / study, files, out := io.StringIO())
    printed = pd.read_csv(io.StringIO(out.getvalue()))
    model = mlflow.pyfunc.load_model(str(model_folder(trained, study)))
    loaded = model.predict([file.read_bytes() for file in files])

    measure = "score" if study == "hinge" else "probability"
    assert list(printed) == ["path", "label", measure]
    assert list(loaded) == model.metadata.get_output_schema().input_names()
    assert list(printed.label) == [label.replace("=", "'=") for label in labels]
    assert list(loaded.label) == labels
    assert model.predict([base64.encodebytes(file.read_bytes()) for file in files]).equals(loaded)
    assert model.predict([np.asarray(Image.open(file)) for file in files]).equals(loaded)
    assert model.predict(np.asarray(Image.open(files[0]))).label.tolist() == labels[:1]
    assert list(printed[measure]) == pytest.approx(list(loaded[measure]), abs=1e-5)
    by_class = np.sort(loaded.filter(like=f"{measure}_"))
    sure = by_class[:, -1] - by_class[:, -2] if study == "hinge" else by_class[:, -1]
    assert sure == pytest.approx(confidences, abs=1e-4)


def test_the_model_holds_no_pickle_and_refuses_what_is_no_image(trained):
    folder = model_folder(trained, "own")
    # Python may leave its bytecode beside a model that another test has loaded.
    endings = {path.suffix for path in folder.rglob("*.*") if path.parent.name != "__pycache__"}
    assert endings == {".csv", ".json", ".py", ".safetensors", ".txt", ".yaml", ".zip"}
    assert "\nscipy==" in (folder / "requirements.txt").read_text()
    with pytest.raises(MlflowException, match="Input 0, counted from 0, is not an image"):
        mlflow.pyfunc.load_model(str(folder)).predict([b"text"])


def test_unreadable_files_are_named_after_the_others_are_predicted(trained):
    Path("broken.png").write_text("")
    paths, out = [Path("broken.png"), trained.root / "photos/test"], io.StringIO()
    with pytest.raises(UserError, match=r"broken\.png: is not an image"):
        predict(trained.root / "models/convnet", paths, out)
    assert len(out.getvalue().splitlines()) == 1 + 12


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_a_model_of_points_with_one_output_predicts_as_it_did(loss):
    dataset = generated("gaussians", 100)
    study = train(dataset, loss=loss, dimensions=3, epochs=2).stored
    test = study.delivered.predictions("test")
    answers, by_class = Classifier(study).predict(dataset.inputs[test["row"]])
    assert answers.tolist() == test["predicted"].tolist()
    assert by_class.max(1) == pytest.approx(test["confidence"], abs=1e-5)


@pytest.mark.slow
def test_the_command_and_a_real_server_agree_with_training(trained):
    files, labels, confidences = stored(trained, "convnet")
    printed = trained.run("fitgap", "predict", "photos/test").stdout
    by_path = {trained.root / row["path"]: row for row in csv.DictReader(io.StringIO(printed))}
    assert [float(by_path[file]["probability"]) for file in files] == pytest.approx(
        confidences, 1e-4
    )

    port, encoded = free_port(), [base64.b64encode(file.read_bytes()).decode() for file in files]
    command = ["mlflow", "models", "serve", "--model-uri", model_folder(trained, "convnet")]
    with listening([*command, "--env-manager", "local", "-h", "127.0.0.1", "-p", str(port)], port):
        address = f"http://127.0.0.1:{port}/invocations"
        for body in ({"inputs": encoded}, {"dataframe_records": [{"image": at} for at in encoded]}):
            answer = requests.post(address, json=body, timeout=60)
            assert answer.ok, answer.text
            served = pd.DataFrame(answer.json()["predictions"])
            assert list(served.label) == labels
            assert list(served.probability) == pytest.approx(confidences, abs=1e-4)
        assert requests.post(address, json={"inputs": ["dGV4dA=="]}, timeout=60).status_code == 400


@pytest.mark.slow
def test_the_model_loads_where_fitgap_is_not_installed(trained):
    files, labels, _ = stored(trained, "own")
    code = """if True:
        import json, pathlib, sys
        sys.path = [path for path in sys.path if not pathlib.Path(path, "fitgap").exists()]
        import mlflow.pyfunc
        model = mlflow.pyfunc.load_model(sys.argv[1])
        said = model.predict([pathlib.Path(name).read_bytes() for name in sys.argv[2:]])
        print(json.dumps([sys.modules["fitgap"].__file__, list(said.label)]))
    """
    command = [sys.executable, "-c", code, model_folder(trained, "own"), *files]
    origin, said = json.loads(subprocess.check_output(command))
    assert ("fitgap.zip" in origin, said) == (True, labels)


def test_loading_a_model_reads_no_other_trial():
    stored = train(fashion(), sweep={"weight_decay": [0.01, 100]}).stored
    (other,) = (one for one in stored.results if one is not stored.delivered)
    (other.folder / "weights.safetensors").unlink()
    assert Classifier.load(other.folder.parent).recipe == stored.delivered.recipe
