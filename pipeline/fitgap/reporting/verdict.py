"""A study's verdict: its evidence diagnosed and put in sentences."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from fitgap.analysis import diagnosis, more_data, remedies
from fitgap.analysis.choice import Judge
from fitgap.analysis.evidence import Evidence, Finding
from fitgap.analysis.standing import cost_of_the_gap
from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.summary import StudySummary
from fitgap.analysis.uncertainty import Comparison, compare
from fitgap.config.recipe import PROBLEM_KEYS
from fitgap.reporting import cures, siblings
from fitgap.reporting.evidence import gather
from fitgap.utils import formatting
from fitgap.utils.formatting import percent

MOST_STUDIES_IN_ALL_PAIRS = 5
Study = TypeVar("Study")
BASELINE_KEYS = ("too_few_to_validate", "no_better_than_baseline")
FIT_KEYS = (*BASELINE_KEYS, "underfits", "overfits", "overfits_without_decay")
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
    # curable, harmless, cannot_tell, underfits, no_better_than_baseline, healthy or diverged.
    kind: str = "diverged"
    # What the headline rests on, where the study overfits.
    reason: str = ""
    evidence: Evidence | None = None

    def about(self, *beginnings: str) -> list[Finding]:
        return [one for one in self.findings if one.key.startswith(beginnings)]

    @property
    def more_data(self) -> Finding | None:
        return next(iter(self.about("more_data")), None)

    @property
    def next_step(self) -> Finding | None:
        """What the cures showed, if they were tried. Otherwise the first advice."""
        advice = (one for one in self.findings if one.change)
        return next(itertools.chain(self.about("cure", "no_cure"), advice), None)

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
        lines = [f"{self.headline}. {self.reason}".strip(), f"Use {self.use}." if self.use else ""]
        lines.append(self.claim_in_words)
        for finding in self.findings:
            lines_of_it = finding.change.replace("sweep:\n  ", "sweep.").splitlines()
            cure = f" {finding.advice}: {', '.join(lines_of_it)}" if finding.change else ""
            lines.append(f"{finding.headline}. {finding.text}{cure}")
        return [line for line in lines if line]


def _placed(finding: Finding, study: str) -> Finding:
    """Says where its advice is typed, and that nobody ran it."""
    if not finding.change or not finding.untried:
        return finding
    mark = "" if (finding.advice, finding.change) == remedies.MEASURE else " (untried)"
    where = f"under studies.{study}" + ", and split at the top" * ("split:" in finding.change)
    advice = f"{finding.advice}{mark}. In params.yaml, {where}"
    return dataclasses.replace(finding, advice=advice)


def _standing(evidence: Evidence, findings: Sequence[Finding]) -> Finding:
    faults = [finding for finding in findings if finding.key in FIT_KEYS]
    if not faults:
        return Finding("healthy", "No clear overfitting", "")
    if faults[0].key.startswith("overfits"):
        return cost_of_the_gap(evidence)
    if [one.key for one in faults] == ["underfits", "overfits"]:
        return Finding("underfits", "Underfits more than it overfits", "")
    kind = faults[0].key.replace("too_few_to_validate", "cannot_tell")
    return Finding(kind, faults[0].headline, "")


def judge(view: StudyAnalysis) -> Verdict:
    if view.chosen is None:
        failed = [one.recipe for one in view.settings if one.id in view.barred]
        slowest = min(recipe.learning_rate for recipe in failed)
        finding = diagnosis.diverged([view.label(recipe) for recipe in failed], slowest)
        return Verdict("No model: training diverged", False, [_placed(finding, view.name)])

    evidence = gather(view, view.chosen)
    findings = diagnosis.diagnose(evidence)
    findings += [cures.next_step(view, evidence)] if evidence.treated else []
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

    standing = _standing(evidence, findings)
    keys = dict.fromkeys(["weight_decay", *(key for key in view.swept if key not in PROBLEM_KEYS)])
    return Verdict(
        headline=standing.headline,
        healthy=standing.key in ("healthy", "harmless"),
        findings=[_placed(finding, view.name) for finding in findings],
        errors=_errors(view, evidence),
        use=view.chosen.recipe.describe(keys),
        claim=claim,
        interval=interval,
        flattering=_flattering(view),
        kind=standing.key,
        reason=standing.text,
        evidence=evidence,
    )


def judge_all(views: Sequence[StudyAnalysis]) -> list[Verdict]:
    """Of the studies of one model, only the one that knows most speaks of more data."""
    verdicts = list(map(judge, views))
    speakers: dict[str, tuple[tuple[bool, int], Verdict]] = {}
    for verdict in verdicts:
        if verdict.evidence and verdict.about("more_data"):
            chosen = verdict.evidence.chosen
            knows = bool(more_data.learning_curve(verdict.evidence)), chosen.train_images
            model = repr(chosen.recipe.effective_settings() | {"weight_decay": 0, "train_size": 0})
            if model not in speakers or knows > speakers[model][0]:
                speakers[model] = knows, verdict
    return [
        one
        if any(one is speaker for _, speaker in speakers.values())
        else dataclasses.replace(
            one, findings=[own for own in one.findings if own not in one.about("more_data")]
        )
        for one in verdicts
    ]


def _flattering(view: StudyAnalysis) -> str:
    if view.left_out and not view.claimed_predictions:
        return "There is no error to claim: every test image repeats one that the model has seen."
    if view.left_out:
        return (
            f"That is without {formatting.count(view.left_out, 'leaked image')}; the flattering "
            f"figure with them is {percent(view.test_mistakes().error)}."
        )
    ignoring = siblings.worth(view).values()
    return "".join(f"With siblings ignored it would seem {percent(one)}." for one in ignoring)


def _errors(view: StudyAnalysis, evidence: Evidence) -> str:
    """The train error is the delivered model's, as the console and metrics.json give it."""
    point, name = evidence.chosen, view.protocol.metric
    train = f"Train {view.metric_words} {percent(view.metrics[f'train_{name}'])}"
    if point.recipe.label_noise:
        train += f" ({percent(point.train_error_clean)} by the true labels)"
    return f"{train}, validation {percent(point.validation.error)}."


def in_words(test: Comparison, first: str, second: str) -> str:
    if not test.measurable:
        return f"no measurable difference ({formatting.p_value(test.p_value)})"
    better = first if test.difference < 0 else second
    return f"{better} is better by {formatting.points(test.difference)} ({formatting.p_value(test.p_value)})"


def against_weakest(view: StudyAnalysis) -> str:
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
        f"the weakest, {formatting.value(weakest.recipe.weight_decay)}, has {percent(second.error)}: "
        f"{in_words(compare(first, second), 'the chosen one', 'the weakest')}."
    )


def pairs_of(studies: Sequence[Study]) -> list[tuple[Study, Study]]:
    """Past a handful, each is compared only with the first."""
    if len(studies) > MOST_STUDIES_IN_ALL_PAIRS:
        return [(studies[0], other) for other in studies[1:]]
    return list(itertools.combinations(studies, 2))


def between_studies(views: list[StudyAnalysis]) -> list[list[str]]:
    """Rows of a table."""
    pairs, rows = pairs_of([view for view in views if view.claimed_predictions]), []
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


@dataclass(frozen=True)
class VerdictText:
    headline: str
    claim_sentence: str
    paragraphs: list[str]
    markdown: str


def describe_verdict(study: StudySummary) -> VerdictText:
    record = study._verdict
    return VerdictText(*(record[key] for key in ("headline", "claim", "paragraphs", "markdown")))
