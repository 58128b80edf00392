"""What fitgap costs besides training."""

import sys
from pathlib import Path

from benchmarks import work
from benchmarks.timing import show, timed, timed_module


def start_up(root: Path, repeats: int) -> None:
    folder = work.make_project(root / "project", work.LINEAR)
    timed("dvc", "repro", cwd=folder)
    commands = [("dvc", "repro"), (sys.executable, "-c", "import mlflow"), ("fitgap", "--help")]
    rounds = [[timed(*command, cwd=folder) for command in commands] for _ in range(repeats)]
    repro, imports, helps = zip(*rounds, strict=True)
    show("Nothing to do", {"dvc repro": repro, "import mlflow": imports}, "about 2x at most")
    show("Help", {"fitgap --help": helps, "import mlflow": imports}, "immediate")


def tracking(root: Path, repeats: int) -> None:
    """The store exists already, as it does for all but a project's first study."""
    make_store = "from fitgap.tracking.store import Store; Store('fitgap')"
    folder, tracked, untracked = work.ready_to_train(root / "project", work.CONVNET), [], []
    for _ in range(repeats):
        work.forget_training(folder)
        timed(sys.executable, "-c", make_store, cwd=folder)
        tracked.append(work.stage("train", folder))
        work.forget_training(folder)
        untracked.append(timed_module("benchmarks.ours.untracked", cwd=folder))
    show("convnet", {"tracked": tracked, "untracked": untracked}, "1.05x at most")
