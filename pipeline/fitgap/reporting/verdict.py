"""A study's verdict: its evidence gathered, diagnosed and put in sentences."""

import itertools
from dataclasses import dataclass

import numpy as np

from fitgap.analysis import diagnosis
from fitgap.analysis.evidence import Evidence, Finding, Point
from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.uncertainty import Comparison, compare
from fitgap.reporting import siblings
from fitgap.reporting.study import StudyView
from fitgap.settings.recipe import PROBLEM_KEYS
from fitgap.text import wording
from fitgap.text.wording import percent
from fitgap.training.choice import Judge, Setting

MOST_STUDIES_IN_ALL_PAIRS = 5
FIT_KEYS = (
    "too_few_to_validate",
    "no_better_than_baseline",
    "underfits",
    "overfits",
    "overfits_without_decay",
)
CAUTION_KEYS = (
    "test_set_too_small",
    "test_unlike_training",
    "uneven_classes",
    "diverged",
    "refit_outgrew_train_size",
)


@dataclass(frozen=True)
class Verdict:
    headline: str
    healthy: bool
    findings: list[Finding]
    # The errors that the headline rests on.
    errors: str = ""
    # Which setting to use, and what error to claim.
    use: str = ""
    claim: str = ""
    interval: str = ""
    # The figure that leaks or siblings would have given.
    flattering: str = ""

    @property
    def next_step(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.change), None)

    @property
    def effect(self) -> str:
        """What decay did."""
        effects = (one.headline.lower() for one in self.findings if one.key.startswith("decay"))
        return " ".join(f"On validation, {effect}." for effect in effects)

    @property
    def cautions(self) -> str:
        """What weakens the claim."""
        return " ".join(f"{one.headline}." for one in self.findings if one.key in CAUTION_KEYS)

    @property
    def claim_in_words(self) -> str:
        claim = f"Claim {self.claim} ({self.interval})." if self.claim else ""
        return f"{claim} {self.flattering}".strip()

    def paragraphs(self) -> list[str]:
        lines = [f"{self.headline}.", f"Use {self.use}." if self.use else ""]
        lines.append(self.claim_in_words)
        for finding in self.findings:
            change = " and ".join(finding.change.splitlines())
            cure = f" {finding.advice}: {change}" if change else ""
            lines.append(f"{finding.headline}. {finding.text}{cure}")
        return [line for line in lines if line]


def _point(view: StudyView, setting: Setting) -> Point:
    trained = [result.predictions("train") for result in setting.results]
    clean = [
        view.judge.mistakes(one | {"label": view.dataset.labels[one["row"]]}) for one in trained
    ]
    history = [] if setting.recipe.optimizer == "exact" else setting.results[0].history
    return Point(
        recipe=setting.recipe,
        train_images=len(trained[0]["row"]),
        train_error=setting.mean(f"train_{view.protocol.metric}"),
        train_error_clean=float(np.mean([one.error for one in clean])),
        validation=setting.validation.mistakes,
        validation_loss=setting.validation.loss,
        curve={
            int(record["epoch"]): record[f"validation_{view.loss_measure}"] for record in history
        },
        converged=all(result.status == "finished" for result in setting.results),
        noise_floor=float(np.mean([view.noise_floor(result) for result in setting.results])),
    )


def gather(view: StudyView, chosen: Setting) -> Evidence:
    point = _point(view, chosen)
    sizes = [
        size for size in view.values("train_size") if size and size <= point.train_images * 2 / 3
    ]
    less_data = view.best_with(train_size=max(sizes)) if sizes else None
    outgrown = chosen.recipe.train_size and view.delivered in view.in_role("refit")
    majority = [view.majority_mistakes(one.predictions("validation")) for one in chosen.results]
    test_rows, groups = view.sides.non_test if view.nested else view.sides.test, view.dataset.groups
    return Evidence(
        chosen=point,
        baseline=Mistakes.mean(majority),
        class_counts=dict(zip(view.dataset.classes, view.class_counts.tolist(), strict=True)),
        test_units=len(test_rows if groups is None else np.unique(groups[test_rows])),
        images=view.dataset.is_images,
        balanced=view.balanced,
        cross_validated=view.protocol.cross_validates,
        nested=view.nested,
        refit_images=len(view.sides.non_test) if outgrown else None,
        bayes_error=view.dataset.bayes_error(chosen.recipe.dimensions),
        weakest=_point(view, view.weakest) if view.weakest else None,
        less_data=_point(view, less_data) if less_data else None,
        swept={key: view.values(key) for key in view.swept if len(view.values(key)) > 1},
        diverged=[view.label(one.recipe) for one in view.settings if one.id in view.barred],
        contenders=view.contenders,
        searched=view.stored.searched,
        unconverged=[
            view.label(one.recipe)
            for one in view.settings
            if one is not chosen and any(result.status == "unconverged" for result in one.results)
        ],
    )


