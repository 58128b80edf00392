"""Finished and half-finished work, kept through interruptions and damage."""

import errno
import random
import shutil
from pathlib import Path

import pytest

from fitgap import cli
from fitgap.config.params import SplitConfig
from fitgap.config.parsing import parse_study
from fitgap.data.dataset import Dataset
from fitgap.errors import DamagedFileError
from fitgap.results import StudyResults
from fitgap.training.cache import TrialCache, prune
from fitgap.training.fused import FusedSteps
from projects import run_stages
from support import fashion, run_study

DECAYS = {"weight_decay": [1e-3, 0.03, 1]}
DESCENT = {"epochs": 4, "batch_size": 30, "sweep": DECAYS}
STUDIES = {
    "exact": {"sweep": DECAYS},
    "exact with L1": {"penalty": "l1", "max_iterations": 30, "sweep": DECAYS},
    "linear": DESCENT,
    "linear with L1": DESCENT | {"penalty": "l1", "folds": 2, "refit": True},
    "convnet": DESCENT | {"model": "convnet", "channels": 4, "batch_norm": True, "augment": True},
    "mlp": DESCENT | {"model": "mlp", "optimizer": "adamw", "dropout": 0.2, "early_stopping": 1},
}
DATA = {"source": "xor", "samples": 100}


class Interrupted(Exception):
    pass


class Watcher:
    """Notes what it is told, and interrupts at a given event."""

    def __init__(self, stop_at=None):
        self.events, self.trained, self.stop_at = 0, [], stop_at

    def log_epoch(self, trial, record):
        self.events += 1
        if self.events == self.stop_at:
            raise Interrupted

    def log_result(self, result):
        self.trained.append(result.recipe.weight_decay)
        self.log_epoch(result.trial, None)


def run(keys, kept, watcher=None):
    study, dataset = parse_study("study", keys), fashion(train=120, test=30)
    view = run_study(
        dataset, study, SplitConfig(), kept=kept, checkpoint_seconds=0, watcher=watcher
    )
    return [result.digest for result in view.stored.results]


def spoil(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", STUDIES)
def test_an_interrupted_study_ends_with_the_bytes_of_an_unbroken_one(name):
    unbroken = run(STUDIES[name], TrialCache(Path("unbroken")), whole := Watcher())
    # The last point lies between the saving of two trials.
    for stop in [*random.Random(0).sample(range(1, whole.events - 2), 2), whole.events - 2]:
        kept = TrialCache(Path(f"broken at {stop}"))
        with pytest.raises(Interrupted):
            run(STUDIES[name], kept, Watcher(stop))
        assert run(STUDIES[name], kept) == unbroken
        assert list(kept.stacks.iterdir()) == []


def test_training_goes_on_from_a_checkpoint_unless_it_is_damaged(monkeypatch):
    steps, take = [], FusedSteps.take
    monkeypatch.setattr(FusedSteps, "take", lambda *given: steps.append(take(*given)))
    unbroken, whole = run(DESCENT, TrialCache(Path("unbroken"))), len(steps)
    for damaged, expected in ((False, whole // 4 + 1), (True, whole)):
        kept = TrialCache(Path(f"damaged: {damaged}"))
        with pytest.raises(Interrupted):
            run(DESCENT, kept, Watcher(stop_at=7))
        if damaged:
            spoil(next(kept.stacks.glob("*.checkpoint")))
        steps.clear()
        assert (run(DESCENT, kept), len(steps)) == (unbroken, expected)


def test_only_new_or_damaged_trials_are_trained():
    kept, more = TrialCache(Path("kept")), {"sweep": {"weight_decay": [1e-3, 0.03, 0.1, 1]}}
    before = run(DESCENT, kept)
    after = run(DESCENT | more, kept, watcher := Watcher())
    assert (watcher.trained, after[:2] + after[3:]) == ([0.1], before)
    spoil(next(kept.trials.glob("*/weights.safetensors")))
    run(DESCENT | more, kept, watcher := Watcher())
    assert len(watcher.trained) == 1
    run(DESCENT, TrialCache(Path("kept"), fresh=True), watcher := Watcher())
    assert len(watcher.trained) == 3


def test_pulled_models_are_kept_and_pruning_spares_them(capsys):
    run_stages(tracked=False, data=DATA, studies={"a": {"sweep": DECAYS}})
    shutil.rmtree(".fitgap")
    capsys.readouterr()
    run_stages(tracked=False, data=DATA, studies={"a": {"sweep": {"weight_decay": [1, 2]}}})
    said = capsys.readouterr().err
    assert "1 trial kept from before" in said
    assert "1 trial on" in said
    assert prune(dry_run=True).endswith("(2).")
    assert len(list(Path(".fitgap/trials").iterdir())) == 4
    Path("models/a").rename("not copied back yet")
    assert prune(False, studies=["a"]).endswith("checkpoints stay. Not finished: a.")
    assert len(list(Path(".fitgap/trials").iterdir())) == 4
    Path("not copied back yet").rename("models/a")
    prune(dry_run=False, studies=["a"])
    left = {path.name for path in Path(".fitgap/trials").iterdir()}
    assert left == {path.name for path in Path("models/a").glob("t*")}


def test_damage_to_any_stored_file_is_named_and_never_read():
    run_stages(tracked=False, data=DATA, studies={"a": {}})
    for folder, load in (("models/a", StudyResults.load), ("data/decoded", Dataset.load)):
        for path in Path(folder).rglob("*.*"):
            content = path.read_bytes()
            spoil(path)
            with pytest.raises(DamagedFileError):
                load(Path(folder))
            path.write_bytes(content)


@pytest.mark.parametrize("writes", [0, 3, 6])
def test_a_full_disk_is_named_and_costs_no_result(monkeypatch, capsys, writes):
    project = run_stages(tracked=False, data=DATA, studies={"a": {"sweep": DECAYS}})
    whole, write, room = project.files("models"), Path.write_bytes, iter(range(writes))
    for folder in ("models", ".fitgap"):
        shutil.rmtree(folder)

    def until_full(path, content):
        if next(room, None) is None:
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
