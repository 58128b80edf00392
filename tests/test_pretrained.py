"""Encoders, their middle layers, and fine-tuning."""

import errno
import json
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import torch

from fitgap.config.parsing import parse_params
from fitgap.config.recipe import Recipe
from fitgap.errors import UserError
from fitgap.models import encoder, features, fine_tuning, pretrained
from fitgap.serving.classifier import Classifier
from fitgap.stages import source
from fitgap.training.augment import CHANGES
from projects import run_stages
from support import TINY_NETWORKS, fashion, save, scene, train, trials

DINO = "vit_small_patch14_dinov2.lvd142m"
pytestmark = pytest.mark.usefixtures("tiny_networks")


def tops():
    return fashion(train=120, test=40, size=32)


@pytest.mark.parametrize("name", TINY_NETWORKS)
def test_the_strongest_decay_leaves_the_probe_and_none_moves_away_from_it(name):
    keys = {"encoder_size": 32, "epochs": 3, "learning_rate": 1e-3, "fine_tune": 2}
    view = train(tops(), model=name, sweep={"weight_decay": [0, 100, 1e9]}, **keys)
    free, pulled, pinned = view.stored.results
    assert (
        free.measure("weight_norm") > pulled.measure("weight_norm") > pinned.measure("weight_norm")
    )
    assert free.measure("train_loss") < pinned.measure("train_loss")
    decays = {"weight_decay": [1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3]}
    probes = trials(tops(), features=name, encoder_size=32, sweep=decays)
    probe = min(probes, key=lambda one: one.measure("validation_loss"))
    assert pinned.scores("test") == pytest.approx(probe.scores("test"), abs=0.1)

    test = view.delivered.predictions("test")
    said = Classifier(view.stored).predict(tops().inputs[test["row"]])[1]
    assert said.max(1) == pytest.approx(test["confidence"], abs=1e-4)


@pytest.mark.parametrize(("augment", "passes"), [([], 1), (["crop", "turn"], 3)])
def test_a_stack_runs_the_frozen_blocks_once_and_each_learns_as_alone(augment, passes, monkeypatch):
    seen, forward = [], encoder.Feed.forward
    monkeypatch.setattr(
        encoder.Feed, "forward", lambda *both: seen.append(len(both[1])) or forward(*both)
    )
    keys = {"model": TINY_NETWORKS[0], "encoder_size": 32, "epochs": 2, "augment": augment}
    view = train(tops(), sweep={"weight_decay": [0, 10, 100]}, **keys)
    assert sum(count for count in seen if count > 1) <= len(tops()) + (passes - 1) * len(
        view.splits.train
    )
    (alone,) = trials(tops(), weight_decay=10, **keys)
    assert alone.digest == view.stored.results[1].digest


def test_a_refit_and_large_data_fine_tune_too(monkeypatch):
    keys = {"model": TINY_NETWORKS[1], "encoder_size": 32, "epochs": 1, "refit": True}
    held = train(tops(), **keys).delivered
    monkeypatch.setattr("fitgap.training.fine_tuning.room_for_data", lambda _: 0)
    assert held.trial.role == "refit"
    assert train(tops(), **keys).delivered.scores("test") == pytest.approx(
        held.scores("test"), abs=1e-4
    )


def test_more_blocks_than_there_are_is_refused():
    with pytest.raises(UserError, match=r"fine_tune: .* has \d+ blocks"):
        fine_tuning.Tail(Recipe(model=TINY_NETWORKS[0], fine_tune=99), 2)


@pytest.mark.parametrize("name", TINY_NETWORKS)
def test_middle_layers_follow_the_last_and_one_pass_serves_both(name, monkeypatch):
    last, middle = (
        features.encoder(name, 48, "cpu", at)(tops().inputs[:4]) for at in ("last", "middle")
    )
    assert middle.shape[1] > last.shape[1]
    assert middle[:, : last.shape[1]] == pytest.approx(last, abs=1e-5)
    made, build = [], features.fed_network
    monkeypatch.setattr(features, "fed_network", lambda *given: made.append(1) or build(*given))
    both = trials(
        tops(), features=name, weight_decay=1, encoder_size=32, sweep={"layers": ["last", "middle"]}
    )
    assert len(made) == 1
    assert both[0].parameters < both[1].parameters


def test_a_model_refuses_other_weights_under_its_encoders_name():
    stored = train(tops(), features=TINY_NETWORKS[0], encoder_size=32, weight_decay=1).stored
    next(pretrained._loaded(TINY_NETWORKS[0]).parameters()).data += 1
    with pytest.raises(UserError, match="not those that this model was trained with"):
        Classifier(stored)


@pytest.mark.parametrize("key", ["features", "model"])
def test_a_mistyped_tag_is_refused_before_anything_is_read(key):
    tree = {"data": {"source": "mnist"}, "studies": {"a": {}, "b": {key: "resnet18.a1_in1"}}}
    with pytest.raises(UserError, match=rf"studies\.b\.{key}: .* Did you mean resnet18\.a1_in1k"):
        source.check(parse_params(tree))


