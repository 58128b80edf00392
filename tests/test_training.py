"""Descent: stacks against single trials and plain PyTorch, and what is measured."""

import copy
import math
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fitgap.config.recipe import Recipe
from fitgap.errors import UserError
from fitgap.models.networks import build_network
from fitgap.training.batches import Epoch, Examples, fit_standardiser
from fitgap.training.fast_convnet import convnet_scores
from fitgap.training.fit import fit
from support import fashion, generated, standardised, take, train, trials

CONVNET = {"model": "convnet", "channels": [4], "hidden": [8]}


def assert_same_weights(one, other, **tolerance):
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_allclose(one[name], other[name], **tolerance, err_msg=name)


@pytest.mark.parametrize(
    ("keys", "other"),
    [
        ({"optimizer": "sgd"}, {"loss": ["cross_entropy", "hinge"]}),
        ({"optimizer": "sgd"}, {"penalty": ["l1", "elastic_net"]}),
        ({"optimizer": "sgd"}, {"dropout": [0.2, 0.5]}),
        ({"optimizer": "adamw", **CONVNET}, {"learning_rate": [1e-3, 0.01]}),
        ({"batch_norm": True, "dropout": 0.3, "augment": True, **CONVNET}, {"width": [1, 2]}),
        ({"optimizer": "sgd", "hidden": [8]}, {"model": ["linear", "mlp"]}),
    ],
)
def test_a_sweep_over_two_keys_equals_the_same_trials_trained_apart(keys, other):
    (key,) = other
    stacked = trials(fashion(), epochs=2, sweep={"weight_decay": [0, 0.05], **other}, **keys)
    assert len({result.digest for result in stacked}) >= 3
    for result in stacked:
        own = {"weight_decay": result.recipe.weight_decay, key: getattr(result.recipe, key)}
        (alone,) = trials(fashion(), epochs=2, **keys, **own)
        assert alone.trial.id == result.trial.id
        assert_same_weights(alone.weights(), result.weights(), rtol=1e-4, atol=1e-6)
        assert alone.measures == pytest.approx(result.measures, rel=1e-4, abs=1e-6)


def test_a_solved_sweep_over_two_keys_equals_the_same_trials_solved_apart():
    sweep = {"weight_decay": [0.01, 0.1], "penalty": ["l2", "l1", "elastic_net"]}
    for result in trials(fashion(size=5), sweep=sweep):
        (alone,) = trials(fashion(size=5), **{key: getattr(result.recipe, key) for key in sweep})
        assert alone.measure("objective") == pytest.approx(result.measure("objective"), rel=1e-4)


def plain_network(model):
    torch.manual_seed(0)
    if model == "convnet":
        features = [nn.Conv2d(1, 4, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()]
        return nn.Sequential(*features, nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 3))
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    return network


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("model", ["linear", "convnet"])
def test_a_trial_in_a_stack_matches_a_plain_pytorch_loop(model, optimizer):
    dataset, decay, rate = fashion(), 0.05, 0.02
    keys = CONVNET | {"model": model, "optimizer": optimizer, "learning_rate": rate}
    sweep = {"weight_decay": [0, decay, 1]}
    result = trials(dataset, epochs=2, train_size=250, batch_size=50, sweep=sweep, **keys)[1]

    rows = result.predictions("train")["row"]
    x = torch.tensor(standardised(dataset, rows), dtype=torch.float32).view(-1, 1, 8, 8)
    y, network = torch.tensor(dataset.labels[rows]), plain_network(model)
    weights = [one for one in network.parameters() if one.ndim > 1]
    biases = [one for one in network.parameters() if one.ndim == 1]
    if optimizer == "sgd":
        stepper = torch.optim.SGD(network.parameters(), momentum=0.9, nesterov=True)
    else:
        groups = [{"params": weights, "weight_decay": decay}, {"params": biases, "weight_decay": 0}]
        stepper = torch.optim.AdamW(groups)
    shares = iter([1 / 2, 1, 1, 7 / 8, 6 / 8, 5 / 8, 4 / 8, 3 / 8, 2 / 8, 1 / 8])

    def penalty():
        return (optimizer == "sgd") * decay * sum(one.square().sum() for one in weights) / 2

    for epoch in range(2):
        for batch in np.random.default_rng([0, epoch]).permutation(250).reshape(5, 50):
            share = next(shares)
            for group in stepper.param_groups:
                group["lr"] = rate * share
            stepper.zero_grad()
            (F.cross_entropy(network(x[batch]), y[batch]) + penalty()).backward()
            stepper.step()

    stored = {name: at for name, at in result.weights().items() if name.startswith("network.")}
    plain = {name: at.numpy() for name, at in network.state_dict(prefix="network.").items()}
    assert_same_weights(stored, plain, rtol=1e-3, atol=1e-5)
    loss = F.cross_entropy(network(x), y)
    assert result.measure("train_loss") == pytest.approx(loss.item(), rel=1e-5)
    assert result.measure("objective") == pytest.approx((loss + penalty()).item(), rel=1e-5)
    assert result.measure("train_error") == (network(x).argmax(1) != y).double().mean().item()
    norm = math.hypot(*(one.norm().item() for one in weights))
    assert result.measure("weight_norm") == pytest.approx(norm, rel=1e-5)


