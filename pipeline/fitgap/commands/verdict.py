"""The gate's verdict, and the files in gate/ that hold it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fitgap.analysis.promotion import Comparison, Outcome
from fitgap.analysis.slices import WorsenedSlice
from fitgap.commands.scoring import DecidingImages
from fitgap.config import paths
from fitgap.data.dataset import SPLITS
from fitgap.results import StudyResults, Threshold
from fitgap.utils import formatting
from fitgap.utils.escaping import markdown_table, markdown_text
from fitgap.utils.files import digest, write_json, write_text
from fitgap.utils.formatting import count, percent

VERDICT_JSON, VERDICT_MARKDOWN = "verdict.json", "verdict.md"
# `fitgap retrain` writes this one, with the verdict in it.
SUMMARY_FILE = "summary.md"
FORMAT_VERSION = 1
REGRESSION_STATUS = 3
# What to call the images that decide, and those that can veto.
IMAGE_NAMES: dict[DecidingImages, tuple[str, str]] = {
    "validation": ("the validation images", "the test images"),
    "half of test": ("one half of the test images", "the other half of the test images"),
    "cross-validated": ("the outer folds", "the outer folds"),
}


class Change(NamedTuple):
    """A value in which the two models differ. verdict.json holds it as a pair."""

    champion: Any
    candidate: Any


@dataclass(frozen=True)
class GateVerdict:
    """What the gate decided, and on what evidence. The fields are the keys of verdict.json."""

    study: str
    registered_model: str
    dry_run: bool
    metric: str
    outcome: Outcome
    reason: str
    # The champion's version before the gate, and after it.
    previous_version: str | None
    version: str | None
    # What the candidate was compared with: "champion" or "majority class".
    rival: str = "champion"
    # On the images that decide, and on those that can veto. Outer folds give one comparison.
    validation: Comparison | None = None
    test: Comparison | None = None
    decided_on: DecidingImages = "validation"
    # Whether the champion was trained on other images of the runs that were scored.
    champion_saw_neighbours: bool = False
    # How many held-out images were not scored, because a model was trained on them.
    left_out: int = 0
    # How many of the champion's training images the data no longer hold.
    vanished: int = 0
    # How many scored images could be those, unknown to a champion without perceptual hashes.
    possible_copies: int = 0
    settings: dict[str, Change] = field(default_factory=dict)
    data: dict[str, Change] = field(default_factory=dict)
    # The candidate's, as in its report. Like every error here, it is by `metric`.
    claimed_error: float | None = None
    # A note on the champions of studies that were renamed or removed.
    remark: str = ""
    # Set if `validation` and `test` hold false alarms at this recall, and not errors.
    recall: float | None = None
    # Set if the two models' thresholds differ. Each is the fields of a `Threshold`, or None.
    threshold: Change | None = None
    # Where the candidate is significantly worse than the champion. They do not decide the outcome.
    worse_slices: tuple[WorsenedSlice, ...] = ()

    @property
    def exit_status(self) -> int:
        return REGRESSION_STATUS if self.outcome == "regression" else 0

    @property
    def metric_name(self) -> str:
        return self.metric.replace("_", " ")

    @property
    def compared_name(self) -> str:
        """What `validation` and `test` hold."""
        if self.recall is None:
            return self.metric_name
        return f"share of false alarms at {100 * self.recall:g}% recall"

    def save(self) -> None:
        folder = paths.gate_folder()
        write_text(folder / VERDICT_MARKDOWN, self.markdown())
        # Programs act on the JSON file, so it appears whole or not at all.
        partial = folder / "verdict.part"
        write_json(partial, {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)})
        partial.replace(folder / VERDICT_JSON)

    def markdown(self) -> str:
        title = f"{self.study}: {self.outcome}" + (" (dry run)" if self.dry_run else "")
        champion = f"version {self.version}" if self.version else "still unset"
        paragraphs = [
            f"## {markdown_text(title)}",
            markdown_text(self.reason),
            markdown_text(f"The champion of {self.registered_model} is {champion}."),
        ]
        if self.remark:
            paragraphs.append(markdown_text(self.remark))
        if self.threshold:
            paragraphs.append(markdown_text(self._describe_thresholds(self.threshold)))
        if self.claimed_error is not None:
            claimed = percent(self.claimed_error)
            paragraphs.append(f"The candidate's claimed {self.metric_name} is {claimed}.")
        if self.validation or self.test:
            paragraphs.append(self._format_errors())
        paragraphs += self._describe_evidence()
        if self.worse_slices:
            paragraphs.append("The candidate makes significantly more mistakes on these images:")
            paragraphs.append(_format_slices(self.worse_slices))
        if self.settings:
            paragraphs.append(_format_changes("Changed setting", self.settings))
        if self.data:
            paragraphs.append(_format_changes("Changed data", self.data))
        return "\n\n".join(paragraphs) + "\n"

    def _describe_thresholds(self, change: Change) -> str:
        old, new = (Threshold(**fields) if fields else "none" for fields in change)
        if self.outcome == "promoted":
            return f"The threshold moves from {old} to {new}."
        return f"The champion's threshold stays at {old}. The candidate's is {new}."

    def _format_errors(self) -> str:
        """Returns a table of both models' errors, with a row for each set of images."""
        names = IMAGE_NAMES[self.decided_on]
        comparisons = dict(zip(names, (self.validation, self.test), strict=True))
        rows = [
            _format_comparison(images, comparison)
            for images, comparison in comparisons.items()
            if comparison
        ]
        title = f"{self.compared_name.capitalize()} on"
        return markdown_table([title, "images", self.rival, "candidate", "paired comparison"], rows)

    def _describe_evidence(self) -> list[str]:
        """Returns a paragraph for each way in which the images differ from the usual ones."""
        paragraphs = []
        if self.decided_on == "cross-validated":
            paragraphs.append(
                "There is no test set, so each image is answered by the outer fold that held it "
                "out."
            )
        if self.decided_on == "half of test":
            paragraphs.append(
                "Too few validation images are new to both models. So one half of the test images "
                "decides, and the other half, which takes no part in that choice, can veto."
            )
        if self.champion_saw_neighbours:
            paragraphs.append(
                "The champion was trained on the neighbours of these images, and the candidate was "
                "not. That favours the champion, so losing to it is no regression. A later batch "
                "of images will compare them evenly."
            )
        if self.left_out:
            paragraphs.append(
                f"Left out as seen in training: {count(self.left_out, 'image')}, copies, siblings "
                "and groups included."
            )
        if self.possible_copies:
            paragraphs.append(
                "The champion was stored by an earlier release, so it cannot recognise images that "
                f"were saved again. The data no longer hold {count(self.vanished, 'image')} that "
                f"it was trained on. If they were saved again, up to {self.possible_copies:,} of "
                "the images above flatter the champion: restore the earlier files for one run."
            )
        return paragraphs


