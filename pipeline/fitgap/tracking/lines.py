"""Which registered model a study's versions join, also after the study has been renamed."""

import re
from collections import defaultdict
from collections.abc import Collection

from mlflow import MlflowClient
from mlflow.entities.model_registry import RegisteredModel
from mlflow.exceptions import MlflowException

from fitgap.config.params import BEST
from fitgap.tracking.store import all_runs
from fitgap.tracking.summaries import WEIGHTS
from fitgap.tracking.trials import KIND, MODEL, STUDY

ALIAS = "champion"
# On a registered model: the name that its study's own would have. It keeps the name that it has,
# by which others load it.
SERVES = "fitgap.serves"


def line_name(experiment: str, study: str) -> str:
    """It goes into a URI and into a search."""
    return re.sub(r"[^\w.-]+", "-", f"{experiment}-{study}")


def named(client: MlflowClient, name: str) -> RegisteredModel | None:
    try:
        return client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def line_of(client: MlflowClient, name: str) -> RegisteredModel | None:
    followed = client.search_registered_models(f"tags.`{SERVES}` = '{name}'")
    return named(client, followed[0].name if followed else name)


def other_champions(
    client: MlflowClient, experiment: str, study: str, in_use: Collection[str]
) -> dict[str, bool]:
    """Studies that are gone but have a champion, and whether each once gave this one's model."""
    found = client.get_experiment_by_name(experiment)
    models: dict[str, set[str | None]] = defaultdict(set)
    for run in all_runs(client, found.experiment_id, f"tags.`{KIND}` = 'summary'") if found else ():
        models[run.data.tags.get(STUDY, "")] |= set(map(run.data.tags.get, (WEIGHTS, MODEL)))
    taken = {line.name for one in in_use if (line := line_of(client, line_name(experiment, one)))}
    others = {}
    for name in sorted(filter(None, {*models, BEST} - {*in_use})):
        line = line_of(client, line_name(experiment, name))
        if line and ALIAS in line.aliases and line.name not in taken:
            others[name] = bool(models[name] & models[study] - {None, "none"})
    return others
