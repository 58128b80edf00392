"""Saved views of MLflow's UI. Their format is no public API, so a browser test checks it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fitgap.results import StudyResults
from fitgap.tracking.commits import COMMIT
from fitgap.tracking.owned import NOTE, WROTE, unless_edited
from fitgap.tracking.store import Store
from fitgap.tracking.summaries import UNTIL
from fitgap.tracking.sweeps import Sweep
from fitgap.tracking.trials import CURE, CURRENT, DATA, KIND, ROLE, SELECTED, STAR, STUDY, VERDICT
from fitgap.utils.files import digest

VIEW_TAG = "mlflow.sharedViewState."
HISTORY, WINNERS, CURES = "fitgap-chosen", "fitgap-winners", "fitgap-cures"
# With this, the first chart ends within a window of 1280 x 800.
CARD_HEIGHT = 435
ON_RELOAD = (
    "On a team's server MLflow forgets a view at a reload, unless you press Override saved view. "
    "Close its Assistant to give the charts room."
)

Studies = Mapping[str, tuple[StudyResults, Sweep]]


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


def _bars(*metrics: str) -> dict[str, Any]:
    return {"type": "BAR", "metricKey": metrics[0], "selectedMetricKeys": metrics}


def _state(
    tags: dict[str, str],
    sections: dict[str, list[dict[str, Any]]],
    columns: list[str],
    order: str,
    rising: bool = True,
    search: Sequence[str] = (),
) -> str:
    placed = [
        chart | {"uuid": f"c{number}-{at}", "metricSectionId": f"s{number}"}
        for number, charts in enumerate(sections.values())
        for at, chart in enumerate(charts)
    ]
    layout = {"display": True, "columns": 1, "cardHeight": CARD_HEIGHT, "isReordered": True}
    conditions = [f"tags.`{key}` = '{text}'" for key, text in tags.items()]
    state = {
        "searchFilter": " and ".join([*conditions, *search]),
        "compareRunCharts": placed,
        "compareRunSections": [
            layout | {"uuid": f"s{number}", "name": name} for number, name in enumerate(sections)
        ],
        "isAccordionReordered": True,
        "globalLineChartConfig": {"xAxisKey": "step", "lineSmoothness": 0},
        "runsHiddenMode": "SHOW_ALL",
        "selectedColumns": columns,
        "orderByKey": order,
        "orderByAsc": rising,
    }
    return json.dumps(state, separators=(",", ":"))


def _columns(kind: str, *names: str) -> list[str]:
    return [f"{kind}.`{name}`" for name in names]


def _against_decay(sweep: Sweep) -> dict[str, list[dict[str, Any]]]:
    axis = {"xAxisKey": "metric", "selectedXAxisMetricKey": sweep.axis}
    chart = _lines(*sweep.lines) | axis | {"useGlobalXaxisKey": False, "displayPoints": True}
    zero = "" if sweep.rows[0]["weight_decay"] else ", 0 at far left"
    return {f"By decay{zero}: train solid, test dashed, {STAR} upright": [chart]}


def _study_state(name: str, study: StudyResults | None, sweep: Sweep | None) -> str:
    """A run for each setting: its first seed on the plain split."""
    metric = study.protocol.metric if study else "error"
    errors = [f"{side}_{metric}" for side in ("train", "validation", "test")]
    bars = {"Train against test, in the list's order": [_bars(errors[0], errors[2], errors[1])]}
    sections = (_against_decay(sweep) if sweep else bars) | {
        "By epoch: train solid, test dashed": [
            _lines(errors[0], errors[2]),
            _lines("train_loss", "test_loss"),
            _lines(errors[1]),
            _lines("weight_norm"),
        ],
    }
    swept = [key for key in study.swept if key != "weight_decay"] if study else []
    columns = _columns("params", *swept) + _columns("metrics", "weight_decay", *errors, "gap")
    tags = {STUDY: name, ROLE: "holdout", CURRENT: "true"}
    seed = [f"params.seed = '{study.protocol.seed}'"] if study and study.protocol.seeds > 1 else []
    return _state(tags, sections, columns, "metrics.`weight_decay`", search=seed)


def _views(names: Sequence[str], studies: Studies) -> dict[str, tuple[str, str]]:
    views = {
        study_view(name): (
            f"{name}: train against test",
            _study_state(name, *studies.get(name, (None, None))),
        )
        for name in names
    }
    columns = _columns("tags", COMMIT, UNTIL, DATA, VERDICT)
    columns += _columns("metrics", "claimed_error", "weight_decay", "test_error", "gap")
    claims = {f"{STAR} is current. Those below were replaced.": [_bars("claimed_error")]}
    history = _state(
        {KIND: "summary"}, claims, columns, f"tags.`{UNTIL}`", False, [f"tags.`{UNTIL}` != ''"]
    )
    splits = _bars("train_error", "claimed_error", "validation_error")
    compared = {"Winners, in the list's order": [splits]}
    current = {KIND: "summary", CURRENT: "true"}
    views[HISTORY] = ("Delivered models across commits", history)
    views[WINNERS] = (
        "The studies' winners",
        _state(current, compared, columns, "metrics.`validation_error`"),
    )
    if any(study.protocol.cures for study, _ in studies.values()):
        bars = _bars("train_error", "validation_error")
        tags = {ROLE: "cure", SELECTED: "true", CURRENT: "true"}
        columns = _columns("tags", CURE) + _columns("metrics", "validation_error")
        cures = {"Cures, in the list's order": [bars]}
        views[CURES] = ("Cures", _state(tags, cures, columns, "metrics.`validation_error`"))
    return views


def save_views(store: Store, studies: Sequence[str], described: Studies | None = None) -> None:
    """Also the experiment's description, which leads to them. Undescribed, only what is missing."""
    found, views = (
        store.client.get_experiment(store.experiment_id),
        _views(studies, described or {}),
    )
    wanted = {
        VIEW_TAG + key: json.dumps({"name": name, "createdAt": found.creation_time, "state": state})
        for key, (name, state) in views.items()
    }
    links = (
        f"[{name}]({link('', store.experiment_id, key)[1:]})" for key, (name, _) in views.items()
    )
    wanted[NOTE] = f"fitgap's charts: {', '.join(links)}. {ON_RELOAD}"
    # An earlier release left no mark on its views, and MLflow's UI cannot edit one.
    present = {
        key: text
        for key, text in found.tags.items()
        if not key.startswith(VIEW_TAG) or WROTE + key in found.tags
    }
    wanted = {key: text for key, text in wanted.items() if described or key not in found.tags}
    for key, text in unless_edited(wanted, present).items():
        store.client.set_experiment_tag(store.experiment_id, key, text)
