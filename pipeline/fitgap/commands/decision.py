"""The gate's verdict, and its two written forms."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fitgap.analysis.promotion import Duel, Outcome
from fitgap.data.dataset import SPLITS
from fitgap.results import StudyResults
from fitgap.utils import formatting
from fitgap.utils.escaping import markdown_table, markdown_text
from fitgap.utils.files import digest, write_json, write_text
from fitgap.utils.formatting import count, percent

# Of verdict.json.
FORMAT_VERSION = 1
REGRESSION_STATUS = 3
# With fewer, a paired test cannot reach p < 0.05.
GROUPS_FOR_A_VETO = 6


@dataclass(frozen=True)
class Decision:
    study: str
    registered_model: str
    dry_run: bool
    metric: str
    outcome: Outcome
    reason: str
    # The champion's, before the gate and after it.
    previous_version: str | None
    version: str | None
    rival: str = "champion"
    validation: Duel | None = None
    test: Duel | None = None
    test_serves_for_both: bool = False
    left_out: int = 0
    # The champion's training images that the data no longer hold.
    vanished: int = 0
    # Each is a champion's value and the candidate's.
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    data: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    # The candidate's, as its report gives it.
    claimed_error: float | None = None
    cross_validated: bool = False
    # On the champions of studies that were renamed or removed.
    remark: str = ""

    @property
    def exit_status(self) -> int:
        return REGRESSION_STATUS if self.outcome == "regression" else 0

    def markdown(self) -> str:
        title = f"{self.study}: {self.outcome}" + (" (dry run)" if self.dry_run else "")
        state = f"version {self.version}" if self.version else "still unset"
        parts = [f"## {markdown_text(title)}", markdown_text(self.reason)]
        parts.append(markdown_text(f"The champion of {self.registered_model} is {state}."))
        parts += [markdown_text(self.remark)] * bool(self.remark)
        if self.claimed_error is not None:
            parts.append(f"The candidate's claimed error is {percent(self.claimed_error)}.")
        duels = {"validation": None if self.test_serves_for_both else self.validation}
        errors = [
            [side, f"{one.images:,}", percent(one.rival), percent(one.candidate), _doubt(one)]
            for side, one in (duels | {"test": self.test}).items()
            if one
        ]
        metric = self.metric.replace("_", " ").capitalize()
        parts += _table([metric, "images", self.rival, "candidate", "paired comparison"], errors)
        if self.cross_validated:
            parts.append(
                "There is no test set, so a model answers for an image that it was trained on by "
                "the outer fold that held it out. These answers both decide and veto."
            )
        elif self.test_serves_for_both:
            parts.append(
                "Too few validation images are left that no model was trained on, so the test "
                "images both decide and veto. The winner's test error is then a little flattered."
            )
        if self.left_out:
            left_out = count(self.left_out, "image")
            parts.append(f"Left out as seen in training: {left_out}, siblings and groups included.")
        if self.vanished:
            parts.append(
                f"The data no longer hold {count(self.vanished, 'image')} that the champion was "
                "trained on. If such files were only saved anew, they cannot be left out, and they "
                "flatter the champion. Then judge the two on new images."
            )
        if self.test and self.test.groups and self.test.groups < GROUPS_FOR_A_VETO:
            parts.append(
                f"The test images are of {count(self.test.groups, 'group')}, too few ever to veto."
            )
        for name, changes in (("Changed setting", self.settings), ("Changed data", self.data)):
            rows = [[key, *map(_shown, both)] for key, both in changes.items()]
            parts += _table([name, "champion", "candidate"], rows)
        return "\n\n".join(parts) + "\n"

    def save(self, folder: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        write_text(folder / "verdict.md", self.markdown())
        # In one move, since programs act on it.
        write_json(folder / "verdict.part", stored)
        (folder / "verdict.part").replace(folder / "verdict.json")


def _shown(value: Any) -> str:
    return formatting.MISSING if value is None else formatting.value(value)


def _doubt(duel: Duel) -> str:
    return f"standard error {formatting.points(duel.standard_error)}, {formatting.p_value(duel.p_value)}"


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    return [markdown_table(header, rows)] if rows else []


def _differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def changed_settings(champion: StudyResults, candidate: StudyResults) -> dict[str, tuple[Any, Any]]:
    def settings(study: StudyResults) -> dict[str, Any]:
        code = {f"the file {name}": digest(text.hex()) for name, text in study.code.items()}
        return study.model().recipe.effective_settings() | study.protocol.model_dump() | code

    return _differences(settings(champion), settings(candidate))


def changed_data(champion: StudyResults, candidate: StudyResults) -> dict[str, tuple[Any, Any]]:
    def identities(study: StudyResults, side: str) -> np.ndarray:
        return study.model().predictions(side).get("identity", np.empty(0, np.uint64))

    def facts(study: StudyResults, other: StudyResults) -> dict[str, Any]:
        own = np.setdiff1d(identities(study, "train"), identities(other, "train"))
        return {
            "hash": study.data_digest,
            "classes": study.classes,
            "input shape": study.input_shape,
            **study.preparation.model_dump(),
            **{f"{side} images": len(identities(study, side)) for side in SPLITS},
            "train images that the other lacks": len(own),
        }

    return _differences(facts(champion, candidate), facts(candidate, champion))
