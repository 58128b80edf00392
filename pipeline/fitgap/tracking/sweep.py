"""The runs that hold a study's chart of error against weight decay.

MLflow's line charts draw a run's history, never a line through several runs, and they have one
colour for each run. So each line of the chart is a run, with a step for each decay. A history
cannot be rewritten, so a line that changes gets a new run. The metrics' names never change, and a
view that a user has saved finds the new run by its tags.
"""

import math
from dataclasses import dataclass
from typing import Self

from mlflow.entities import Run

from fitgap.analysis.summary import DecayPoint, StudySummary
from fitgap.results import StudyResults
from fitgap.tracking.provenance import origin_tags
from fitgap.tracking.store import MetricPoint, Store
from fitgap.tracking.tags import Tag, editable_tag_updates
from fitgap.utils import formatting
from fitgap.utils.files import digest

# MLflow has no log scale for a metric on the x axis, and takes the metric's name for the axis's
# title. A name may hold no comma or bracket.
DECAY_METRIC = "weight decay as a power of ten - so -2 means 0.01 and 0 means 1"
# The colours of the report's figures, and paler ones for the errors without decay.
COLOURS = {"train": "#0072B2", "test": "#D55E00", "validation": "#009E73"}
NO_DECAY_COLOURS = {"train": "#A3CCE3", "test": "#F0C5A3", "validation": "#A3DCCD"}
CHOSEN_COLOUR = "#8C8C8C"
# The Views menu opens a view as a table, which shows 50 letters of this.
LINE_NOTE = (
    "A chart's line: press the chart button above. The experiment's description links to it."
)


@dataclass(frozen=True)
class Line:
    """One line of the chart."""

    # What it shows, whatever the decays are: "train", "test without decay", "chosen" and so on.
    key: str
    # Its words in the legend.
    label: str
    colour: str
    # (log10 of the decay, error)
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class DecayChart:
    """The errors of a study's chosen setting, at each of the study's weight decays."""

    study: StudyResults
    summary: StudySummary

    @classmethod
    def for_study(cls, study: StudyResults, summary: StudySummary) -> Self | None:
        """Return the study's chart, or None if it has too few decays for one."""
        return cls(study, summary) if len(summary.by_decay) > 1 else None

    @property
    def error_metric(self) -> str:
        """The name of the lines' metric, which the UI repeats in the title and in the legend."""
        return f"{self.summary.metric_name} rate"

    @property
    def held_out_split(self) -> str:
        return "validation" if math.isnan(self.summary.by_decay[0].test_error) else "test"

    @property
    def repeats(self) -> list[str]:
        """What each point is a mean over. It is empty if a point is one trial."""
        protocol = self.study.protocol
        kinds = {
            "seeds": protocol.seeds > 1,
            "folds": protocol.folds,
            "random splits": protocol.random_splits,
        }
        return [kind for kind, is_used in kinds.items() if is_used]

    @property
    def fixed_keys(self) -> list[str]:
        """The other swept keys, which the chart holds at their chosen values."""
        return [key for key in self.study.swept if key != "weight_decay"]

    def lines(self) -> list[Line]:
        """Return the lines in the order of the legend."""
        points = self.summary.by_decay
        splits = [split for split in COLOURS if not math.isnan(_error(points[0], split))]
        decayed = {math.log10(point.weight_decay): point for point in points if point.weight_decay}
        lines = []
        for split in splits:
            errors = [(x, _error(point, split)) for x, point in decayed.items()]
            lines.append(Line(split, self._label(split), COLOURS[split], errors))

        held_out = self.held_out_split
        for x, point in decayed.items():
            if point.chosen:
                # An upright line through that decay's errors. MLflow puts a dot on every point, so
                # it has no other. The tooltip gives a line's first point at each decay.
                in_order = sorted(splits, key=lambda split: split != held_out)
                upright = [(x, _error(point, split)) for split in in_order]
                lines.append(Line("chosen", self._chosen_label(), CHOSEN_COLOUR, upright))

        # A decay of 0 has no place on a log axis, so its errors are level lines across the chart.
        if points[0].weight_decay == 0:
            positions = list(decayed)
            if len(positions) == 1:
                positions = [positions[0] + shift for shift in (-0.5, 0, 0.5)]
            for split in ("train", held_out):
                label = f"{self._label(split)}, no decay"
                if points[0].chosen and split == held_out:
                    label = f"{self._chosen_label()}, {self._label(split)}"
                level = [(x, _error(points[0], split)) for x in positions]
                lines.append(Line(f"{split} without decay", label, NO_DECAY_COLOURS[split], level))
        return lines

    def _label(self, split: str) -> str:
        return f"mean {split}" if self.repeats else split

    def _chosen_label(self) -> str:
        recipe = self.study.require_delivered().recipe
        words = [f"chosen: decay {formatting.value(recipe.weight_decay)}"]
        if self.fixed_keys:
            words.append(recipe.describe(self.fixed_keys))
        return ", ".join(words)


def _error(point: DecayPoint, split: str) -> float:
    return getattr(point, f"{split}_error")


class LineLogger:
    """Writes the run of one line of a chart."""

    def __init__(self, store: Store, chart: DecayChart, line: Line, position: int) -> None:
        self.store = store
        self.chart = chart
        self.line = line
        self.position = position
        study = chart.study
        self.digest = digest(
            study.name, study.data_digest, chart.error_metric, DECAY_METRIC, line.key, line.points
        )

    def write(self, existing_run: Run | None) -> Run:
        """Make the line's run current, and create it if there is none."""
        run = existing_run or self._create()
        tags = {Tag.POSITION: str(self.position), Tag.CURRENT: "true", Tag.RESULT: self.digest}
        editable = {Tag.NAME: self.line.label, Tag.COLOUR: self.line.colour}
        self.store.update_tags(run, tags, editable)
        return run

    def _create(self) -> Run:
        study, line = self.chart.study, self.line
        tags = origin_tags(study.name, study.data_digest, "sweep")
        # The chart must not draw it before it is whole.
        tags |= {Tag.LINE: line.key, Tag.CURRENT: "false"}
        tags |= editable_tag_updates({Tag.NAME: line.label, Tag.DESCRIPTION: LINE_NOTE}, {})
        run_id = self.store.start_run(line.label, tags, {})

        metrics = []
        for step, (x, error) in enumerate(line.points):
            metrics.append(MetricPoint(self.chart.error_metric, error, step))
            metrics.append(MetricPoint(DECAY_METRIC, x, step))
        self.store.log_metrics(run_id, metrics)
        self.store.client.set_terminated(run_id)
        return self.store.client.get_run(run_id)