@pytest.mark.parametrize("keys", [{"optimizer": "sgd"}, {"batch_norm": True, **CONVNET}])
@pytest.mark.parametrize("ruinous", [1e3, 1e30])
def test_a_trial_that_diverges_is_marked_and_harms_no_other(keys, ruinous):
    view = train(fashion(), epochs=3, sweep={"weight_decay": [ruinous, 0.01]}, **keys)
    lost, sound = view.stored.results
    (alone,) = trials(fashion(), epochs=3, weight_decay=0.01, **keys)
    assert (lost.status, lost.measures, sound.status) == ("diverged", {}, "finished")
    assert_same_weights(sound.weights(), alone.weights(), rtol=1e-4, atol=1e-6)
    assert view.delivered is sound


def test_training_that_is_terminated_does_not_exit_as_a_success():
    splits = {"train": Examples(torch.eye(4), torch.tensor([0, 1, 0, 1]))}
    with pytest.raises(SystemExit) as stop:
        fit([Recipe(epochs=3)], splits, 2, advance=lambda _: signal.raise_signal(signal.SIGTERM))
    assert stop.value.code == 143


def test_label_noise_touches_only_the_labels_that_are_fitted():
    dataset = fashion(size=28, train=200)
    view = train(dataset, label_noise=0.3, weight_decay=1e-4)
    result = view.delivered
    fitted = result.predictions("train")
    wrong_share = (fitted["label"] != dataset.labels[fitted["row"]]).mean()
    assert wrong_share == pytest.approx(0.3, abs=0.08)
    assert result.measure("train_error") == 0
    assert result.measure("train_error_clean") == pytest.approx(wrong_share)
    assert view.noise_floor(result) == pytest.approx(wrong_share)
    for side in (result.predictions("validation"), result.predictions("test")):
        assert np.array_equal(side["label"], dataset.labels[side["row"]])


def test_early_stopping_keeps_the_best_epoch_on_validation_and_a_refit_stops_there():
    keys = {"model": "mlp", "label_noise": 0.3, "epochs": 60, "weight_decay": 0, "refit": True}
    result, refit = trials(fashion(size=14, train=200), early_stopping=3, **keys)
    losses = [record["validation_loss"] for record in result.history]
    best = int(np.argmin(losses)) + 1
    assert (result.measure("epoch"), len(losses)) == (best, best + 3)
    assert result.predictions("validation")["loss"].mean() == pytest.approx(min(losses))
    assert refit.history[-1]["epoch"] == best


