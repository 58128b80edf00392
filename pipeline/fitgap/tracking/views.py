"""Saved views of MLflow's UI. Their format is no public API, so a browser test checks it."""

import json
import time
from collections.abc import Sequence
from typing import Any

from fitgap.project.files import digest
from fitgap.tracking.store import Store
from fitgap.tracking.trials import CURRENT, KIND, STUDY

VIEW_TAG = "mlflow.sharedViewState."
HISTORY = "fitgap-chosen"


def study_view(study: str) -> str:
    return f"fitgap-study-{digest(study)[:8]}"


def link(server: str, experiment_id: str, view: str) -> str:
    return (
        f"{server.rstrip('/')}/#/experiments/{experiment_id}/runs"
        f"?workflowType=machine_learning&compareRunsMode=CHART&viewStateShareKey={view}"
    )


def _lines(*metrics: str) -> dict[str, Any]:
    return {
        "type": "LINE",
        "metricKey": metrics[-1],
        "selectedMetricKeys": metrics,
        "xAxisKey": "step",
        "scaleType": "linear",
        "displayPoints": False,
        "lineSmoothness": 0,
        "useGlobalLineSmoothing": False,
    }


def _bars(metric: str) -> dict[str, Any]:
    return {"type": "BAR", "metricKey": metric}


def _state(
    search: str, section: str, charts: list[dict[str, Any]], columns: list[str], **order: Any
) -> str:
    placed = [chart | {"uuid": f"c{at}", "metricSectionId": "s"} for at, chart in enumerate(charts)]
    layout = {"uuid": "s", "name": section, "display": True, "columns": 1, "cardHeight": 500}
    state = {
        "searchFilter": search,
        "compareRunCharts": placed,
        "compareRunSections": [layout | {"isReordered": True}],
        "isAccordionReordered": True,
        "globalLineChartConfig": {"xAxisKey": "step", "lineSmoothness": 0},
        "runsHiddenMode": "SHOW_ALL",
        "selectedColumns": columns,
    }
    return json.dumps(state | order, separators=(",", ":"))


def _study_state(study: str) -> str:
    search = f"tags.`{STUDY}` = '{study}' and tags.`{KIND}` = 'trial' and tags.`{CURRENT}` = 'true'"
    charts = [
        _lines("train_error", "test_error"),
        _lines("train_loss", "test_loss"),
        _lines("validation_error"),
        _lines("weight_norm"),
    ]
    shown = ("weight_decay", "train_error", "validation_error", "test_error", "gap")
    columns = [f"metrics.`{name}`" for name in shown]
    order = {"orderByKey": "metrics.`weight_decay`", "orderByAsc": True}
    return _state(search, "Train solid, test dashed", charts, columns, **order)


def _history_state() -> str:
    charts = [_bars("test_error"), _bars("gap")]
    columns = ["tags.`fitgap.commit`", "tags.`fitgap.data`", "tags.`fitgap.verdict`"]
    columns += [f"metrics.`{name}`" for name in ("weight_decay", "test_error", "gap")]
    order = {"orderByKey": "attributes.start_time", "orderByAsc": False}
    return _state(
        f"tags.`{KIND}` = 'summary'", "Chosen models, newest first", charts, columns, **order
    )


def save_views(store: Store, studies: Sequence[str]) -> None:
    views = {
        study_view(study): (f"{study}: current trials", _study_state(study)) for study in studies
    }
    views[HISTORY] = ("Chosen models across commits", _history_state())
    tags = store.client.get_experiment(store.experiment_id).tags
    for key, (name, state) in views.items():
        if json.loads(tags.get(VIEW_TAG + key, "{}")).get("state") != state:
            view = {"name": name, "createdAt": int(1000 * time.time()), "state": state}
            store.client.set_experiment_tag(store.experiment_id, VIEW_TAG + key, json.dumps(view))
