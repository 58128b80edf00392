"""Device placement: on the meta device everywhere, and on CUDA where there is a GPU."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fitgap.data.splitting import plain_split
from fitgap.learning.exact.certificate import relative_gap
from fitgap.learning.exact.stack import ExactStack
from fitgap.learning.fit import fit
from fitgap.learning.measures import per_image
from fitgap.learning.sgd.step import DescentStack
from fitgap.project.cache import TrialCache
from fitgap.settings.params import Split
from fitgap.settings.recipe import Recipe
from fitgap.training.inputs import Inputs
from fitgap.training.job import Job
from support import fashion

RECIPES = [
    {"model": "convnet", "batch_norm": True, "dropout": 0.2, "augment": True, "label_noise": 0.1},
    {"model": "mlp", "optimizer": "adamw", "class_weight": "balanced", "label_smoothing": 0.1},
    {"model": "convnet", "augment": ["crop", "brightness", "vertical_flip", "turn"]},
    {"optimizer": "exact", "class_weight": "adjusted"},
    {"loss": "hinge", "penalty": "l1"},
    {"optimizer": "sgd"},
    {"optimizer": "exact"},
    {"optimizer": "exact", "train_size": 30, "loss": "squared_hinge"},
    {"optimizer": "exact", "penalty": "elastic_net", "loss": "logistic"},
]


class OneDevice(TorchDispatchMode):
    """Fails, as CUDA would, on an operation that mixes devices. Reading a value fails on meta."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        devices = {tensor.device.type for tensor in tensors if tensor.ndim}
        assert len(devices) <= 1, f"{operation} mixes devices"
        return operation(*args, **(kwargs or {}))


def stack_inputs(keys):
    recipes = [Recipe(weight_decay=decay, epochs=2, **keys) for decay in (0.01, 0.1)]
    dataset = fashion(train=keys.get("train_size", 120), test=20)
    inputs = Inputs(dataset, np.arange(len(dataset)), 0, "cpu", TrialCache(Path("kept")))
    job = Job(recipes, inputs.sides(recipes[0], plain_split(dataset, Split())), 3, seed=0)
    return recipes, job.examples(inputs.table(recipes[0]), "cpu")


def test_the_check_catches_a_stray_tensor():
    with OneDevice(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, 2, device="meta") @ torch.ones(2, 2)


@pytest.mark.parametrize("keys", RECIPES)
def test_training_and_measuring_stay_on_the_device(keys):
    recipes, sides = stack_inputs(keys)
    exact = recipes[0].optimizer == "exact"
    stack = (ExactStack if exact else DescentStack)(recipes, sides, 3, seed=0).to("meta")
    with OneDevice():
        stack.configure_optimizers()
        stack.on_train_start()
        stack.on_train_epoch_start()
        stack.training_step(0)
        made = [value for one in stack.measure(stack.members) for value in one.values()]
        (scores,) = stack.score(stack.members[:1], sides["test"])
        made += per_image(recipes[0].loss, scores, sides["test"].labels, True).values()
        if exact:
            made.append(relative_gap(stack.solver.problem, stack.solver.point))
        else:
            stack.steps.publish()
            made += stack.parameters()
    assert {tensor.device.type for tensor in made} == {"meta"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("keys", RECIPES)
def test_cuda_agrees_with_the_cpu(keys):
    plain = keys | {"dropout": 0, "precision": "float32", "optimizer": Recipe(**keys).optimizer}
    # Dropout's masks differ between devices.
    on_cpu, on_gpu = (fit(*stack_inputs(plain), 3, device=at) for at in ("cpu", "cuda"))
    for one, other in zip(on_cpu, on_gpu, strict=True):
        assert other.measures["objective"] == pytest.approx(one.measures["objective"], rel=0.01)