@pytest.mark.parametrize(
    "change",
    [
        {"dropout": 0.5},
        {"augment": "flip"},
        {"augment": "shift"},
        {"precision": "bfloat16"},
        {"seed": 1},
    ],
)
def test_a_key_changes_training_but_not_how_train_error_is_measured(change):
    dataset, keys = fashion(), {"model": "mlp", "hidden": [8], "epochs": 2}
    (plain,), (changed,) = trials(dataset, **keys), trials(dataset, **keys, **change)
    assert changed.digest != plain.digest
    rows, stored = changed.predictions("train")["row"], changed.weights()
    first_bias, first, last_bias, last = (stored[key] for key in sorted(stored) if "network" in key)
    scores = np.maximum(0, standardised(dataset, rows) @ first.T + first_bias) @ last.T + last_bias
    loss = F.cross_entropy(torch.tensor(scores), torch.tensor(dataset.labels[rows]))
    assert changed.measure("train_loss") == pytest.approx(loss.item(), rel=1e-5)


def test_augmentation_mirrors_and_shifts_by_two_pixels_at_most():
    image = torch.zeros(9, 9, 1, dtype=torch.uint8)
    image[4, 2] = 255
    examples = Examples(image.expand(400, -1, -1, -1), torch.zeros(400))

    def places(*augment):
        _, batch = Epoch(examples, 1, augment, seed=0, number=0).batch(0)
        return {(down, across) for _, down, across, _ in batch.nonzero().tolist()}

    assert places() == {(4, 2)}
    assert places("flip") == {(4, 2), (4, 6)}
    assert places("shift") == {(down, across) for down in range(2, 7) for across in range(5)}


def test_each_channel_is_standardised_and_a_constant_one_is_left_finite():
    images = torch.randint(256, (50, 4, 4, 3), generator=torch.Generator().manual_seed(0)).byte()
    images[..., 1] //= 4
    images[..., 2] = 7
    batch = fit_standardiser(Examples(images, torch.zeros(50)))(images)
    assert batch.mean((0, 2, 3)).tolist() == pytest.approx([0, 0, 0], abs=1e-5)
    assert batch.std((0, 2, 3), correction=0).tolist() == pytest.approx([1, 1, 0], abs=1e-5)


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ("images", {"train_size": 999}, "train_size needs 999 training images"),
        ("images", {"dimensions": 3}, "dimensions is for generated sources"),
        ("images", {"soft_labels": True}, "has no class probabilities"),
        ("images", {"folds": 999}, "folds: 999 is more than"),
        ("images", {"train_size": 2}, "would hold one class only"),
        ("points", {"model": "convnet"}, "convnet needs images"),
        ("points", {"dimensions": 3}, "has only 2"),
        ("points", {"split": {"test": 0}}, "no test images.*folds"),
        ("points", {"split": {"validation": 1e-9}}, "no validation images.*folds"),
    ],
)
def test_what_the_data_cannot_give_is_refused(source, keys, message):
    with pytest.raises(UserError, match=f"studies.study: .*{message}"):
        train(fashion() if source == "images" else generated("xor"), **keys)


@pytest.mark.parametrize(
    "keys", [{}, {"optimizer": "sgd", "epochs": 400, "learning_rate": 0.05, "batch_size": 500}]
)
def test_adjusted_scores_are_the_plain_ones_less_the_log_priors(keys):
    whole = fashion()
    uneven = take(whole, np.flatnonzero((whole.labels == 0) | (np.arange(len(whole)) % 5 == 0)))
    (plain,) = trials(uneven, weight_decay=1)
    (adjusted,) = trials(uneven, weight_decay=1, class_weight="adjusted", **keys)
    priors = np.log(np.bincount(plain.predictions("train")["label"]))
    moved = plain.scores("test") - priors - adjusted.scores("test")
    assert np.ptp(moved, 1).max() < 0.1
    assert adjusted.measure("objective") == pytest.approx(plain.measure("objective"), rel=0.002)
    assert adjusted.measure("test_balanced_error") < plain.measure("test_balanced_error") - 0.05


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
