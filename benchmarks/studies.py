"""A study trained in this process, as the report sees it, without drawing the report."""

import tempfile
from pathlib import Path
from typing import Any

from fitgap.analysis.study import StudyAnalysis
from fitgap.config.params import SplitConfig
from fitgap.config.parsing import parse_study
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import holdout_split
from fitgap.training import machine
from fitgap.training.cache import TrialCache
from fitgap.training.plan import Planner
from fitgap.training.study import run_study
from fitgap.training.trainer import StackTrainer
from fitgap.training.workers.local import ThisProcess


def trained(
    root: Path, dataset: Dataset, keys: dict[str, Any], split: SplitConfig
) -> StudyAnalysis:
    """Studies with one `root` share their features and trials."""
    machine.use_threads(None)
    splits, folder = holdout_split(dataset, split), Path(tempfile.mkdtemp(dir=root))
    planner = Planner(parse_study("study", keys), dataset, splits, split)
    trainer = StackTrainer(planner, folder, ThisProcess("cpu"), TrialCache(root / "kept"), 1e9)
    return StudyAnalysis(run_study(trainer), dataset, splits)
