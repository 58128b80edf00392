"""HOG, encoder features, and networks and features from the user's own code."""

import sys
from pathlib import Path

import numpy as np
import pytest
import skimage.feature
import timm
import torch
from PIL import Image

from fitgap.config.recipe import Recipe
from fitgap.config.user_code import behaviour_digests
from fitgap.errors import UserError
from fitgap.models.features import build_extractor
from fitgap.models.pretrained import check_encoder
from support import fashion, generated, train, trials

NETWORK = """
from torch import nn
from sizes import HIDDEN

def build(shape, outputs):
    layers = nn.Flatten(), nn.LazyLinear(HIDDEN), nn.Dropout(0.5), nn.Linear(HIDDEN, outputs)
    return nn.Sequential(*layers)
"""


@pytest.fixture(autouse=True)
def forget_user_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("mine", "sizes"):
        sys.modules.pop(name, None)


def extract(features, images):
    return build_extractor(Recipe(features=features), "cpu")(images)


@pytest.mark.parametrize(("shape", "cell"), [((28, 28, 1), 4), ((45, 66, 3), 6), ((8, 9, 3), 4)])
def test_hog_matches_scikit_image(shape, cell):
    height, width, channels = shape
    grey = fashion(size=66).inputs[:6, :height, :width]
    # Each channel shows another garment, and the first image is flat.
    images = np.concatenate([np.roll(grey, shift, 0) for shift in range(channels)], 3)
    images[0] = 7
    expected = [
        skimage.feature.hog(image, 9, (cell, cell), (2, 2), channel_axis=-1) for image in images
    ]
    assert extract("hog", images) == pytest.approx(np.array(expected), abs=1e-6)


def test_hog_refuses_images_too_small_for_a_block():
    with pytest.raises(UserError, match="at least 8 pixels"):
        extract("hog", fashion(size=7).inputs)


def test_the_users_network_trains_in_a_stack_as_it_would_alone():
    Path("mine.py").write_text(NETWORK)
    Path("sizes.py").write_text("HIDDEN = 5")
    _, stacked = trials(fashion(), model="mine:build", epochs=4, sweep={"weight_decay": [0, 0.01]})
    (alone,) = trials(fashion(), model="mine:build", epochs=4, weight_decay=0.01)
    assert stacked.parameters == 65 * 5 + 6 * 3
    assert stacked.digest == alone.digest
    assert stacked.measure("test_error") < 0.5


def test_the_users_network_may_flatten_with_view():
    Path("mine.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self, shape, outputs):\n"
        "        super().__init__()\n"
        "        self.conv, self.head = nn.Conv2d(1, 2, 3), nn.Linear(72, outputs)\n"
        "    def forward(self, x):\n"
        "        return self.head(self.conv(x).view(len(x), -1))\n"
    )
    assert train(fashion(), model="mine:Net", epochs=4).test_error.value < 0.5


def test_editing_the_users_file_or_one_it_imports_changes_the_fingerprint():
    def fingerprint(network, sizes):
        Path("mine.py").write_bytes(network.encode())
        Path("sizes.py").write_text(sizes)
        return behaviour_digests([Recipe(model="mine:build")])["mine:build"]

    first = fingerprint(NETWORK, "HIDDEN = 5")
    assert fingerprint(NETWORK.replace("\n", "\r\n"), "HIDDEN = 5") == first
    assert fingerprint(NETWORK.replace("0.5", "0.4"), "HIDDEN = 5") != first
    assert fingerprint(NETWORK, "HIDDEN = 6") != first


def test_the_users_features_are_computed_once_per_study_and_solve_xor():
    Path("mine.py").write_text(
        "seen = []\n"
        "def product(points):\n"
        "    seen.extend(points.tolist())\n"
        "    return points.prod(1)\n"
    )
    dataset = generated("xor", 300)
    analysis = train(
        dataset, features="mine:product", folds=3, sweep={"weight_decay": [1e-4, 1e-3]}
    )
    seen = [tuple(point) for point in sys.modules["mine"].seen]
    assert {seen.count(tuple(point)) for point in dataset.inputs.tolist()} == {1}
    assert analysis.test_error.value < 0.05


@pytest.mark.parametrize(
    ("key", "code", "message"),
    [
        ("model", "def other(): pass", "mine has no function named f"),
        ("model", "def f(:", r"mine\.py, line 1"),
        ("model", "import absent", "importing mine failed"),
        ("model", "def f(): pass", "is called with the input's shape .* raised TypeError"),
        ("model", "import torch\ndef f(s, o): return torch.nn.Flatten()", r"shape \(2, 64\)"),
        ("features", "def f(images): return images[0]", "must give one row each"),
        ("features", "def f(images): return images * float('nan')", "gave NaN"),
    ],
)
def test_a_fault_in_the_users_code_is_explained(key, code, message):
    Path("mine.py").write_text(code)
    with pytest.raises(UserError, match=message):
        train(fashion(), **{key: "mine:f"})


def test_hog_finds_the_orientation_of_stripes_at_any_contrast():
    stripes = np.tile(np.array([0, 0, 200, 200], np.uint8), (16, 4))[..., None]
    images = np.stack([stripes, stripes // 4, stripes.transpose(1, 0, 2)])
    vertical, faint, horizontal = extract("hog", images)
    assert faint == pytest.approx(vertical, abs=1e-4)
    assert [row.reshape(-1, 9).sum(0).argmax() for row in (vertical, horizontal)] == [0, 4]


def test_a_misspelt_encoder_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean resnet18"):
        check_encoder("resnt18.a1_in1k")


@pytest.mark.slow
@pytest.mark.usefixtures("encoder_weights")
def test_encoder_features_match_timms_preprocessing():
    images = fashion(size=28).inputs[:2]
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    config = timm.data.resolve_model_data_config(network)
    transform = timm.data.create_transform(**(config | {"crop_pct": 1}))
    batch = torch.stack(
        [transform(Image.fromarray(image[..., 0]).convert("RGB")) for image in images]
    )
    expected = network(batch).detach().numpy()
    features = extract("resnet18.a1_in1k", images)
    assert np.linalg.norm(features - expected) < 0.1 * np.linalg.norm(expected)
