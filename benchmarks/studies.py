"""A study trained in this process, as the report sees it, without drawing the report."""

import tempfile
from pathlib import Path
from typing import Any

from fitgap.data.dataset import Dataset
from fitgap.data.splitting import plain_split
from fitgap.project.cache import TrialCache
from fitgap.reporting.study import StudyView
from fitgap.settings.params import Split
from fitgap.settings.reading import parse_study
from fitgap.training import machine
from fitgap.training.plan import Planner
from fitgap.training.study import run_study
from fitgap.training.trainer import StackTrainer
from fitgap.training.workers.local import ThisProcess


def trained(root: Path, dataset: Dataset, keys: dict[str, Any], split: Split) -> StudyView:
    """Studies with one `root` share their features and trials."""
    machine.use_threads(None)
    sides, folder = plain_split(dataset, split), Path(tempfile.mkdtemp(dir=root))
    planner = Planner(parse_study("study", keys), dataset, sides, split)
    trainer = StackTrainer(planner, folder, ThisProcess("cpu"), TrialCache(root / "kept"), 1e9)
    return StudyView(run_study(trainer), dataset, sides)
