"""Earlier ways into training."""

from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np

from fitgap.data.dataset import Dataset
from fitgap.data.splitting import Sides
from fitgap.learning.member import Member
from fitgap.learning.sgd import step
from fitgap.results import StudyResults
from fitgap.settings.params import Params
from fitgap.training.plan import Planner
from fitgap.training.study import run_study
from fitgap.training.trainer import StackTrainer, Watcher, open_trainer


class Runner:
    def __init__(self, planner: Planner, trainer: StackTrainer) -> None:
        self.planner, self.trainer = planner, trainer

    def run(self) -> StudyResults:
        return run_study(self.trainer)


class Side(dict[str, np.ndarray]):
    def __init__(self, rows: np.ndarray, targets: dict[str, np.ndarray]) -> None:
        super().__init__(rows=rows, **targets)
        self.rows, self.targets = rows, targets


class Steps(step.Steps):
    def __init__(self, members: Sequence[Member], lanes: Executor) -> None:
        super().__init__(members, lanes)


def train_study(
    params: Params, name: str, dataset: Dataset, sides: Sides, watcher: Watcher | None = None
) -> None:
    with open_trainer(params, name, dataset, sides, watcher) as trainer:
        run_study(trainer)
