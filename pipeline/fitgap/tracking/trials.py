"""A trial as an MLflow run: its name, params, tags and curves."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from fitgap.config.params import Protocol
from fitgap.config.paths import is_experiment
from fitgap.config.recipe import Recipe
from fitgap.results import Result, Trial
from fitgap.tracking.commits import COMMIT, STARTED_FROM, UNCOMMITTED, started_from
from fitgap.tracking.owned import COLOUR, NAME, NOTE, unless_edited
from fitgap.tracking.store import Store
from fitgap.tracking.writers import WRITER, this_writer
from fitgap.utils import formatting

STUDY, TRIAL, KIND = "fitgap.study", "fitgap.trial", "fitgap.kind"
# Set last, so a run that has it is whole.
RESULT = "fitgap.result"
CURRENT = "fitgap.current"
# Of a summary run or a registered version: the delivered trial's id, and its result's digest.
DELIVERED, MODEL = "fitgap.delivered", "fitgap.model"
DATA, ROLE, SELECTED = "fitgap.data", "fitgap.role", "fitgap.selected"
CURE, VERDICT = "fitgap.cure", "fitgap.verdict"
OF_CURES = ("cure", "screen", "curve")
STAR = "★"
# By the decay's power of ten: a rainbow that changes fastest where sweeps are densest.
COLOURS = {
    **{-8: "14143c", -5: "4b2aa6", -4: "1f5fe0", -3: "12a5d9", -2.5: "0c9c86", -2: "3f9e1f"},
    **{-1.5: "a08c00", -1: "f07f00", -0.5: "e8421a", 0: "c4122f", 1: "c21e9a", 4: "4d0a45"},
}
NO_DECAY = "#555555"
KEPT_EPOCH = (
    "Early stopping kept the weights of epoch {:.0f}. MLflow's tables show a curve's last point, "
    "so each curve ends with one more, which repeats that epoch."
)


def origin_tags(study: str, data_digest: str, kind: str) -> dict[str, str]:
    own = {STUDY: study, KIND: kind, CURRENT: str(not is_experiment()).lower()}
    own |= {DATA: data_digest, WRITER: this_writer(), "mlflow.source.name": "fitgap"}
    return own | {COMMIT: UNCOMMITTED, STARTED_FROM: started_from()}


def decay_colour(decay: float) -> str:
    """By the decay alone, so that it stays as runs are added."""
    if not decay:
        return NO_DECAY
    shades = np.array([list(bytes.fromhex(colour)) for colour in COLOURS.values()]).T
    mixed = (round(np.interp(math.log10(decay), list(COLOURS), shade)) for shade in shades)
    return f"#{bytes(mixed).hex()}"


def recipe_params(recipe: Recipe) -> dict[str, str]:
    # Python's own spelling of numbers, which MLflow's filters and users' scripts expect.
    return {
        key: str(value) if isinstance(value, float) else formatting.value(value)
        for key, value in recipe.effective_settings().items()
    }


def _curve_points(records: Iterable[dict[str, float]]) -> Iterator[tuple[str, float, int]]:
    for record in records:
        for name, amount in record.items():
            if name != "epoch" and math.isfinite(amount):
                yield name, amount, int(record["epoch"])


class TrialRuns:
    """Writes one study's runs, the same way during training and after it."""

    def __init__(
        self,
        store: Store,
        study: str,
        protocol: Protocol,
        swept: Sequence[str],
        recipes: Iterable[Recipe],
        data_digest: str,
    ) -> None:
        self.store, self.study, self.protocol, self.swept = store, study, protocol, swept
        self.recipes, self.data_digest = list(dict.fromkeys(recipes)), data_digest

    def name(self, trial: Trial, chosen: bool = False) -> str:
        """What differs comes first and short, since the UI's list cuts names after 20 letters."""
        recipe, others = trial.recipe, [key for key in self.swept if key != "weight_decay"]
        words = [STAR] * chosen + [trial.cure] * bool(trial.cure)
        if trial.role in OF_CURES:
            others = ["train_size"] * (trial.role == "curve")
        if len(others) > 1 or (others and "weight_decay" in self.swept):
            # Only the values: the table has a column for each key.
            words += [recipe.format_value(key) for key in others]
        else:
            words += [f"{key}={recipe.format_value(key)}" for key in others]
        if "weight_decay" in self.swept or trial.role in OF_CURES:
            words.append(f"decay={formatting.value(recipe.weight_decay)}")
        words += [f"seed={trial.seed}"] if self.protocol.seeds > 1 else []
        words += [f"outer={trial.outer_fold}"] if trial.outer_fold is not None else []
        words += [f"fold={trial.fold}"] if trial.fold is not None else []
        words += [trial.role] * (trial.role in ("refit", "screen", "curve"))
        return " ".join(map(str, [*words, self.study]))

    def colour(self, trial: Trial) -> str:
        """Where the decay is not swept, a hue that the setting's id picks."""
        if "weight_decay" in self.swept or trial.role in OF_CURES:
            return decay_colour(trial.recipe.weight_decay)
        return decay_colour(10 ** (int(trial.setting[-4:], 16) / 2**16 * 6 - 5))

    @cached_property
    def origin(self) -> dict[str, str]:
        return origin_tags(self.study, self.data_digest, "trial")

    def start(self, trial: Trial, name: str | None = None) -> str:
        tags = self.origin | {TRIAL: trial.id, "fitgap.setting": trial.setting, ROLE: trial.role}
        tags |= {KIND: "cure"} if trial.role in OF_CURES else {}
        tags |= {CURE: trial.cure} if trial.cure else {}
        tags |= unless_edited({NAME: name or self.name(trial), COLOUR: self.colour(trial)}, {})
        params = recipe_params(trial.recipe) | {"seed": str(trial.seed)}
        params |= {} if trial.fold is None else {"fold": str(trial.fold)}
        return self.store.start(tags[NAME], tags, params)

    def log(self, run_id: str, records: Iterable[dict[str, float]]) -> None:
        self.store.log(run_id, _curve_points(records))

    def finish(self, run_id: str, result: Result, tags: Mapping[str, str] = {}) -> None:
        last, kept = result.history[-1] if result.history else {"epoch": 0}, result.measures
        # Params sort as text, so the decay is a metric too. Last, since Compare opens on the first.
        points = [("weight_decay", result.recipe.weight_decay, 0)]
        if result.recipe.early_stopping:
            points += [(f"kept_{name}", at, 0) for name, at in kept.items()]
        if kept.get("epoch") != last["epoch"]:
            # The table must show the weights that were kept or, after divergence, no number.
            step = int(last["epoch"]) + 1
            points += [(name, result.measure(name), step) for name in last if name != "epoch"]
            tags = {**tags, **({NOTE: KEPT_EPOCH.format(kept["epoch"])} if kept else {})}
        self.store.log(run_id, points)
        self.store.client.set_terminated(run_id, "FAILED" if result.diverged else "FINISHED")
        self.store.tag(run_id, {**tags, "fitgap.status": result.status, RESULT: result.digest})
