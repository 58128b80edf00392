"""The gate's verdict, and the files in gate/ that hold it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fitgap.analysis.promotion import Comparison, Outcome
from fitgap.config import paths
from fitgap.data.dataset import SPLITS
from fitgap.results import StudyResults
from fitgap.utils import formatting
from fitgap.utils.escaping import markdown_table, markdown_text
from fitgap.utils.files import digest, write_json, write_text
from fitgap.utils.formatting import count, percent

VERDICT_JSON, VERDICT_MARKDOWN = "verdict.json", "verdict.md"
# `fitgap retrain` writes this one, with the verdict in it.
SUMMARY_FILE = "summary.md"
FORMAT_VERSION = 1
REGRESSION_STATUS = 3
# With fewer, a paired test cannot reach p < 0.05.
MIN_GROUPS_TO_VETO = 6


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
    validation: Comparison | None = None
    test: Comparison | None = None
    # Whether the test images also stood in for the validation images.
    test_serves_for_both: bool = False
    # How many held-out images were not scored, because a model was trained on them.
    left_out: int = 0
    # How many of the champion's training images the data no longer hold.
    vanished: int = 0
    settings: dict[str, Change] = field(default_factory=dict)
    data: dict[str, Change] = field(default_factory=dict)
    # The candidate's, as in its report.
    claimed_error: float | None = None
    cross_validated: bool = False
    # A note on the champions of studies that were renamed or removed.
    remark: str = ""

    @property
    def exit_status(self) -> int:
        return REGRESSION_STATUS if self.outcome == "regression" else 0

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
        if self.claimed_error is not None:
            paragraphs.append(f"The candidate's claimed error is {percent(self.claimed_error)}.")
        if self.validation or self.test:
            paragraphs.append(self._format_errors())
        paragraphs += self._list_caveats()
        if self.settings:
            paragraphs.append(_format_changes("Changed setting", self.settings))
        if self.data:
            paragraphs.append(_format_changes("Changed data", self.data))
        return "\n\n".join(paragraphs) + "\n"

    def _format_errors(self) -> str:
        """Returns a table of both models' errors, with a row for each split."""
        rows = []
        if self.validation and not self.test_serves_for_both:
            rows.append(_format_comparison("validation", self.validation))
        if self.test:
            rows.append(_format_comparison("test", self.test))
        metric = self.metric.replace("_", " ").capitalize()
        return markdown_table(
            [metric, "images", self.rival, "candidate", "paired comparison"], rows
        )

    def _list_caveats(self) -> list[str]:
        """Returns a paragraph for each way in which the evidence is weaker than usual."""
        caveats = []
        if self.cross_validated:
            caveats.append(
                "There is no test set, so the models are compared by their out-of-fold "
                "predictions. Those decide both the promotion and whether there is a regression."
            )
        elif self.test_serves_for_both:
            caveats.append(
                "Too few validation images are left that no model was trained on, so the test "
                "images both decide and veto. The winner's test error is then a little flattered."
            )
        if self.left_out:
            caveats.append(
                f"Left out as seen in training: {count(self.left_out, 'image')}, siblings and "
                "groups included."
            )
        if self.vanished:
            caveats.append(
                f"The data no longer hold {count(self.vanished, 'image')} that the champion was "
                "trained on. If such files were only saved anew, they cannot be left out, and they "
                "flatter the champion. Then judge the two on new images."
            )
        if self.test and self.test.groups and self.test.groups < MIN_GROUPS_TO_VETO:
            caveats.append(
                f"The test images are of {count(self.test.groups, 'group')}, too few ever to veto."
            )
        return caveats


def remove_verdict() -> None:
    """Removes the last verdict. Call it before anything can fail, so no old one passes as new."""
    for name in (VERDICT_JSON, VERDICT_MARKDOWN, SUMMARY_FILE):
        paths.in_project(paths.GATE / name).unlink(missing_ok=True)


def _format_comparison(split: str, comparison: Comparison) -> list[str]:
    standard_error = formatting.points(comparison.standard_error)
    return [
        split,
        f"{comparison.images:,}",
        percent(comparison.rival),
        percent(comparison.candidate),
        f"standard error {standard_error}, {formatting.p_value(comparison.p_value)}",
    ]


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


def changed_data(champion: StudyResults, candidate: StudyResults) -> dict[str, Change]:
    """Returns the ways in which the data that the models were trained on differ."""

    def identities(study: StudyResults, split: str) -> np.ndarray:
        return study.require_delivered().predictions(split).get("identity", np.empty(0, np.uint64))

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