def test_weights_that_cannot_be_had_are_blamed_on_the_right_cause(monkeypatch):
    def refusal(error):
        monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", Mock(side_effect=error))
        with pytest.raises(UserError) as refused:
            pretrained._loaded.__wrapped__(DINO)
        return str(refused.value)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    assert "check the network" in refusal(ConnectionError())
    assert "Free some space" in refusal(OSError(errno.ENOSPC, "No space left on device"))
    (blob := Path("blob").resolve()).write_bytes(b"cut short")
    Path("link").symlink_to(blob)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: "link")
    assert f"{blob} is damaged. Delete that file" in refusal(ConnectionError())


def test_an_encoder_is_shown_the_photos_detail_or_the_report_says_that_it_is_not():
    for seed in range(40):
        save(scene(seed, 150 + seed), f"photos/{seed % 2}/{seed}.png")

    def run(**others):
        studies = {"a": {"features": TINY_NETWORKS[1], "encoder_size": 128, "weight_decay": 1}}
        run_stages(tracked=False, data={"source": "photos"}, studies=studies | others)
        cautions = json.loads(Path("reports/summary.json").read_text())["cautions"]
        told = [one["text"].splitlines()[-1] for one in cautions if one["kind"] == "thumbnails"]
        return np.load("data/decoded/inputs.npy").shape[1], told

    assert run() == (128, [])
    assert run(b={"weight_decay": 1}) == (64, ["  image_size: 128"])


@pytest.mark.parametrize("freeze", ["norm.eval()", "norm.requires_grad_(False)", "pass"])
def test_a_frozen_batch_norm_in_the_users_network_keeps_its_statistics(freeze, monkeypatch):
    module = f"net{len(freeze)}"
    monkeypatch.syspath_prepend(Path.cwd())
    Path(f"{module}.py").write_text(
        "from torch import nn\n"
        "def build(shape, outputs):\n"
        f"    norm = nn.BatchNorm1d(64)\n    {freeze}\n"
        "    return nn.Sequential(nn.Flatten(), norm, nn.Linear(64, outputs))\n"
    )
    (result,) = trials(fashion(), model=f"{module}:build", epochs=2)
    assert result.weights()["network.1.running_mean"].any() == (freeze == "pass")


def test_each_augmentation_does_what_it_says():
    images = torch.tensor(np.asarray(scene(0, 20)))[None, ..., None].repeat(64, 1, 1, 1) // 2
    draws, one = torch.rand(64, 4, generator=torch.Generator().manual_seed(0)), images[0]

    def kinds(batch):
        return {picture.numpy().tobytes() for picture in batch}

    assert kinds(CHANGES["vertical_flip"](images, draws)) == kinds([one, one.flip(0)])
    assert kinds(CHANGES["turn"](images, draws)) == kinds(one.rot90(at) for at in range(4))
    assert CHANGES["turn"](images[:, :10], draws).shape == (64, 10, 20, 1)
    gains = CHANGES["brightness"](images, draws).float().mean((1, 2, 3)) / one.float().mean()
    assert 0.7 < gains.min() < 0.8 < 1.3 < gains.max() < 1.41
    ramp = (10 * torch.arange(20)).byte().expand(64, 20, 20)[..., None]
    spans = CHANGES["crop"](ramp, draws)[:, 0, [0, -1], 0].float().diff()[:, 0] / 190
    assert 0.69 < spans.min() < 0.75 < 0.95 < spans.max() <= 1


def test_input_size_trains_and_predicts_on_smaller_images():
    view = train(tops(), input_size=8, weight_decay=0.1)
    small = train(fashion(train=120, test=40, size=8), weight_decay=0.1)
    assert view.delivered.parameters == small.delivered.parameters
    test = view.delivered.predictions("test")
    said = Classifier(view.stored).predict(tops().inputs[test["row"]])[1]
    assert said.max(1) == pytest.approx(test["confidence"], abs=1e-5)


@pytest.mark.slow
def test_dinov2_takes_any_size_and_its_authors_copy_is_the_same_network(monkeypatch):
    try:
        authors = huggingface_hub.hf_hub_download("facebook/dinov2-small", pretrained.WEIGHTS)
        checksum = pretrained.encoder_checksum(DINO)
    except (OSError, UserError) as error:
        pytest.skip(f"needs the encoder's weights from huggingface.co: {error}")
    splits = [encoder.fed_network(DINO, size, (64, 64, 3))[0].down.shape[0] for size in (None, 100)]
    assert splits == [224, 98]
    assert encoder.fed_network(DINO, None, (64, 64, 3), format_1=True)[0].down.shape[0] == 518
    monkeypatch.setattr(pretrained, "_fetched", {"facebook/dinov2-small": authors}.__getitem__)
    pretrained._loaded.cache_clear()
    assert pretrained.encoder_checksum(DINO) == checksum
