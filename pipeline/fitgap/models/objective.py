"""What every trial minimises: mean loss + weight_decay * R(w). See docs/objective.md.

A loss takes scores and targets, (examples, outputs) or (trials, outputs, examples), and gives one
value an example. The targets of cross-entropy are class probabilities; the others' are +1 or -1.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fitgap.config.recipe import Recipe


def cross_entropy(scores: Tensor, targets: Tensor) -> Tensor:
    return -(targets * scores.log_softmax(1)).sum(1)


def logistic(scores: Tensor, targets: Tensor) -> Tensor:
    return F.softplus(-targets * scores).sum(1)


def hinge(scores: Tensor, targets: Tensor) -> Tensor:
    return F.relu(1 - targets * scores).sum(1)


def squared_hinge(scores: Tensor, targets: Tensor) -> Tensor:
    return F.relu(1 - targets * scores).square().sum(1)


def squared(scores: Tensor, targets: Tensor) -> Tensor:
    return (1 - targets * scores).square().sum(1) / 2


LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross_entropy": cross_entropy,
    "logistic": logistic,
    "hinge": hinge,
    "squared_hinge": squared_hinge,
    "squared": squared,
}


def output_count(loss: str, classes: int) -> int:
    return 1 if classes == 2 and loss != "cross_entropy" else classes


def encode(loss: str, labels: Tensor, classes: int) -> Tensor:
    """Labels (n) as the loss's targets (n, outputs). A lone output is +1 for the second class."""
    one_hot = (labels[:, None] == torch.arange(classes, device=labels.device)).float()
    if loss == "cross_entropy":
        return one_hot
    return 2 * one_hot[:, -output_count(loss, classes) :] - 1


class FittedLoss(nn.Module):
    """A recipe's loss on its training set, with soft or smoothed labels and class weights."""

    targets: Tensor
    weights: Tensor
    # Added to the scores while fitting only, so the model takes all classes as equally common.
    log_priors: Tensor | None

    def __init__(self, recipe: Recipe, labels: Tensor, classes: int, soft: Tensor | None) -> None:
        super().__init__()
        self.name = recipe.loss
        targets = encode(recipe.loss, labels, classes)
        if soft is not None and recipe.can_fit_soft_labels:
            targets = soft
        smoothing = recipe.label_smoothing
        self.register_buffer("targets", (1 - smoothing) * targets + smoothing / classes)
        weights = torch.ones(len(labels))
        if recipe.class_weight == "balanced":
            counts = labels.bincount(minlength=classes)
            weights = len(labels) / (counts.count_nonzero() * counts[labels])
        self.register_buffer("weights", weights)
        shares = labels.bincount(minlength=classes).clamp(min=1) * classes / len(labels)
        self.register_buffer(
            "log_priors", shares.log() if recipe.class_weight == "adjusted" else None
        )

    def _adjusted(self, scores: Tensor) -> Tensor:
        return scores if self.log_priors is None else scores + self.log_priors

    def forward(self, scores: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        return (
            self.weights[rows] * LOSSES[self.name](self._adjusted(scores), self.targets[rows])
        ).mean()

    def on_all(self, scores: Tensor) -> Tensor:
        """In float64, and with the examples last, where a CPU takes many at once."""
        losses = LOSSES[self.name](
            self._adjusted(scores).T[None].double(), self.targets.T[None].contiguous()
        )
        return (self.weights * losses).mean()


def penalised_weights(network: nn.Module) -> list[nn.Parameter]:
    """The w of R(w): every parameter but biases and those of normalisation layers."""
    weights = (
        parameter
        for layer in network.modules()
        if not isinstance(layer, nn.LayerNorm | nn.RMSNorm)
        for name, parameter in layer.named_parameters(recurse=False)
        if parameter.ndim > 1 and parameter.requires_grad and "bias" not in name
    )
    return list(dict.fromkeys(weights))


def flatten(weights: Iterable[Tensor]) -> Tensor:
    return torch.cat([weight.flatten() for weight in weights])


def penalty(recipe: Recipe, weights: Tensor) -> Tensor:
    """weight_decay * R(w)."""
    return recipe.l1 * weights.abs().sum() + recipe.l2 * weights.square().sum() / 2
