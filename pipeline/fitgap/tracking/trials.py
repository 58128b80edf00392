"""A trial as an MLflow run: its name, params, tags and curves."""

import colorsys
import math
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from fitgap.project import paths
from fitgap.results import Result, Trial
from fitgap.settings.params import Protocol
from fitgap.settings.recipe import Recipe
from fitgap.text import wording
from fitgap.tracking.store import Store
from fitgap.tracking.writers import WRITER, this_writer

STUDY, TRIAL, KIND = "fitgap.study", "fitgap.trial", "fitgap.kind"
# Set last, so a run that has it is whole.
RESULT = "fitgap.result"
CURRENT = "fitgap.current"
# Of a summary run or a registered version: the delivered trial's id, and its result's digest.
DELIVERED, MODEL = "fitgap.delivered", "fitgap.model"


@cache
def commit() -> str:
    asked = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    if not shutil.which("git"):
        return ""
    return subprocess.run(asked, cwd=paths.home(), capture_output=True, text=True).stdout.strip()


def origin_tags(study: str, data_digest: str, kind: str) -> dict[str, str]:
    source = {"mlflow.source.git.commit": commit()} if commit() else {}
    own = {STUDY: study, KIND: kind, CURRENT: "true", "fitgap.data": data_digest}
    own[WRITER] = this_writer()
    return own | source | {"fitgap.commit": commit() or "none", "mlflow.source.name": "fitgap"}


def recipe_params(recipe: Recipe) -> dict[str, str]:
    # Python's own spelling of numbers, which MLflow's filters and users' scripts expect.
    return {
        key: str(value) if isinstance(value, float) else wording.value(value)
        for key, value in recipe.in_effect().items()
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

    def name(self, trial: Trial) -> str:
        """What differs comes first and short, since the UI's list cuts names after 20 letters."""
        words = [f"{key}={wording.value(getattr(trial.recipe, key))}" for key in self.swept]
        words = [word.replace("weight_decay=", "decay=") for word in words]
        words += [f"seed={trial.seed}"] if self.protocol.seeds > 1 else []
        words += [f"outer={trial.outer_fold}"] if trial.outer_fold is not None else []
        words += [f"fold={trial.fold}"] if trial.fold is not None else []
        return " ".join([*words, *(["refit"] if trial.role == "refit" else []), self.study])

    def colour(self, trial: Trial) -> str:
        """From orange through green to violet along the sweep."""
        if trial.recipe not in self.recipes:
            # From a later round of a search. The track stage colours it by its place.
            return "#808080"
        place = self.recipes.index(trial.recipe) / max(1, len(self.recipes) - 1)
        shades = colorsys.hsv_to_rgb(0.04 + 0.74 * place, 0.9, 0.78)
        return "#" + "".join(f"{round(255 * shade):02x}" for shade in shades)

    def start(self, trial: Trial) -> str:
        tags = origin_tags(self.study, self.data_digest, "trial") | {
            TRIAL: trial.id,
            "fitgap.setting": trial.setting,
            "fitgap.role": trial.role,
            "mlflow.runColor": self.colour(trial),
        }
        params = recipe_params(trial.recipe) | {"seed": str(trial.seed)}
        params |= {} if trial.fold is None else {"fold": str(trial.fold)}
        run_id = self.store.start(self.name(trial), tags, params)
        # Params sort as text, so the decay is a metric too.
        self.store.log(run_id, [("weight_decay", trial.recipe.weight_decay, 0)])
        return run_id

    def log(self, run_id: str, records: Iterable[dict[str, float]]) -> None:
        self.store.log(run_id, _curve_points(records))

    def finish(self, run_id: str, result: Result) -> None:
        if result.recipe.early_stopping:
            # The curves run on past the epoch whose weights were kept.
            kept = ((f"kept_{name}", at, 0) for name, at in result.measures.items())
            self.store.log(run_id, kept)
        self.store.client.set_terminated(run_id, "FAILED" if result.diverged else "FINISHED")
        self.store.tag(run_id, {"fitgap.status": result.status, RESULT: result.digest})
