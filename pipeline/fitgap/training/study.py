"""The method of a study: its sweep, then whatever depends on the winner."""

import statistics

from fitgap.data.splitting import NO_ROWS, Sides
from fitgap.results import Result, Role, StudyResults
from fitgap.training import checks, choice
from fitgap.training.trainer import StackTrainer


def run_study(trainer: StackTrainer) -> StudyResults:
    planner = trainer.planner
    study, dataset, sides = planner.study, planner.dataset, planner.sides
    holdout = trainer.train(planner.sweep("holdout", sides), "plain split")
    folds = trainer.train(planner.cross_validation("fold", sides), "folds")
    results = holdout + folds
    if planner.refits:
        everything = Sides(sides.non_test, NO_ROWS, sides.test)
        barred = choice.diverged_settings(results)
        results += _refit(trainer, "refit", folds or holdout, everything, barred)
    if planner.nested:
        # The whole procedure, selection included, is repeated without each outer fold.
        for fold, outer in enumerate(planner.outer_splits()):
            plan = planner.cross_validation("inner", Sides(outer.train, NO_ROWS, NO_ROWS), fold)
            inner = trainer.train(plan, f"outer fold {fold}")
            results += inner + _refit(trainer, "outer", inner, outer, set(), fold)
    judge = choice.Judge(dataset, study.protocol.metric)
    delivered = choice.delivered(results, study.protocol, judge)
    # They are no part of the sweep, so MLflow is not told of them.
    trainer.watcher = None
    checked = trainer.train(checks.plan(planner, delivered), "checks on the data")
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
    )
    stored.save(trainer.folder)
    return stored


def _refit(
    trainer: StackTrainer,
    role: Role,
    evidence: list[Result],
    sides: Sides,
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
        sides = planner.cut(sides, recipe.train_size)
    planned = planner.trial(recipe, role, sides, protocol.seed, None, outer_fold, last_epoch)
    return trainer.train([planned], "refit" if outer_fold is None else f"outer fold {outer_fold}")
