"""The method of a study: its sweep, and then all that depends on the best setting."""

import statistics
from collections.abc import Callable, Sequence

import numpy as np

from fitgap.analysis import selection
from fitgap.analysis.calibration import trial_temperature
from fitgap.analysis.selection import Scorer
from fitgap.config.recipe import Recipe
from fitgap.data import splitting
from fitgap.data.dataset import TEST
from fitgap.data.perceptual_hash import hash_images
from fitgap.data.splitting import NO_ROWS, Splits
from fitgap.results import Result, Role, StudyResults
from fitgap.training import search
from fitgap.training.cures import MIN_GROUPS_TO_CHECK_LABELS, try_cures
from fitgap.training.durations import DATA_CHECK_FOLDS
from fitgap.training.plan import PlannedTrial, Planner, user_files_of
from fitgap.training.runner import TrialRunner

TrainSweep = Callable[[Sequence[Recipe]], list[Result]]


def run_study(runner: TrialRunner) -> StudyResults:
    """Trains all of a study's trials, and stores the study in the runner's folder."""
    with runner.progress:
        stored = _train_study(runner)
    stored.save(runner.folder)
    return stored


def _train_study(runner: TrialRunner) -> StudyResults:
    planner = runner.planner
    study, protocol, dataset = planner.study, planner.protocol, planner.dataset

    def train_sweep(recipes: Sequence[Recipe]) -> list[Result]:
        holdout = planner.sweep(recipes, "holdout", planner.splits)
        folds = planner.cross_validation(recipes, "fold", planner.splits)
        results = runner.run(holdout)
        return results + runner.run(folds)

    role = selection.selection_role(protocol)
    results = _sweep_and_search(planner, train_sweep, role)

    if planner.refits:
        validated = [result for result in results if result.trial.role == role]
        all_images = Splits(planner.splits.non_test, NO_ROWS, planner.splits.test)
        diverged = selection.diverged_settings(results)
        results += runner.run(_plan_refit(planner, validated, all_images, diverged))
    if planner.nested:
        for fold, splits in enumerate(planner.outer_folds()):
            results += _run_outer_fold(runner, fold, splits)

    delivered = selection.delivered_trial(results, protocol, _scorer(planner))
    # These test the data and are no part of the sweep, so MLflow is not told of them.
    checks = runner.run(_plan_data_checks(planner, delivered), tracked=False)
    cures, untried_cures = try_cures(runner, results + checks, delivered)

    return StudyResults(
        name=study.name,
        protocol=protocol,
        swept=study.swept,
        searched=study.searched,
        classes=dataset.classes,
        data_digest=dataset.digest,
        input_shape=dataset.inputs.shape[1:],
        preparation=dataset.preprocessing,
        code=user_files_of(study),
        results=results,
        delivered=delivered,
        temperature=trial_temperature(delivered, results, protocol),
        checks=tuple(checks),
        cures=tuple(cures),
        untried=untried_cures,
        image_hashes=hash_images(dataset),
    )


def _scorer(planner: Planner) -> Scorer:
    return Scorer(planner.protocol.metric, planner.dataset.groups)


def _sweep_and_search(planner: Planner, train_sweep: TrainSweep, role: str) -> list[Result]:
    """Trains the study's settings, then searches any `auto` keys by the trials in this role."""
    study = planner.study
    results = train_sweep(study.settings)
    if not study.searched:
        return results
    for _ in range(search.MAX_ROUNDS):
        validated = [result for result in results if result.trial.role == role]
        diverged = selection.diverged_settings(results)
        recipes = []
        for settings in selection.group_settings(validated, _scorer(planner)).values():
            recipes += search.next_recipes(settings, study.searched, diverged)
        if not recipes:
            break
        results += train_sweep(recipes)
    return sorted(results, key=lambda result: [getattr(result.recipe, k) for k in study.searched])


