"""Trains one study of a project, wherever its `run` section says."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from fitgap import project, user_code
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import Sides
from fitgap.kept import Kept
from fitgap.params import Params, Run
from fitgap.training import machine
from fitgap.training.features import check_encoder
from fitgap.training.plan import Planner
from fitgap.training.processes import one_process_each
from fitgap.training.runner import Runner
from fitgap.training.trainer import StackTrainer, Watcher
from fitgap.training.workers import ThisProcess, Workers


def _workers(run: Run, users_code: dict[str, bytes]) -> AbstractContextManager[Workers]:
    if run.ray_address:
        from fitgap.training.cluster import connected

        return connected(run, users_code)
    device = machine.choose_device(run)
    if device == "cuda" and len(cards := machine.cards()) > 1:
        return one_process_each(device, cards)
    return nullcontext(ThisProcess(device))


def _check(planners: Iterable[Planner]) -> None:
    for planner in planners:
        planner.check()
        for reference in planner.users_code:
            user_code.load_function(reference)
        for encoder in {one.features for one in planner.study.settings if one.uses_encoder}:
            check_encoder(encoder)


def train_study(
    params: Params, name: str, dataset: Dataset, sides: Sides, watcher: Watcher | None = None
) -> None:
    machine.use_threads(params.run.workers)
    planners = {
        study.name: Planner(study, dataset, sides, params.split)
        for study in params.studies.values()
    }
    # All studies, so that a mistake in the last is not found after the others have trained.
    _check(planners.values())
    planner, seconds = planners[name], params.run.checkpoint_seconds
    with _workers(params.run, planner.users_files) as workers:
        folder, kept = project.MODELS / name, Kept.in_project()
        Runner(planner, StackTrainer(planner, folder, workers, kept, seconds, watcher)).run()
