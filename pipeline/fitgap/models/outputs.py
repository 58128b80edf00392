"""From logits to predicted classes, probabilities and losses.

Training, validation, testing and serving all use these functions. Logits are (n, outputs).
`predicted_classes` and `example_losses` also take those of a stack, (trials, outputs, n).
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fitgap.models.objective import LOSSES, encode_labels


def class_logits(logits: Tensor) -> Tensor:
    """Returns one column per class. A single output is the second class's; the first gets 0."""
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def probabilities(loss: str, logits: Tensor) -> Tensor:
    """Returns class probabilities (n, classes), for `cross_entropy` or `logistic`."""
    if loss == "logistic" and logits.shape[1] > 1:
        # One sigmoid per class, against the rest. The softmax of their logs scales them to sum 1.
        logits = F.logsigmoid(logits)
    return class_logits(logits).softmax(1)


def example_losses(loss: str, logits: Tensor, labels: Tensor) -> Tensor:
    """Returns each example's loss without smoothing or class weights, so that trials compare."""
    targets = encode_labels(loss, labels, max(2, logits.shape[1]))
    return LOSSES[loss](logits, targets if logits.ndim == 2 else targets.T.contiguous())


def predicted_classes(logits: Tensor) -> Tensor:
    """Returns `class_logits(logits).argmax(1)`, several times faster on a CPU."""
    if logits.shape[1] == 1:
        return (logits[:, 0] > 0).long()
    classes = logits.shape[1]
    # 1 where a logit is the largest, and 0 elsewhere.
    is_largest = (logits - logits.amax(1, keepdim=True)).sign_().add_(1)
    # Ranks count down, so that the first class wins a tie.
    ranks = torch.arange(classes, 0, -1, device=logits.device, dtype=logits.dtype)
    if logits.ndim == 3:
        ranks = ranks[:, None]
    return classes - is_largest.mul_(ranks).amax(1).long()


def per_image_results(
    loss: str, logits: Tensor, labels: Tensor, gives_probabilities: bool
) -> dict[str, Tensor]:
    """Returns the columns (n,) of a trial's stored predictions.

    `confidence` is the predicted class's probability or, if the loss gives none, the lead of its
    logit over the runner-up. `margin` is the lead of the labelled class over the best other
    class, so it is negative for a mistake.
    """
    by_class = class_logits(logits)
    labelled = by_class.gather(1, labels[:, None])[:, 0]
    best_other = by_class.scatter(1, labels[:, None], -torch.inf).amax(1)
    if gives_probabilities:
        confidence = probabilities(loss, logits).amax(1)
    else:
        best, runner_up = by_class.topk(2).values.unbind(1)
        confidence = best - runner_up
    return {
        "label": labels.int(),
        "predicted": predicted_classes(logits).int(),
        "confidence": confidence,
        "loss": example_losses(loss, logits, labels),
        "margin": labelled - best_other,
    }
