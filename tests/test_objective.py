"""The losses, the penalty, and the layers of the built-in networks."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fitgap.config.recipe import Recipe
from fitgap.models import objective
from fitgap.models.networks import build_network
from fitgap.models.objective import LOSSES, TrainingLoss, encode_labels
from fitgap.models.outputs import probabilities


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_softmax_matches_a_worked_example():
    result = probabilities("cross_entropy", torch.tensor([[-2.0, 1.0, 0.0]]))
    assert result[0].tolist() == pytest.approx([0.035, 0.705, 0.259], abs=5e-4)


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        ("logistic", lambda margin: math.log(1 + math.exp(-margin))),
        ("hinge", lambda margin: max(0, 1 - margin)),
        ("squared_hinge", lambda margin: max(0, 1 - margin) ** 2),
        ("squared", lambda margin: (1 - margin) ** 2 / 2),
    ],
)
def test_margin_losses_follow_their_formulas(loss, formula):
    targets = encode_labels(loss, torch.tensor([1, 0]), classes=2)
    binary = LOSSES[loss](torch.tensor([[0.3], [0.3]]), targets)
    assert binary.tolist() == pytest.approx([formula(0.3), formula(-0.3)])

    targets = encode_labels(loss, torch.tensor([1]), classes=3)
    one_against_rest = LOSSES[loss](torch.tensor([[-2.0, 1.5, 0.2]]), targets)
    assert one_against_rest.item() == pytest.approx(formula(2) + formula(1.5) + formula(-0.2))


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("loss", LOSSES)
def test_losses_and_gradients_are_finite_at_huge_logits(loss, classes):
    targets = encode_labels(loss, torch.tensor([0, 1, 0, 1]), classes)
    # The first two examples are right by a huge margin, and the last two are wrong by it.
    logits = (10_000 * torch.tensor([[1], [1], [-1], [-1]]) * (2 * (targets > 0) - 1)).float()
    losses = LOSSES[loss](logits.requires_grad_(), targets)
    losses.sum().backward()
    assert losses.isfinite().all()
    assert logits.grad.isfinite().all()
    assert losses[2:].min() >= 10_000


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("penalty", ["l2", "l1", "elastic_net"])
@pytest.mark.parametrize("loss", LOSSES)
def test_gradients_match_finite_differences(loss, penalty, classes):
    recipe = Recipe(loss=loss, penalty=penalty, weight_decay=0.3, class_weight="balanced")
    training_loss = TrainingLoss(recipe, torch.arange(7) % classes, classes, None)
    weights = randn(4, objective.output_count(loss, classes)).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda w: training_loss(randn(7, 4) @ w) + objective.penalty(recipe, w), weights
    )


def test_cross_entropy_against_a_soft_label_is_smallest_at_that_label():
    label = torch.tensor([[0.1, 0.6, 0.3]], dtype=torch.float64)
    training_loss = TrainingLoss(Recipe(soft_labels=True), torch.tensor([1]), 3, label)
    minimum = training_loss(label.log())
    assert minimum.item() == pytest.approx(-(label * label.log()).sum().item())
    assert all(training_loss(label.log() + 0.1 * nudge) > minimum for nudge in randn(50, 3))


def test_label_smoothing_matches_pytorch():
    labels, logits = torch.tensor([0, 2, 1, 2]), randn(4, 3)
    smoothed = TrainingLoss(Recipe(label_smoothing=0.2), labels, 3, None)(logits)
    assert smoothed.item() == pytest.approx(
        F.cross_entropy(logits, labels, label_smoothing=0.2).item()
    )


def test_biases_and_normalisation_are_not_penalised():
    layers = [nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.LayerNorm([2, 2]), nn.Linear(2, 2)]
    penalised = objective.penalised_weights(nn.Sequential(*layers))
    assert [id(weight) for weight in penalised] == [id(layers[0].weight), id(layers[3].weight)]


@pytest.mark.parametrize(
    ("keys", "layers", "parameters"),
    [
        ({"model": "linear"}, "Flatten Linear", 49 * 3 + 3),
        ({"model": "mlp", "hidden": [4], "width": 2}, "Flatten Linear ReLU Linear", 400 + 27),
        ({"pooling": "max"}, "Conv2d MaxPool2d ReLU Flatten Linear", 20 + 99),
        ({"pooling": "average"}, "Conv2d AvgPool2d ReLU Flatten Linear", 20 + 99),
        ({"pooling": "stride", "convolutions": 2}, "Conv2d ReLU Conv2d ReLU Flatten Linear", 157),
        (
            {"batch_norm": True, "dropout": 0.5},
            "Conv2d MaxPool2d BatchNorm2d ReLU Flatten Dropout Linear",
            18 + 4 + 99,
        ),
    ],
)
def test_networks_have_the_layers_asked_for(keys, layers, parameters):
    recipe = Recipe(**{"model": "convnet", "channels": [2], "hidden": []} | keys)
    network = build_network(recipe, (1, 7, 7), 3, seed=0)
    assert " ".join(type(layer).__name__ for layer in network) == layers
    assert sum(weight.numel() for weight in network.parameters()) == parameters
    assert network(torch.zeros(2, 1, 7, 7)).shape == (2, 3)
