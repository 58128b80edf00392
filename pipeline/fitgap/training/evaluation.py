"""Measures a stack's members. One function serves train, validation and test alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fitgap.models.objective import encode_labels, flatten, output_count, penalised_weights, penalty
from fitgap.models.outputs import example_losses, predicted_classes
from fitgap.training.batches import Examples
from fitgap.training.fast_convnet import SharedInputs
from fitgap.training.module import Member, StackModule

# One product is cheap beside the calls that make it, so linear members take larger batches.
VALUES_PER_LINEAR_BATCH = 2**20


@torch.no_grad()
def predict(stack: StackModule, members: Sequence[Member], examples: Examples) -> list[Tensor]:
    """Returns each member's logits (examples, outputs): in eval mode, float32, unaugmented."""
    if all(member.recipe.is_linear for member in members):
        return _predict_linear(stack, members, examples)

    # Made beforehand: small results that are kept between large batches fragment the heap, by
    # gigabytes. The examples come last, which is the layout that the metrics are quick in.
    shapes = [(output_count(m.recipe.loss, stack.classes), len(examples)) for m in members]
    logits = [torch.empty(shape, device=examples.labels.device) for shape in shapes]

    # Again here, since no_grad does not carry over to the pool's threads.
    @torch.no_grad()
    def predict_batch(rows: slice) -> None:
        inputs = SharedInputs(stack.standardiser(examples.read(rows)))
        for member, member_logits in zip(members, logits, strict=True):
            member_logits[:, rows] = member(inputs).T

    stack.eval()
    list(stack.executor.map(predict_batch, examples.slices()))
    stack.train()
    return [member_logits.T for member_logits in logits]


def _predict_linear(
    stack: StackModule, members: Sequence[Member], examples: Examples
) -> list[Tensor]:
    """Predicts for all members with one matrix product."""
    weights, biases = zip(*(member.network.parameters() for member in members), strict=True)
    weight = torch.cat(weights)
    batches = examples.in_order(max(8, VALUES_PER_LINEAR_BATCH // weight.shape[1]))
    logits = torch.cat([weight @ stack.standardiser(batch).flatten(1).T for batch in batches], 1)
    logits += torch.cat(biases)[:, None]
    return [rows.T for rows in logits.split([len(bias) for bias in biases])]


def split_metrics(loss: str, logits: Tensor, examples: Examples) -> dict[str, Tensor]:
    """Returns error and loss, plain and balanced, from logits (members, outputs, examples)."""
    labels, predicted = examples.labels, predicted_classes(logits)
    classes = max(2, logits.shape[1])
    metrics = {}

    def add_means(name: str, values: Tensor, labels: Tensor) -> None:
        one_hot = encode_labels("cross_entropy", labels, classes).double()
        class_sums = values.double() @ one_hot
        metrics[name] = class_sums.sum(1) / len(labels)
        metrics[f"balanced_{name}"] = (class_sums / one_hot.sum(0)).nanmean(1)

    add_means("error", predicted != labels, labels)
    add_means("loss", example_losses(loss, logits, labels), labels)
    if examples.clean_labels is not None:
        add_means("error_clean", predicted != examples.clean_labels, examples.clean_labels)
    return metrics


def objective_metrics(member: Member, train_logits: Tensor) -> dict[str, Tensor]:
    """Returns the objective on the whole training set, and the size of the weights."""
    weights = flatten(penalised_weights(member.network)).double()
    penalty_term = penalty(member.recipe, weights)
    return {
        "penalty_term": penalty_term,
        "objective": member.loss.on_training_set(train_logits) + penalty_term,
        "weight_norm": weights.square().sum().sqrt(),
        "sparsity": (weights == 0).double().mean(),
    }


@torch.no_grad()
def compute_metrics(
    stack: StackModule, members: Sequence[Member], logits: dict[str, list[Tensor]]
) -> list[dict[str, Tensor]]:
    """Returns each member's metrics, from its logits on each split. They stay on the device."""
    metrics: list[dict[str, Tensor]] = [{} for _ in members]
    # Members with the same loss are measured together.
    for loss in dict.fromkeys(member.recipe.loss for member in members):
        indices = [index for index, member in enumerate(members) if member.recipe.loss == loss]
        for split, examples in stack.splits.items():
            stacked = torch.stack([logits[split][index].T for index in indices])
            for name, values in split_metrics(loss, stacked, examples).items():
                for index, value in zip(indices, values, strict=True):
                    metrics[index][f"{split}_{name}"] = value

    for row, member, train_logits in zip(metrics, members, logits["train"], strict=True):
        if "test" in logits:
            row["gap"] = row["test_error"] - row["train_error"]
        row.update(objective_metrics(member, train_logits))
    return metrics
