"""What is measured of a network. One function serves train, validation and test alike."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fitgap.learning.examples import Examples
from fitgap.learning.objective import LOSSES, encode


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
    return LOSSES[loss](scores, encode(loss, labels, max(2, scores.shape[1])))


def side_measures(loss: str, scores: Tensor, examples: Examples) -> dict[str, Tensor]:
    labels = examples.labels
    predicted = class_scores(scores).argmax(1)
    per_example = {"error": predicted != labels, "loss": losses(loss, scores, labels)}
    by_class = dict.fromkeys(per_example, labels)
    if (clean := examples.clean_labels) is not None:
        per_example["error_clean"], by_class["error_clean"] = predicted != clean, clean
    measured = {}
    for name, values in per_example.items():
        members = encode("cross_entropy", by_class[name], max(2, scores.shape[1])).double()
        measured[name] = values.double().mean()
        measured[f"balanced_{name}"] = (values.double() @ members / members.sum(0)).nanmean()
    return measured


def per_image(loss: str, scores: Tensor, labels: Tensor, probable: bool) -> dict[str, Tensor]:
    """`confidence` is the predicted class's probability or, for a loss with none, its lead.

    `margin` is the lead of the labelled class over the best other: negative for a mistake.
    """
    by_class = class_scores(scores)
    rival = by_class.scatter(1, labels[:, None], -torch.inf).amax(1)
    first, second = by_class.topk(2).values.unbind(1)
    return {
        "label": labels.int(),
        "predicted": by_class.argmax(1).int(),
        "confidence": probabilities(loss, scores).amax(1) if probable else first - second,
        "loss": losses(loss, scores, labels),
        "margin": by_class.gather(1, labels[:, None])[:, 0] - rival,
    }
