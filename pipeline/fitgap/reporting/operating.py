"""Putting the model to work: thresholds chosen on validation, and how they did on test."""

import math

import numpy as np

from fitgap.analysis import held_out
from fitgap.analysis.calibration import log_probabilities
from fitgap.analysis.choice import Judge
from fitgap.analysis.operating import threshold_for_passing_on, threshold_for_recall
from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.uncertainty import interval
from fitgap.reporting.tables import Table
from fitgap.utils.formatting import percent

PASSED_ON = (0.05, 0.1, 0.2)
# The one that metrics.json gives.
USUAL_SHARE = 0.1


class Operating:
    """Each outer fold has thresholds of its own. Those to use are the delivered model's."""

    def __init__(self, view: StudyAnalysis, recall: float) -> None:
        self.view, self.recall = view, recall
        stored, self.test = view.stored, view.claimed_predictions
        trials = [view.delivered, *view.tested] if view.delivered and self.test else []
        found = [held_out.held_out(one, stored.results, view.protocol) for one in trials]
        able = trials and all(found) and all(one.recipe.gives_probabilities for one in trials)
        self.held_out = [
            (np.exp(log_probabilities(one.recipe.loss, own[0], view.temperature(one))), own[1])
            for one, own in zip(trials, found, strict=True)
            if able and own
        ]
        # For each test image: which of `held_out` goes with its model, and its probabilities.
        self.model = np.zeros(len(view.dataset), int)
        self.probabilities = np.zeros((len(view.dataset) * bool(able), len(view.dataset.classes)))
        for number, trial in enumerate(view.tested if able else (), 1):
            rows = trial.predictions("test")["row"]
            self.model[rows], self.probabilities[rows] = number, view.test_probabilities(trial)

    def _share(self, among: np.ndarray, wrong: np.ndarray, metric: str = "error") -> list[float]:
        """With its interval."""
        if not among.any():
            return [np.nan] * 3
        rows, labels = self.test["row"][among], self.test["label"][among]
        said = {"row": rows, "label": labels, "predicted": np.where(wrong[among], -1, labels)}
        mistakes = Judge(self.view.dataset, metric).mistakes(said)
        return [round(at, 12) for at in (mistakes.error, *interval(mistakes))]

    def detection(self) -> dict[str, list[float]]:
        """For two classes: the threshold, then shares of the test images with their intervals."""
        positive = self.view.positive
        scores = [own[labels == positive, positive] for own, labels in self.held_out]
        if len(self.view.dataset.classes) != 2 or not scores or not all(map(len, scores)):
            return {}
        limits = np.array([threshold_for_recall(own, self.recall) for own in scores])
        rows, is_positive = self.test["row"], self.test["label"] == positive
        raised = self.probabilities[rows, positive] >= limits[self.model[rows]]
        return {
            "threshold": [float(limits[0])],
            "threshold_recall": self._share(is_positive, raised),
            "threshold_precision": self._share(raised, is_positive),
            "threshold_false_alarms": self._share(~is_positive, raised),
        }

    def passing_on(self, share: float) -> dict[str, list[float]]:
        if not self.held_out:
            return {}
        limits = np.array([threshold_for_passing_on(own.max(1), share) for own, _ in self.held_out])
        rows, wrong = self.test["row"], self.test["predicted"] != self.test["label"]
        passed = self.probabilities[rows].max(1) < limits[self.model[rows]]
        return {
            "pass_on_below": [float(limits[0])],
            "passed_on": self._share(np.ones_like(passed), passed),
            "remaining_error": self._share(~passed, wrong, self.view.protocol.metric),
        }

    def metrics(self) -> dict[str, float]:
        return {
            name + end: amount
            for name, amounts in (self.detection() | self.passing_on(USUAL_SHARE)).items()
            for end, amount in zip(("", "_low", "_high"), amounts, strict=False)
        }

    def notes(self) -> list[str]:
        if not (found := self.detection()):
            return []
        threshold, recall, precision, false_alarms = found.values()
        known = int((self.held_out[0][1] == self.view.positive).sum())
        name = self.view.dataset.classes[self.view.positive]
        return [
            f"To find {self.recall:.0%} of {name} (data.recall), raise an alarm when its "
            f"probability is at least {_limit(threshold[0])}. On the test images that finds "
            f"{_shown(recall)}; of the alarms, {_shown(precision)} are right; and of the other "
            f"images, {_shown(false_alarms)} raise one."
            + f" Only {known} validation images are of {name}, too few to promise that recall."
            * ((1 - self.recall) * (known + 1) < 1 - 1e-9)
        ]

    def table(self) -> Table:
        found = (own.values() for own in map(self.passing_on, PASSED_ON) if own)
        rows = [[_limit(limit[0]), _shown(passed), _shown(left)] for limit, passed, left in found]
        header = [
            "pass to a person below",
            "test images passed",
            f"{self.view.metric_words} of the rest",
        ]
        shares = ", ".join(f"{share:.0%}" for share in PASSED_ON)
        note = (
            f"Each probability was chosen on validation, where it passes on {shares} of the images."
        )
        return Table(header, rows, 0, note=note)


def _limit(probability: float) -> str:
    """Rounded down, to three digits of its distance from 0 or 1."""
    places = 2 - math.floor(math.log10(max(1e-12, min(probability, 1 - probability))))
    return f"{math.floor(probability * 10**places) / 10**places:.{places}f}"


def _shown(share: list[float]) -> str:
    return f"{percent(share[0])} ({percent(share[1])} to {percent(share[2])})"
