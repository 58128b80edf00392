"""Device placement: on the meta device everywhere, and on CUDA where there is a GPU."""

import io
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fitgap.config.params import RunConfig, SplitConfig
from fitgap.config.recipe import Recipe
from fitgap.data.splitting import holdout_split
from fitgap.errors import UserError
from fitgap.models import features
from fitgap.models.encoder import Encoder, fed_network
from fitgap.models.outputs import per_image
from fitgap.training import machine, optimizers
from fitgap.training.cache import TrialCache
from fitgap.training.exact.certificate import relative_gap
from fitgap.training.exact.stack import ExactStack
from fitgap.training.fine_tuning import TuningStack
from fitgap.training.fit import fit
from fitgap.training.inputs import Inputs
from fitgap.training.job import Job
from fitgap.training.stacking import trial_bytes
from fitgap.training.step import DescentStack
from support import TINY_NETWORKS, fashion

RECIPES = [
    {"model": "convnet", "batch_norm": True, "dropout": 0.2, "augment": True, "label_noise": 0.1},
    {"model": "mlp", "optimizer": "adamw", "class_weight": "balanced", "label_smoothing": 0.1},
    {"model": "convnet", "augment": ["crop", "brightness", "vertical_flip", "turn"]},
    {"optimizer": "exact", "class_weight": "adjusted"},
    {"loss": "hinge", "penalty": "l1"},
    {"optimizer": "sgd"},
    {"optimizer": "sgd", "dropout": 0.2},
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
    job = Job(recipes, inputs.splits(recipes[0], holdout_split(dataset, SplitConfig())), 3, seed=0)
    return recipes, job.examples(inputs.table(recipes[0]), "cpu")


def test_the_check_catches_a_stray_tensor():
    with OneDevice(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, 2, device="meta") @ torch.ones(2, 2)


@pytest.mark.parametrize("keys", RECIPES)
def test_training_and_measuring_stay_on_the_device(keys):
    recipes, splits = stack_inputs(keys)
    exact = recipes[0].optimizer == "exact"
    stack = (ExactStack if exact else DescentStack)(recipes, splits, 3, seed=0).to("meta")
    with OneDevice():
        stack.configure_optimizers()
        stack.on_train_start()
        stack.on_train_epoch_start()
        stack.training_step(0)
        made = [value for one in stack.measure(stack.members) for value in one.values()]
        (scores,) = stack.score(stack.members[:1], splits["test"])
        made += per_image(recipes[0].loss, scores, splits["test"].labels, True).values()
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


@pytest.mark.usefixtures("tiny_networks")
@pytest.mark.parametrize("name", TINY_NETWORKS[:2])
def test_encoders_and_fine_tuning_stay_on_the_device(name):
    recipes, splits = stack_inputs({"model": name, "encoder_size": 32, "augment": ["crop"]})
    stack = TuningStack(recipes, splits, 3, seed=0).to("meta")
    encoder = Encoder(*fed_network(name, 32, (8, 8, 1)), middle=True).to("meta")
    with OneDevice():
        stack.on_train_start()
        stack.on_train_epoch_start()
        stack.training_step(0)
        made = [value for one in stack.measure(stack.members) for value in one.values()]
        made.append(encoder(stack.images[0].read(slice(2))))
    assert {tensor.device.type for tensor in made} == {"meta"}


def test_an_encoder_on_a_gpu_computes_in_full_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    features.encoder(TINY_NETWORKS[0], 32, "cuda")
    assert not torch.backends.cudnn.allow_tf32


def test_a_resumed_adamw_counts_its_steps_on_the_host(monkeypatch):
    stack = DescentStack(*stack_inputs({"model": "mlp", "optimizer": "adamw"}), 3, seed=0)
    stack.on_train_start()
    stack.on_train_epoch_start()
    stack.training_step(0)
    taken, saved = stack.steps_done, io.BytesIO()
    torch.save(stack.progress_state(), saved)
    saved.seek(0)
    stack.to("meta").begin()
    stack.restore_progress(torch.load(saved, "meta"))
    monkeypatch.setattr(optimizers, "adamw", adamw := Mock())
    stack.on_train_epoch_start()
    stack.training_step(0)
    assert {float(count) for count in adamw.call_args_list[0].args[5]} == {taken}


def test_a_stack_that_outgrows_the_memory_is_halved_and_learns_the_same(monkeypatch):
    recipes, splits = stack_inputs({"model": "mlp"})
    recipes += [recipes[0].with_decay(1)]
    whole, begin, room, told = fit(recipes, splits, 3), DescentStack.begin, 1, []

    def within_memory(stack):
        if len(stack.members) > room:
            raise torch.OutOfMemoryError
        begin(stack)

    monkeypatch.setattr(DescentStack, "begin", within_memory)
    halved = fit(recipes, splits, 3, listener=lambda position, _: told.append(position))
    assert [one.history for one in halved] == [one.history for one in whole]
    assert told == [0, 0, 1, 1, 2, 2]
    room = 0
    with pytest.raises(UserError, match="lower batch_size"):
        fit(recipes, splits, 3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose CUDA fails")
def test_a_card_that_is_counted_but_cannot_compute_is_passed_over_in_one_line(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(machine, "gpu_fault", machine.gpu_fault.__wrapped__)
    assert machine.choose_device(RunConfig()) == "cpu"
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Using the CPU, since the GPU failed a first operation (")
    with pytest.raises(UserError, match="cuda, but the GPU failed"):
        machine.choose_device(RunConfig(device="cuda"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [machine.choose_device(RunConfig(device=at)) for at in ("auto", "mps")] == ["cpu", "mps"]


def test_a_stacks_size_counts_what_a_batch_leaves_behind():
    small, large = (Recipe(model="convnet", batch_size=size) for size in (4, 400))
    sizes = [trial_bytes(one, (64, 64, 3), 100, 2) for one in (small, large)]
    assert sizes[1] - sizes[0] > 396 * 16 * 64 * 64 * 4