def remove_verdict() -> None:
    """Removes the last verdict. Call it before anything can fail, so no old one passes as new."""
    for name in (VERDICT_JSON, VERDICT_MARKDOWN, SUMMARY_FILE):
        paths.in_project(paths.GATE / name).unlink(missing_ok=True)


def _format_comparison(images: str, comparison: Comparison) -> list[str]:
    standard_error = formatting.points(comparison.standard_error)
    return [
        images,
        f"{comparison.images:,}",
        percent(comparison.rival),
        percent(comparison.candidate),
        f"standard error {standard_error}, {formatting.p_value(comparison.p_value)}",
    ]


def _format_slices(slices: tuple[WorsenedSlice, ...]) -> str:
    rows = [
        [
            f"{found.column}: {found.value}",
            f"{found.images:,}",
            percent(found.champion),
            percent(found.candidate),
            formatting.p_value(found.p_value),
        ]
        for found in slices
    ]
    return markdown_table(
        ["Error on", "images", "champion", "candidate", "paired comparison"], rows
    )


def _format_changes(title: str, changes: dict[str, Change]) -> str:
    def format_value(value: Any) -> str:
        return formatting.MISSING if value is None else formatting.value(value)

    rows = [
        [name, format_value(change.champion), format_value(change.candidate)]
        for name, change in changes.items()
    ]
    return markdown_table([title, "champion", "candidate"], rows)


def changed_settings(champion: StudyResults, candidate: StudyResults) -> dict[str, Change]:
    """Returns the keys of params.yaml, and the user's code files, in which the models differ."""

    def settings(study: StudyResults) -> dict[str, Any]:
        recipe = study.require_delivered().recipe.effective_settings()
        code = {f"the file {name}": digest(content.hex()) for name, content in study.code.items()}
        return recipe | study.protocol.model_dump() | code

    return _find_changes(settings(champion), settings(candidate))


def changed_threshold(champion: StudyResults, candidate: StudyResults) -> Change | None:
    old, new = (study.threshold and study.threshold.model_dump() for study in (champion, candidate))
    return None if old == new else Change(old, new)


def changed_data(
    champion: StudyResults, candidate: StudyResults, recognised: np.ndarray
) -> dict[str, Change]:
    """Returns the ways in which the data that the models were trained on differ.

    `recognised` has the identity by which the champion knows each row of today's data.
    """

    def identities(study: StudyResults, split: str) -> np.ndarray:
        predictions = study.require_delivered().predictions(split)
        if predictions and study is candidate:
            return np.asarray(recognised[predictions["row"]])
        return predictions.get("identity", np.empty(0, np.uint64))

    def facts(study: StudyResults, other: StudyResults) -> dict[str, Any]:
        not_in_other = np.setdiff1d(identities(study, "train"), identities(other, "train"))
        return {
            "hash": study.data_digest,
            "classes": study.classes,
            "input shape": study.input_shape,
            **study.preparation.model_dump(),
            **{f"{split} images": len(identities(study, split)) for split in SPLITS},
            "train images that the other lacks": len(not_in_other),
        }

    return _find_changes(facts(champion, candidate), facts(candidate, champion))


def _find_changes(champion: dict[str, Any], candidate: dict[str, Any]) -> dict[str, Change]:
    return {
        key: Change(champion.get(key), candidate.get(key))
        for key in champion | candidate
        if champion.get(key) != candidate.get(key)
    }
