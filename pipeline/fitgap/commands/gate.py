"""`fitgap gate`: from a study's delivered model to a verdict, and maybe a new champion."""

import dataclasses
import functools
import tempfile
from pathlib import Path

from fitgap.analysis.promotion import Duel, Outcome, decide
from fitgap.commands.contest import Contest
from fitgap.commands.decision import Decision, changed_data, changed_settings
from fitgap.commands.delivery import forget_verdict
from fitgap.config import paths
from fitgap.config.params import BEST, Params
from fitgap.errors import UserError, join_names
from fitgap.results import StudyResults
from fitgap.tracking.lines import other_champions
from fitgap.tracking.registry import Registry
from fitgap.tracking.store import explained_failures, project_lock
from fitgap.utils import formatting
from fitgap.utils.files import read_json
from fitgap.utils.formatting import percent

NOTHING_HELD_OUT = (
    "One of the models was trained on every image or on its siblings, so there is nothing to "
    "compare on. Add new images."
)
ONE_GROUP = (
    "The validation images are all of one group, so luck cannot be told from a gain. Add groups, "
    "or raise split.validation."
)


def gate(
    params: Params,
    study: str,
    margin: float,
    new_classes: bool,
    dry_run: bool,
    line: str = "",
    follows: str | None = None,
) -> Decision:
    """`line` names the line of versions to join, if not the study's own.

    `follows` is the study's earlier name, whose champion it must beat from now on.
    """
    forget_verdict()
    candidate, line = StudyResults.load(paths.MODELS / study), line or study
    with explained_failures(), project_lock("gate"), tempfile.TemporaryDirectory() as downloads:
        registry, remark = _line(params, study, line, follows)
        verdict = _judge(params, candidate, registry, Path(downloads), margin, new_classes, dry_run)
        verdict = dataclasses.replace(verdict, remark=remark)
        if registry.study != line and not dry_run:
            registry.serve(line)
        if verdict.outcome == "promoted" and not dry_run:
            splits = {"validation": verdict.validation, "test": verdict.test}
            errors = {f"{side}_{verdict.metric}": at.candidate for side, at in splits.items() if at}
            version = registry.promote(candidate, errors, verdict.previous_version)
            verdict = dataclasses.replace(verdict, version=version)
    verdict.save(paths.gate_folder())
    return verdict


def _line(params: Params, study: str, line: str, follows: str | None) -> tuple[Registry, str]:
    """The registered model to join, and what there is to say of that."""
    experiment = params.run.experiment
    registry = Registry(experiment, follows or line)
    if follows and not registry.champion():
        raise UserError(f"--follows: {registry.name} has no champion. Name the study's old name.")
    # With deliver: best, the studies' own champions are out of use too.
    in_use = [line] if line == BEST else list(params.studies)
    if taken := [one for one in in_use if one != line and (one == follows or registry.serves(one))]:
        raise UserError(
            f"{registry.name} is the registered model of the study {taken[0]}, so {line} cannot "
            f"join it. {'Leave out --follows' if follows else f'Give {line} another name'}."
        )
    if registry.champion():
        return registry, ""
    others = other_champions(registry.client, experiment, study, in_use)
    if len(same := [name for name in others if others[name]]) == 1:
        remark = f"It goes on with the champion of {same[0]}, which gave the same model."
        return Registry(experiment, same[0]), remark
    remark = (
        f"It was not compared with the champion of {join_names(others)}, since nothing shows that it "
        f"is the same study. If it is, run: fitgap gate --study {line} --follows "
        f"{next(iter(others), '')}"
    )
    return registry, remark.replace(f"--study {BEST} ", "") * bool(others)


def _claimed_error(candidate: StudyResults) -> float | None:
    """None if the report is not about this model."""
    if not candidate.delivered or not (paths.REPORTS / "verdicts.json").is_file():
        return None
    told = read_json(paths.REPORTS / "verdicts.json")["studies"].get(candidate.name, {})
    if told.get("delivered") != candidate.delivered.trial.id:
        return None
    return read_json(paths.REPORTS / "metrics.json")[candidate.name].get("claimed_error")


def _judge(
    params: Params,
    candidate: StudyResults,
    registry: Registry,
    downloads: Path,
    margin: float,
    new_classes: bool,
    dry_run: bool,
) -> Decision:
    version, metric = registry.champion(), candidate.protocol.metric
    verdict = functools.partial(
        Decision,
        candidate.name,
        registry.name,
        dry_run,
        metric,
        claimed_error=_claimed_error(candidate),
        previous_version=version,
        version=version,
    )
    if candidate.delivered is None:
        return verdict("regression", "Training diverged, so there is no model.")
    if any(one.trial.role == "inner" for one in candidate.results) and not candidate.outer_folds:
        return verdict("not gated", "An outer fold diverged, so there is no error to compare.")
    if rolled_back := registry.rolled_back(candidate.delivered):
        reason = f"This model was version {rolled_back}, which was rolled back."
        return verdict("kept", f"{reason} To restore it: fitgap rollback --to {rolled_back}")
    if version and registry.holds(version, candidate.delivered):
        return verdict("kept", "This model is the champion already.")

    champion = registry.download(version, downloads) if version else None
    if champion:
        settings, data = changed_settings(champion, candidate), changed_data(champion, candidate)
        verdict = functools.partial(verdict, settings=settings, data=data)
        if not _comparable(champion, candidate, new_classes):
            champion = None
    contest = Contest(params.data, candidate, champion)
    validation, test = contest.duels()
    if validation is None:
        return verdict("not gated", NOTHING_HELD_OUT)
    if validation.groups == 1:
        return verdict("not gated", ONE_GROUP)
    rival = "champion" if champion else "majority class"
    outcome = decide(validation, test, margin)
    if outcome == "kept" and not champion:
        outcome = "regression"
    side = "test" if contest.test_serves_for_both else "validation"
    side = "cross-validated" if contest.cross_validated else side
    return verdict(
        outcome,
        _reason(outcome, rival, metric.replace("_", " "), side, validation, test, margin),
        rival=rival,
        validation=validation,
        test=test,
        test_serves_for_both=contest.test_serves_for_both,
        left_out=contest.left_out,
        vanished=contest.vanished,
        cross_validated=contest.cross_validated,
    )


def _comparable(champion: StudyResults, candidate: StudyResults, new_classes: bool) -> bool:
    old, new = set(champion.classes), set(candidate.classes)
    if old != new and not new_classes:
        changes = {"added": new - old, "removed": old - new}
        told = "; ".join(
            f"{word} {join_names(sorted(own))}" for word, own in changes.items() if own
        )
        raise UserError(
            f"The classes differ from the champion's ({told}), so their errors do not compare. "
            "To judge the new model as a first champion, add --new-classes."
        )
    return old == new


def _reason(
    outcome: Outcome,
    rival: str,
    metric: str,
    side: str,
    validation: Duel,
    test: Duel | None,
    margin: float,
) -> str:
    def errors(name: str, duel: Duel) -> str:
        return (
            f"The {name} {metric} is {percent(duel.candidate)}, against {percent(duel.rival)} "
            f"for the {rival}"
        )

    if test and test.significantly_worse:
        return f"{errors('test', test)}: significantly higher ({formatting.p_value(test.p_value)})."
    needed = formatting.points(margin * validation.standard_error)
    lower = "lower" if outcome == "promoted" else "not lower"
    return f"{errors(side, validation)}: {lower} by more than the margin of {needed}."
