"""What is measured of a network. One function serves train, validation and test alike."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fitgap.models.objective import LOSSES, encode


def class_scores(scores: Tensor) -> Tensor:
    """One column a class. A lone output is the second class's lead over the first."""
    return F.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores


def probabilities(loss: str, scores: Tensor) -> Tensor:
    """For the two losses that are likelihoods. One-against-the-rest ones are made to sum to 1."""
    if loss == "logistic" and scores.shape[1] > 1:
        scores = F.logsigmoid(scores)
    return class_scores(scores).softmax(1)


def losses(loss: str, scores: Tensor, labels: Tensor) -> Tensor:
    """Against plain labels, so that it compares across smoothing and class weights."""
    targets = encode(loss, labels, max(2, scores.shape[1]))
    return LOSSES[loss](scores, targets if scores.ndim == 2 else targets.T.contiguous())


def answers(scores: Tensor) -> Tensor:
    """The first of the best classes, as argmax gives it, but several times faster on a CPU."""
    if scores.shape[1] == 1:
        return (scores[:, 0] > 0).long()
    classes = scores.shape[1]
    ranks = torch.arange(classes, 0, -1, device=scores.device, dtype=scores.dtype)
    best = (scores - scores.amax(1, keepdim=True)).sign_().add_(1)
    return classes - best.mul_(ranks.view(-1, *[1] * (scores.ndim - 2))).amax(1).long()


def per_image(loss: str, scores: Tensor, labels: Tensor, probable: bool) -> dict[str, Tensor]:
    """`confidence` is the predicted class's probability or, for a loss with none, its lead.

    `margin` is the lead of the labelled class over the best other: negative for a mistake.
    """
    by_class = class_scores(scores)
    rival = by_class.scatter(1, labels[:, None], -torch.inf).amax(1)
    first, second = by_class.topk(2).values.unbind(1)
    return {
        "label": labels.int(),
        "predicted": answers(scores).int(),
        "confidence": probabilities(loss, scores).amax(1) if probable else first - second,
        "loss": losses(loss, scores, labels),
        "margin": by_class.gather(1, labels[:, None])[:, 0] - rival,
    }
