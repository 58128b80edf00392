"""The method of a study: its sweep, then whatever depends on the winner."""

import functools
import statistics
from collections.abc import Callable, Sequence

from fitgap.analysis import choice, held_out
from fitgap.config.recipe import Recipe
from fitgap.data.splitting import NO_ROWS, Splits
from fitgap.results import Result, Role, StudyResults
from fitgap.training import checks, cures, search
from fitgap.training.plan import Planner
from fitgap.training.trainer import StackTrainer


def run_study(trainer: StackTrainer) -> StudyResults:
    planner = trainer.planner
    study, dataset, splits = planner.study, planner.dataset, planner.splits

    def sweep(recipes: Sequence[Recipe], round_: str) -> list[Result]:
        holdout = planner.sweep("holdout", splits, recipes=recipes)
        folds = planner.cross_validation("fold", splits, recipes=recipes)
        return trainer.train(holdout, f"plain split{round_}") + trainer.train(
            folds, f"folds{round_}"
        )

    role = choice.selection_role(study.protocol)
    results = _in_rounds(planner, sweep, role)
    if planner.refits:
        everything = Splits(splits.non_test, NO_ROWS, splits.test)
        barred = choice.diverged_settings(results)
        results += _refit(
            trainer, "refit", [one for one in results if one.trial.role == role], everything, barred
        )
    if planner.nested:
        # The whole procedure, selection included, is repeated without each outer fold.
        for fold, outer in enumerate(planner.outer_splits()):
            inner = _in_rounds(
                planner, functools.partial(_inner_folds, trainer, outer, fold), "inner"
            )
            results += inner + _refit(trainer, "outer", inner, outer, set(), fold)
    judge = choice.Judge(dataset, study.protocol.metric)
    delivered = choice.delivered(results, study.protocol, judge)
    # They are no part of the sweep, so MLflow is not told of them.
    watcher, trainer.watcher = trainer.watcher, None
    checked = trainer.train(checks.plan(planner, delivered), "checks on the data")
    trainer.watcher = watcher
    treated, untried = cures.treat(trainer, [*results, *checked], delivered)
    stored = StudyResults(
        name=study.name,
        protocol=study.protocol,
        swept=study.swept,
        classes=dataset.classes,
        data_digest=dataset.digest,
        input_shape=dataset.inputs.shape[1:],
        results=results,
        delivered=delivered,
        code=planner.users_files,
        preparation=dataset.preparation,
        checks=tuple(checked),
        searched=study.searched,
        cures=treated,
        untried=untried,
        temperature=held_out.temperature(delivered, results, study.protocol),
    )
    stored.save(trainer.folder)
    return stored


def _inner_folds(
    trainer: StackTrainer, outer: Splits, fold: int, recipes: Sequence[Recipe], round_: str
) -> list[Result]:
    within = Splits(outer.train, NO_ROWS, NO_ROWS)
    plan = trainer.planner.cross_validation("inner", within, fold, recipes)
    return trainer.train(plan, f"outer fold {fold}{round_}")


def _in_rounds(
    planner: Planner, train: Callable[[Sequence[Recipe], str], list[Result]], role: str
) -> list[Result]:
    """The study's settings and then, for `auto` keys, what the trials in `role` suggest."""
    study, judge = planner.study, choice.Judge(planner.dataset, planner.protocol.metric)
    results = train(study.settings, "")
    for number in range(2, 2 + search.MOST_ROUNDS * bool(study.searched)):
        problems = choice.by_problem((one for one in results if one.trial.role == role), judge)
        barred = choice.diverged_settings(results)
        recipes = [
            recipe
            for settings in problems.values()
            # Losses of different kinds do not compare, so each has a search of its own.
            for loss in dict.fromkeys(one.recipe.loss for one in settings)
            for recipe in search.next_round(
                [one for one in settings if one.recipe.loss == loss], study.searched, barred
            )
        ]
        if not recipes:
            break
        results += train(recipes, f", round {number}")
    return sorted(results, key=lambda one: [getattr(one.recipe, key) for key in study.searched])


def _refit(
    trainer: StackTrainer,
    role: Role,
    evidence: list[Result],
    splits: Splits,
    barred: set[str],
    outer_fold: int | None = None,
) -> list[Result]:
    """Trains the winner of `evidence` on these sides."""
    planner, protocol = trainer.planner, trainer.planner.protocol
    problems = choice.by_problem(evidence, choice.Judge(planner.dataset, protocol.metric))
    best = choice.winner(problems[choice.delivered_problem(problems)], protocol.select, barred)
    if best is None:
        return []
    recipe, last_epoch = best.recipe, None
    if recipe.early_stopping:
        last_epoch = int(statistics.median_high(best.values("epoch")))
    if not planner.refits:
        # The estimate must be of what is delivered, and only a refit outgrows train_size.
        splits = planner.cut(splits, recipe.train_size)
    planned = planner.trial(recipe, role, splits, protocol.seed, None, outer_fold, last_epoch)
    return trainer.train([planned], "refit" if outer_fold is None else f"outer fold {outer_fold}")
