"""The labels that the best study doubts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fitgap.analysis.doubts import Doubts, doubts
from fitgap.analysis.study import StudyAnalysis
from fitgap.data.dataset import Caution
from fitgap.data.sources.collection import normal
from fitgap.reporting import comparison
from fitgap.reporting.galleries import Gallery, ThumbnailCache, varied
from fitgap.utils.formatting import count, percent

COLUMNS = ("path", "side", "label", "suggested", "doubt", "flagged")
FEWEST_SHOWN, MOST_SHOWN = 12, 96
HOW = (
    "In report.html, decide on each doubtful label and save corrections.csv; or copy its row from "
    "reports/labels.csv into that file, with the right label or an empty one to drop the image. "
    "Put the file beside params.yaml, and write there, under data:"
    "\n  corrections: corrections.csv"
)


@dataclass(frozen=True)
class Labels:
    view: StudyAnalysis
    # Of the data set, for each image that was judged.
    rows: np.ndarray
    found: Doubts

    @classmethod
    def judged_by_the_best(cls, views: Sequence[StudyAnalysis]) -> Self | None:
        """None for points, or where no study has stored scores."""
        able = [view for view in views if view.chosen and view.delivered and view.dataset.is_images]
        if not able:
            return None
        view = comparison.best(able)
        assert view.chosen
        held_out = [(one, "validation") for one in view.checks("doubt") or view.chosen.results]
        held_out += [] if view.nested else [(one, "test") for one in view.tested]
        scores = [own for one, side in held_out if (own := one.scores(side)) is not None]
        if len(scores) < len(held_out):
            return None
        every = np.concatenate([one.predictions(side)["row"] for one, side in held_out])
        # Further seeds and random splits judge an image again.
        rows, first = np.unique(every, return_index=True)
        may_fit = ~np.isin(rows, view.splits.test)
        labels = view.dataset.labels[rows]
        judged = np.concatenate(scores)[first]
        if view.chosen.recipe.class_weight == "adjusted":
            # Which class an image truly has does depend on how common each is.
            judged = judged + np.log(view.class_counts.clip(1))
        return cls(view, rows, doubts(judged, labels, may_fit))

    @property
    def _ranked(self) -> np.ndarray:
        return np.argsort(-self.found.doubt, kind="stable")

    def table(self) -> list[dict[str, Any]]:
        dataset, found, splits = self.view.dataset, self.found, self.view.side_names
        cells = (
            (
                dataset.names[row],
                splits[row],
                dataset.classes[dataset.labels[row]],
                dataset.classes[found.suggested[at]],
                float(f"{found.doubt[at]:.6g}"),
                bool(found.flagged[at]),
            )
            for at, row in zip(self._ranked, self.rows[self._ranked], strict=True)
        )
        return [dict(zip(COLUMNS, one, strict=True)) for one in cells]

    @property
    def estimate(self) -> str:
        judged, wrong = count(len(self.rows), "label"), self.found.doubt.sum()
        if not self.found.can_tell:
            return (
                f"Even the best study, {self.view.name}, errs too often to tell how many of the "
                f"{judged} that it judged are wrong, so none is flagged."
            )
        return (
            f"About {wrong:,.0f} of {judged} ({percent(wrong / len(self.rows))}) look wrong to the "
            f"study {self.view.name}, which flags {self.found.flagged.sum():,}."
        )

    def notes(self) -> list[str]:
        notes = [
            f"{self.estimate} Each image was judged by a model that was not trained on it. A hard "
            "image looks the same as a wrong label, so look before you decide."
        ]
        if len(self.rows) < len(self.view.splits.non_test) + len(self.view.splits.test):
            notes.append("Training images are judged too in a study with folds: 5.")
        return [*notes, HOW]

    def cautions(self) -> list[Caution]:
        text = f"{self.estimate} Wrong labels teach mistakes and inflate the error. {HOW}"
        return [Caution("labels", text)] * (self.found.many and self.view.dataset.is_user_data)

    def gallery(self, darkroom: ThumbnailCache) -> Gallery:
        """The flagged ones or, if they are few, the most doubtful. None that is decided already."""
        dataset, found, ranked = self.view.dataset, self.found, self._ranked
        ranked = ranked[found.suggested[ranked] != dataset.labels[self.rows[ranked]]]
        undecided = [normal(dataset.names[row]) not in dataset.decided for row in self.rows[ranked]]
        ranked = ranked[np.array(undecided, bool)][: max(FEWEST_SHOWN, found.flagged.sum())]
        photos, by_doubt = [], (-found.doubt).__getitem__
        for at in sorted(ranked[varied(dataset, self.rows[ranked], MOST_SHOWN)], key=by_doubt):
            row, said = self.rows[at], dataset.classes[found.suggested[at]]
            caption = (
                f"Labelled {dataset.classes[dataset.labels[row]]}{self.view.side_in_words(row)}, "
                f"looks like {said} (doubt {found.doubt[at]:.0%})"
            )
            photos.append(darkroom.photo(row, caption, said))
        return Gallery("The most doubtful labels", photos)
