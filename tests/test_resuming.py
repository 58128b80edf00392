"""Finished and half-finished trials survive interruptions and damage."""

import errno
import random
import shutil
from pathlib import Path

import pytest

from fitgap import cli
from fitgap.commands.upkeep import prune
from fitgap.config.params import SplitConfig
from fitgap.config.parsing import parse_study
from fitgap.data.dataset import Dataset
from fitgap.errors import DamagedFileError
from fitgap.results import StudyResults
from fitgap.training import fused_linear
from fitgap.training.cache import TrialCache
from fitgap.training.module import GradientDescent
from projects import run_stages
from support import fashion, run_study

DECAYS = {"weight_decay": [1e-3, 0.03, 1]}
SGD = {"epochs": 4, "batch_size": 30, "sweep": DECAYS}
STUDIES = {
    "exact": {"sweep": DECAYS},
    "exact with L1": {"penalty": "l1", "max_iterations": 30, "sweep": DECAYS},
    "linear": SGD,
    "linear with L1": SGD | {"penalty": "l1", "folds": 2, "refit": True},
    "convnet": SGD | {"model": "convnet", "channels": 4, "batch_norm": True, "augment": True},
    "mlp": SGD | {"model": "mlp", "optimizer": "adamw", "dropout": 0.2, "early_stopping": 1},
}
DATA = {"source": "xor", "samples": 100}


class Interrupted(Exception):
    pass


class InterruptingTracker:
    """Counts the events of training, and raises at a given one."""

    def __init__(self, stop_at=None):
        self.events, self.trained, self.stop_at = 0, [], stop_at

    def log_epoch(self, trial, metrics):
        self.events += 1
        if self.events == self.stop_at:
            raise Interrupted

    def log_result(self, result):
        self.trained.append(result.recipe.weight_decay)
        self.log_epoch(result.trial, None)


def run(keys, cache, tracker=None):
    study, dataset = parse_study("study", keys), fashion(train=120, test=30)
    analysis = run_study(
        dataset, study, SplitConfig(), cache=cache, checkpoint_seconds=0, tracker=tracker
    )
    return [result.digest for result in analysis.stored.results]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", STUDIES)
def test_an_interrupted_study_ends_with_the_bytes_of_an_unbroken_one(name):
    unbroken = run(STUDIES[name], TrialCache(Path("unbroken")), whole := InterruptingTracker())
    # The last point lies between the saving of two trials.
    for stop in [*random.Random(0).sample(range(1, whole.events - 2), 2), whole.events - 2]:
        cache = TrialCache(Path(f"broken at {stop}"))
        with pytest.raises(Interrupted):
            run(STUDIES[name], cache, InterruptingTracker(stop))
        assert run(STUDIES[name], cache) == unbroken
        assert list(cache.stacks.iterdir()) == []


@pytest.mark.parametrize(
    ("keys", "module", "update", "members_per_call"),
    [
        (SGD, fused_linear.FusedLinear, "update_all", 3),
        (SGD | {"model": "mlp"}, GradientDescent, "update", 1),
    ],
)
def test_training_goes_on_from_a_checkpoint_unless_it_is_damaged(
    monkeypatch, keys, module, update, members_per_call
):
    calls, original = [], getattr(module, update)
    monkeypatch.setattr(module, update, lambda *arguments: calls.append(original(*arguments)))
    monkeypatch.setattr(fused_linear, "BATCHES_PER_STEP", 1)

    def batches_taken():
        return len(calls) * members_per_call / 3

    unbroken = run(keys, TrialCache(Path("unbroken")))
    whole = batches_taken()
    # It stops after the third of four epochs, whose last batch follows the last checkpoint.
    for damaged, expected in ((False, whole // 4 + 1), (True, whole)):
        cache = TrialCache(Path(f"damaged: {damaged}"))
        with pytest.raises(Interrupted):
            run(keys, cache, InterruptingTracker(stop_at=7))
        if damaged:
            flip_a_bit(next(cache.stacks.glob("*.ckpt")))
        calls.clear()
        assert (run(keys, cache), batches_taken()) == (unbroken, expected)


def test_only_new_or_damaged_trials_are_trained():
    cache, more = TrialCache(Path("kept")), {"sweep": {"weight_decay": [1e-3, 0.03, 0.1, 1]}}
    before = run(SGD, cache)
    after = run(SGD | more, cache, tracker := InterruptingTracker())
    assert (tracker.trained, after[:2] + after[3:]) == ([0.1], before)
    flip_a_bit(next(cache.trials.glob("*/weights.safetensors")))
    run(SGD | more, cache, tracker := InterruptingTracker())
    assert len(tracker.trained) == 1
    run(SGD, TrialCache(Path("kept"), write_only=True), tracker := InterruptingTracker())
    assert len(tracker.trained) == 3


def test_pulled_models_are_kept_and_pruning_spares_them(capsys):
    run_stages(tracked=False, data=DATA, studies={"a": {"sweep": DECAYS}})
    shutil.rmtree(".fitgap")
    capsys.readouterr()
    run_stages(tracked=False, data=DATA, studies={"a": {"sweep": {"weight_decay": [1, 2]}}})
    printed = capsys.readouterr().err
    assert "1 trial already trained" in printed
    assert "1 trial on" in printed
    assert prune(dry_run=True).endswith("(2).")
    assert len(list(Path(".fitgap/trials").iterdir())) == 4
    Path("models/a").rename("not copied back yet")
    assert prune(dry_run=False).endswith("checkpoints stay. Not finished: a.")
    assert len(list(Path(".fitgap/trials").iterdir())) == 4
    Path("not copied back yet").rename("models/a")
    prune(dry_run=False)
    left = {path.name for path in Path(".fitgap/trials").iterdir()}
    assert left == {path.name for path in Path("models/a").glob("t*")}


def test_damage_to_any_stored_file_is_named_and_never_read():
    run_stages(tracked=False, data=DATA, studies={"a": {}})
    for folder, load in (("models/a", StudyResults.load), ("data/decoded", Dataset.load)):
        for path in Path(folder).rglob("*.*"):
            content = path.read_bytes()
            flip_a_bit(path)
            with pytest.raises(DamagedFileError):
                load(Path(folder))
            path.write_bytes(content)


@pytest.mark.parametrize("writes", [0, 3, 6])
def test_a_full_disk_is_named_and_costs_no_result(monkeypatch, capsys, writes):
    project = run_stages(tracked=False, data=DATA, studies={"a": {"sweep": DECAYS}})
    whole, write, writes_left = project.files("models"), Path.write_bytes, iter(range(writes))
    for folder in ("models", ".fitgap"):
        shutil.rmtree(folder)

    def until_full(path, content):
        if next(writes_left, None) is None:
            write(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", until_full)
        patch.setattr(cli, "app", lambda **_: run_stages(tracked=False))
        with pytest.raises(SystemExit, match="2"):
            cli.main()
    assert "The disk is full" in capsys.readouterr().err
    assert run_stages(tracked=False).files("models") == whole
