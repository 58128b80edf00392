"""One progress bar for a whole study.

Work is counted in the seconds that `durations` expects it to take. The bar compares those with
the clock, so only their proportions matter.
"""

import time
from collections.abc import Collection, Sequence
from typing import Self

from fitgap.config.recipe import Recipe
from fitgap.data.splitting import Splits
from fitgap.results import Role
from fitgap.training.durations import Durations, Phase, SplitSizes, expected_epochs
from fitgap.training.plan import PlannedTrial, Planner
from fitgap.utils.console import ProgressBar, echo
from fitgap.utils.formatting import count, duration

# The phase of each kind of trial, and what the console calls it.
STEPS: dict[Role, tuple[Phase, str]] = {
    "holdout": ("sweep", "trying each setting"),
    "fold": ("sweep", "trying each setting"),
    "refit": ("sweep", "training the best setting"),
    "inner": ("outer folds", "testing on each fold in turn"),
    "outer": ("outer folds", "testing on each fold in turn"),
    "mixed": ("checks", "checking the data"),
    "doubt": ("checks", "checking the data"),
    "curve": ("cures", "measuring what more images would give"),
    "screen": ("cures", "trying cures"),
    "cure": ("cures", "trying cures"),
}
FEATURES_STEP = "computing features"


class StudyProgress:
    """Shows the bar while it is entered, and then says in a line what was trained."""

    def __init__(self, planner: Planner, workers: str) -> None:
        """`workers` says where the trials train, such as "the CPU"."""
        self._name, self._workers = planner.study.name, workers
        dataset = planner.dataset
        self._durations = Durations(dataset.inputs.shape[1:], len(dataset.classes))
        # What is expected of the current phase, which comes first, and of the later ones.
        self._forecast = self._durations.forecast(
            planner.study, _sizes(planner.splits), len(planner.used_rows), planner.outer_fold_count
        )
        self._bar = ProgressBar(self._name, sum(self._forecast.values()))
        self._step = ""
        # For each stack of the current plan: its trials, its whole work, and the work left.
        self._stacks: Sequence[Sequence[PlannedTrial]] = []
        self._stack_work: list[float] = []
        self._work_left: list[float] = []
        self._num_trained = self._num_cached = 0
        self._start = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.__enter__()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._bar.__exit__()
        if error_type:
            return
        parts = []
        if self._num_trained:
            took = duration(time.monotonic() - self._start)
            parts.append(
                f"trained {count(self._num_trained, 'trial')} on {self._workers} in {took}"
            )
        if self._num_cached:
            parts.append(f"{count(self._num_cached, 'trial')} already trained")
        echo(f"{self._name}: {', '.join(parts)}")

    def begin_plan(self, plan: Sequence[PlannedTrial], finished: Collection[str]) -> None:
        """`finished` holds the ids of the trials that need no training."""
        if not plan:
            return
        phase, self._step = STEPS[plan[0].trial.role]
        for earlier in list(self._forecast):
            if earlier == phase:
                break
            del self._forecast[earlier]
        cached = [planned for planned in plan if planned.trial.id in finished]
        self._num_cached += len(cached)
        self._advance(done=0, skipped=sum(self._work_of([planned]) for planned in cached))

    def report_features(self, recipe: Recipe, num_computed: int, num_cached: int) -> None:
        if not num_cached:
            self._begin_step(FEATURES_STEP)
        work = self._durations.feature_seconds(recipe)
        # Only the sweep's features were forecast.
        skipped = num_cached * work if "sweep" in self._forecast else 0
        self._advance(num_computed * work, skipped)

    def begin_stacks(self, stacks: Sequence[Sequence[PlannedTrial]]) -> None:
        self._stacks, self._stack_work = stacks, [self._work_of(stack) for stack in stacks]
        self._work_left = list(self._stack_work)
        if stacks:
            self._begin_step(self._step)

    def report_epochs(self, stack: int, epochs: float) -> None:
        first = self._stacks[stack][0]
        self._advance_stack(
            stack, epochs / (first.last_epoch or expected_epochs(first.trial.recipe))
        )

    def end_stack(self, stack: int) -> None:
        self._num_trained += len(self._stacks[stack])
        self._advance_stack(stack, 1)

    def _work_of(self, stack: Sequence[PlannedTrial]) -> float:
        recipes = [planned.trial.recipe for planned in stack]
        return self._durations.stack_seconds(recipes, _sizes(stack[0].splits))

    def _begin_step(self, step: str) -> None:
        title = f"{self._name}: {step}"
        if title != self._bar.title:
            self._bar.begin_step(title)

    def _advance_stack(self, stack: int, fraction_done: float) -> None:
        left = min(self._work_left[stack], self._stack_work[stack] * max(0, 1 - fraction_done))
        done, self._work_left[stack] = self._work_left[stack] - left, left
        self._advance(done)

    def _advance(self, done: float, skipped: float = 0) -> None:
        phase, *later = self._forecast
        self._forecast[phase] -= done + skipped
        # A search, or the cures, can take longer than was forecast.
        left = max(self._forecast[phase], sum(self._work_left))
        left += sum(self._forecast[name] for name in later)
        self._bar.total = self._bar.done + done + left
        self._bar.update(self._bar.done + done)


def _sizes(splits: Splits) -> SplitSizes:
    return SplitSizes(len(splits.train), len(splits.validation), len(splits.test))
