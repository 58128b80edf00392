"""Device placement: on the meta device everywhere, and on CUDA where there is a GPU."""

import dataclasses
import io
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fitgap.config.params import RunConfig, SplitConfig
from fitgap.config.parsing import parse_study
from fitgap.config.recipe import Recipe
from fitgap.data.splitting import holdout_split
from fitgap.errors import UserError
from fitgap.models import features
from fitgap.models.encoder import Encoder
from fitgap.models.outputs import per_image_results
from fitgap.training import hardware
from fitgap.training.cache import TrialCache
from fitgap.training.evaluation import compute_metrics, predict
from fitgap.training.fit import StackJob, build_module, fit
from fitgap.training.inputs import StudyInputs
from fitgap.training.module import GradientDescent
from fitgap.training.plan import Planner
from fitgap.training.runner import member_bytes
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
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device.type for tensor in tensors if tensor.ndim}
        assert len(devices) <= 1, f"{operation} mixes devices"
        return operation(*args, **(kwargs or {}))


def make_job(keys):
    study = parse_study("a", keys | {"epochs": 2, "sweep": {"weight_decay": [0.01, 0.1]}})
    dataset = fashion(train=keys.get("train_size", 120), test=20)
    splits = holdout_split(dataset, SplitConfig())
    planner = Planner(study, dataset, splits, SplitConfig())
    inputs, recipe = StudyInputs(planner, "cpu", TrialCache(Path("cache"))), study.settings[0]
    return StackJob(
        list(study.settings), inputs.table(recipe), inputs.split_rows(recipe, splits), 3
    )


def take_a_step(stack):
    """Does by hand what Lightning would, since it cannot train on the meta device."""
    stack.training_step(next(iter(stack.train_dataloader())))
    stack.flush_updates()


def evaluate(stack):
    """Returns every metric's tensor."""
    logits = {name: predict(stack, stack.members, split) for name, split in stack.splits.items()}
    rows = compute_metrics(stack, stack.members, logits)
    return [tensor for row in (*rows, stack.solver_metrics()) for tensor in row.values()]


def test_the_check_catches_a_stray_tensor():
    with OneDevice(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, 2, device="meta") @ torch.ones(2, 2)


@pytest.mark.parametrize("keys", RECIPES)
def test_training_and_evaluation_stay_on_the_device(keys):
    stack = build_module(make_job(keys), "cpu").to("meta")
    with OneDevice():
        stack.configure_optimizers()
        take_a_step(stack)
        tensors = [*evaluate(stack), *stack.parameters()]
        test = stack.splits["test"]
        (logits,) = predict(stack, stack.members[:1], test)
        tensors += per_image_results(stack.recipe.loss, logits, test.labels, True).values()
    assert {tensor.device.type for tensor in tensors} == {"meta"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("keys", RECIPES)
def test_cuda_agrees_with_the_cpu(keys):
    # Dropout's masks differ between devices.
    plain = keys | {"dropout": 0, "precision": "float32", "optimizer": Recipe(**keys).optimizer}
    job = make_job(plain)
    for on_cpu, on_gpu in zip(fit(job, "cpu"), fit(job, "cuda"), strict=True):
        assert on_gpu.measures["objective"] == pytest.approx(on_cpu.measures["objective"], rel=0.01)


@pytest.mark.usefixtures("tiny_networks")
@pytest.mark.parametrize("name", TINY_NETWORKS[:2])
def test_encoders_and_fine_tuning_stay_on_the_device(name):
    job = make_job({"model": name, "encoder_size": 32, "augment": ["crop"]})
    stack = build_module(job, "cpu").to("meta")
    encoder = Encoder.load(name, 32, (8, 8, 1), "middle", format_1=False).to("meta")
    with OneDevice():
        stack.configure_optimizers()
        take_a_step(stack)
        tensors = [*evaluate(stack), encoder(stack.train_images.read(slice(2)))]
    assert {tensor.device.type for tensor in tensors} == {"meta"}


def test_an_encoder_on_a_gpu_computes_in_full_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    features.build_extractor(Recipe(features=TINY_NETWORKS[0], encoder_size=32), "cuda")
    assert not torch.backends.cudnn.allow_tf32


def test_a_resumed_adamw_counts_its_steps_on_the_host():
    stack = build_module(make_job({"model": "mlp", "optimizer": "adamw"}), "cpu")
    stack.configure_optimizers()
    take_a_step(stack)
    saved = io.BytesIO()
    torch.save(stack.optimizer_state(), saved)
    saved.seek(0)

    stack.to("meta").configure_optimizers()
    stack.load_optimizer_state(torch.load(saved, "cpu"))
    with OneDevice():
        take_a_step(stack)
    states = stack.members[0].optimizer.state.values()
    assert {float(state["step"]) for state in states} == {2}
    assert {state["exp_avg"].device.type for state in states} == {"meta"}


def test_a_stack_that_outgrows_the_memory_is_halved_and_learns_the_same(monkeypatch):
    job = make_job({"model": "mlp"})
    job = dataclasses.replace(job, recipes=[*job.recipes, job.recipes[0].with_decay(1)])
    whole = fit(job)
    configure_optimizers, max_members = GradientDescent.configure_optimizers, 1

    def fail_if_too_large(stack):
        if len(stack.members) > max_members:
            raise torch.OutOfMemoryError
        return configure_optimizers(stack)

    monkeypatch.setattr(GradientDescent, "configure_optimizers", fail_if_too_large)
    logged = []
    halved = fit(job, log_epoch=lambda member, _: logged.append(member))
    assert [output.history for output in halved] == [output.history for output in whole]
    assert logged == [0, 0, 1, 1, 2, 2]
    max_members = 0
    with pytest.raises(UserError, match="lower batch_size"):
        fit(job)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose CUDA fails")
def test_a_gpu_that_is_counted_but_cannot_compute_is_passed_over_in_one_line(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(hardware, "gpu_fault", hardware.gpu_fault.__wrapped__)
    assert hardware.choose_device(RunConfig()) == "cpu"
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Using the CPU, since the GPU failed a first operation (")
    with pytest.raises(UserError, match="cuda, but the GPU failed"):
        hardware.choose_device(RunConfig(device="cuda"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    chosen = [hardware.choose_device(RunConfig(device=name)) for name in ("auto", "mps")]
    assert chosen == ["cpu", "mps"]


def test_a_members_memory_counts_its_activations():
    small, large = (Recipe(model="convnet", batch_size=size) for size in (4, 400))
    sizes = [member_bytes(recipe, (64, 64, 3), 100, 2) for recipe in (small, large)]
    assert sizes[1] - sizes[0] > 396 * 16 * 64 * 64 * 4