def _plan_refit(
    planner: Planner,
    validated: list[Result],
    splits: Splits,
    diverged: set[str],
    outer_fold: int | None = None,
) -> list[PlannedTrial]:
    """Plans the best setting among `validated` on these splits, or nothing if all diverged."""
    problems = selection.group_settings(validated, _scorer(planner))
    settings = problems[selection.delivered_problem(problems)]
    best = selection.best_setting(settings, planner.protocol.select, diverged)
    if best is None:
        return []
    recipe, last_epoch = best.recipe, None
    if recipe.early_stopping:
        last_epoch = int(statistics.median_high(best.values("epoch")))
    if not planner.refits:
        # An outer fold must estimate the delivered model, which then keeps to train_size.
        splits = planner.limit_train_size(splits, recipe.train_size)
    role: Role = "refit" if outer_fold is None else "outer"
    seed = planner.protocol.seed
    return [planner.trial(recipe, role, splits, seed, None, outer_fold, last_epoch)]


def _run_outer_fold(runner: TrialRunner, fold: int, splits: Splits) -> list[Result]:
    """Repeats the whole procedure, selection included, without this fold's test images."""
    planner = runner.planner
    within = Splits(splits.train, NO_ROWS, NO_ROWS)

    def train_sweep(recipes: Sequence[Recipe]) -> list[Result]:
        plan = planner.cross_validation(recipes, "inner", within, fold)
        return runner.run(plan)

    inner = _sweep_and_search(planner, train_sweep, "inner")
    refit = _plan_refit(planner, inner, splits, set(), fold)
    return inner + runner.run(refit)


def _plan_data_checks(planner: Planner, delivered: Result | None) -> list[PlannedTrial]:
    """Plans the delivered setting again on other splits, which tell about the data."""
    # A study that withholds images or spoils labels is about that, and not about these data.
    if delivered is None or delivered.recipe.train_size or delivered.recipe.label_noise:
        return []
    recipe, seed = delivered.recipe, delivered.trial.seed
    last_epoch = int(delivered.measure("epoch")) if recipe.early_stopping else None
    folds_by_role: dict[Role, list[Splits]] = {
        "mixed": _splits_ignoring_siblings(planner, delivered),
        "doubt": _folds_for_label_check(planner, delivered),
    }
    return [
        planner.trial(recipe, role, splits, seed, fold, None, last_epoch)
        for role, folds in folds_by_role.items()
        for fold, splits in enumerate(map(planner.copies.without_requested_leaks, folds))
    ]


def _splits_ignoring_siblings(planner: Planner, delivered: Result) -> list[Splits]:
    """Returns the splits that ignoring siblings would give, to show how much that flatters."""
    dataset, config = planner.dataset, planner.split_config
    ungrouped = dataset.without_siblings
    if not ungrouped or not dataset.siblings_matter or TEST in dataset.source_splits:
        return []
    splits = splitting.holdout_split(ungrouped, config)
    if planner.nested:
        count = planner.protocol.folds or DATA_CHECK_FOLDS
        folds = splitting.folds(ungrouped, splits, count, config)
        return [Splits(fold.train, NO_ROWS, fold.validation) for fold in folds]
    train = splits.non_test if delivered.trial.role == "refit" else splits.train
    return [Splits(train, NO_ROWS, splits.test)]


def _folds_for_label_check(planner: Planner, delivered: Result) -> list[Splits]:
    """Returns folds in which each label is judged by a model that has not seen it."""
    # Runs are parted here, or the images of an unusual sitting would all seem wrongly labelled.
    dataset, rows = planner.dataset.without_runs or planner.dataset, planner.splits.non_test
    own_folds_serve = planner.protocol.folds and dataset is planner.dataset
    # Only solving is cheap enough to do unasked.
    if own_folds_serve or delivered.recipe.optimizer != "exact" or not dataset.is_user_data:
        return []
    if len(np.unique(dataset.split_keys[dataset.scorable(rows)])) < MIN_GROUPS_TO_CHECK_LABELS:
        return []
    within = Splits(rows, NO_ROWS, NO_ROWS)
    return splitting.folds(dataset, within, DATA_CHECK_FOLDS, planner.split_config)