def judge(view: StudyView) -> Verdict:
    if view.chosen is None:
        failed = [one.recipe for one in view.settings if one.id in view.barred]
        slowest = min(recipe.learning_rate for recipe in failed)
        finding = diagnosis.diverged([view.label(recipe) for recipe in failed], slowest)
        return Verdict("No model: training diverged", False, [finding])

    evidence = gather(view, view.chosen)
    findings = diagnosis.diagnose(evidence)
    claim = interval = ""
    if view.claimed_predictions:
        validation = view.chosen.validation.mistakes
        test = view.judge.mistakes(view.claimed_predictions)
        # A refit on far more images than were validated is expected to do better than they did.
        if not view.nested and not evidence.refit_images:
            findings += diagnosis.shift(validation, test, view.metric_words)
        low, high = (percent(view.metrics[f"claimed_error_{end}"]) for end in ("low", "high"))
        kind = "cross-validated" if view.nested else "test"
        claim, interval = (
            f"{percent(test.error)} {kind} {view.metric_words}",
            f"95% interval {low} to {high}",
        )

    faults = [finding.headline for finding in findings if finding.key in FIT_KEYS]
    headline = faults[0] if faults else "No clear overfitting"
    if faults == ["Underfits", "Overfits"]:
        headline = "Underfits more than it overfits"
    keys = dict.fromkeys(["weight_decay", *(key for key in view.swept if key not in PROBLEM_KEYS)])
    use = wording.setting(view.chosen.recipe, keys)
    errors = _errors(evidence.chosen)
    return Verdict(headline, not faults, findings, errors, use, claim, interval, _flattering(view))


def _flattering(view: StudyView) -> str:
    if view.left_out and not view.claimed_predictions:
        return "There is no error to claim: every test image repeats one that the model has seen."
    if view.left_out:
        return (
            f"That is without {wording.count(view.left_out, 'leaked image')}; the flattering "
            f"figure with them is {percent(view.test_mistakes().error)}."
        )
    ignoring = siblings.worth(view).values()
    return "".join(f"With siblings ignored it would seem {percent(one)}." for one in ignoring)


def _errors(point: Point) -> str:
    train = f"Train {percent(point.train_error_clean)}"
    train += " by the true labels" if point.recipe.label_noise else ""
    return f"{train}, validation {percent(point.validation.error)}."


def in_words(test: Comparison, first: str, second: str) -> str:
    if not test.measurable:
        return f"no measurable difference ({wording.p_value(test.p_value)})"
    better = first if test.difference < 0 else second
    return (
        f"{better} is better by {wording.points(test.difference)} ({wording.p_value(test.p_value)})"
    )


def against_weakest(view: StudyView) -> str:
    """The paired test on the test images, which comes after the choice and has no say in it."""
    chosen, weakest = view.chosen, view.weakest
    if view.nested or not chosen or not weakest or chosen is weakest:
        return ""
    first, second = chosen.mistakes("test"), weakest.mistakes("test")
    where = "On the test images"
    where += ", before the refit," if view.in_role("refit") else ""
    where += f" and as a mean of {len(chosen.results)} trials," if len(chosen.results) > 1 else ""
    return (
        f"{where} the chosen decay has {percent(first.error)} {view.metric_words} and "
        f"the weakest, {wording.value(weakest.recipe.weight_decay)}, has {percent(second.error)}: "
        f"{in_words(compare(first, second), 'the chosen one', 'the weakest')}."
    )


def between_studies(views: list[StudyView]) -> list[list[str]]:
    """Rows of a table. Past a handful of studies, each is compared only with the first."""
    pairs = list(itertools.combinations([view for view in views if view.claimed_predictions], 2))
    if len(views) > MOST_STUDIES_IN_ALL_PAIRS:
        pairs = [pair for pair in pairs if pair[0] is pairs[0][0]]
    rows = []
    for one, other in pairs:
        metric = "balanced_error" if one.balanced and other.balanced else "error"
        both = one.claimed_predictions, other.claimed_predictions
        shared = np.intersect1d(both[0]["row"], both[1]["row"])
        if not len(shared):
            continue
        first, second = (
            Judge(one.dataset, metric).mistakes(
                {key: values[np.isin(own["row"], shared)] for key, values in own.items()}
            )
            for own in both
        )
        errors = f"{percent(first.error)}, {percent(second.error)}"
        rows.append(
            [
                f"{one.name}, {other.name}",
                errors + (" (balanced)" if metric != "error" else ""),
                in_words(compare(first, second).among(len(pairs)), one.name, other.name),
            ]
        )
    return rows
