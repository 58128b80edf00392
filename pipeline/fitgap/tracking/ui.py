"""MLflow's web UI: the saved views that hold fitgap's charts, and the server behind `fitgap ui`.

A saved view is JSON in a tag of the experiment. MLflow does not document that JSON, so a browser
test checks that the charts appear.
"""

import contextlib
import http.client
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fitgap.analysis.summary import ProjectSummary, StudySummary
from fitgap.config import paths
from fitgap.errors import UserError
from fitgap.reporting.outputs import decay_rows
from fitgap.results import StudyResults
from fitgap.tracking import location
from fitgap.tracking.provenance import CommitFinder
from fitgap.tracking.runs import STAR
from fitgap.tracking.store import MetricPoint, Store, explain_failures
from fitgap.tracking.tags import MARKER_PREFIX, Tag, editable_tag_updates
from fitgap.utils.console import echo, mask_credentials
from fitgap.utils.files import digest

VIEW_TAG_PREFIX = "mlflow.sharedViewState."
HISTORY_VIEW = "fitgap-chosen"
WINNERS_VIEW = "fitgap-winners"
CURES_VIEW = "fitgap-cures"
# In pixels. With this height the first chart fits a window of 1280 x 800.
CHART_HEIGHT = 435
USAGE_HINT = (
    "MLflow forgets a view when you reload or go back, unless you press Override saved view. "
    "Close its Assistant to give the charts room."
)

HOST = "127.0.0.1"
DEFAULT_PORT = 5000

# A chart in the UI's own JSON.
Chart = dict[str, Any]


class DecayChart:
    """Error against weight decay, as metrics that MLflow can draw.

    MLflow's line charts draw one run's history, never a line through several runs. So the chosen
    trial's run holds the whole sweep, with one step for each decay.
    """

    SPLITS = ("train", "test", "validation")

    def __init__(self, rows: list[dict[str, Any]]) -> None:
        """Each row has `weight_decay`, `chosen` and the error on each split, by rising decay."""
        self.rows = rows
        self.has_zero_decay = rows[0]["weight_decay"] == 0
        # A metric's history cannot be rewritten, so each distinct sweep has names of its own.
        self.prefix = f"sweep {digest(rows)[:4]}/"
        self.x_metric = self.prefix + "log10 of the decay"
        self.y_metrics = [self.prefix + name for name in (*self.SPLITS, "chosen")]

    @classmethod
    def for_study(cls, summary: StudySummary) -> Self | None:
        """Return the study's chart, or None if it has too few decays for a line."""
        rows = decay_rows(summary)
        return cls(rows) if len(rows) > 1 else None

    def points(self) -> list[MetricPoint]:
        points = [
            MetricPoint(self.prefix + split, row[split], step)
            for step, row in enumerate(self.rows)
            for split in self.SPLITS
            if row[split] is not None
        ]
        max_error = max(point.value for point in points)
        for step, (row, x) in enumerate(zip(self.rows, self._x_positions(), strict=True)):
            points.append(MetricPoint(self.x_metric, x, step))
            if row["chosen"]:
                # A vertical line at the chosen decay, on two steps after the sweep's.
                for extra_step, y in enumerate((0, max_error), len(self.rows)):
                    points.append(MetricPoint(self.x_metric, x, extra_step))
                    points.append(MetricPoint(self.prefix + "chosen", y, extra_step))
        return points

    def _x_positions(self) -> list[float]:
        """Return log10 of the decays, since MLflow has no log scale for this axis."""
        positions = [math.log10(row["weight_decay"]) for row in self.rows if row["weight_decay"]]
        if self.has_zero_decay:
            positions.insert(0, math.floor(positions[0] - 0.5))
        return positions


@dataclass(frozen=True)
class View:
    """A saved view: which runs it lists, with which columns, and its charts by section title."""

    key: str
    name: str
    conditions: list[str]
    sections: dict[str, list[Chart]]
    columns: list[str]
    order_by: str
    ascending: bool = True

    def tag_value(self, created_at: int | None) -> str:
        """Return the view as the JSON that the UI reads."""
        layout = {"display": True, "columns": 1, "cardHeight": CHART_HEIGHT, "isReordered": True}
        sections, charts = [], []
        for section, (title, section_charts) in enumerate(self.sections.items()):
            sections.append(layout | {"uuid": f"s{section}", "name": title})
            for index, chart in enumerate(section_charts):
                ids = {"uuid": f"c{section}-{index}", "metricSectionId": f"s{section}"}
                charts.append(chart | ids)
        state = {
            "searchFilter": " and ".join(self.conditions),
            "compareRunCharts": charts,
            "compareRunSections": sections,
            "isAccordionReordered": True,
            "globalLineChartConfig": {"xAxisKey": "step", "lineSmoothness": 0},
            "runsHiddenMode": "SHOW_ALL",
            "selectedColumns": self.columns,
            "orderByKey": self.order_by,
            "orderByAsc": self.ascending,
        }
        state_json = json.dumps(state, separators=(",", ":"))
        return json.dumps({"name": self.name, "createdAt": created_at, "state": state_json})


def study_view_key(study: str) -> str:
    return f"fitgap-study-{digest(study)[:8]}"


def view_link(server: str, experiment_id: str, view_key: str) -> str:
    """Return the address that opens a saved view on its charts."""
    return f"{server.rstrip('/')}/{_view_fragment(experiment_id, view_key)}"


def _view_fragment(experiment_id: str, view_key: str) -> str:
    return (
        f"#/experiments/{experiment_id}/runs"
        f"?workflowType=machine_learning&compareRunsMode=CHART&viewStateShareKey={view_key}"
    )


def _line_chart(*metrics: str) -> Chart:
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


def _bar_chart(*metrics: str) -> Chart:
    return {"type": "BAR", "metricKey": metrics[0], "selectedMetricKeys": metrics}


def _columns(kind: str, *names: str) -> list[str]:
    return [f"{kind}.`{name}`" for name in names]


def _tags_equal(tags: Mapping[str, str]) -> list[str]:
    return [f"tags.`{key}` = '{value}'" for key, value in tags.items()]


def _study_view(
    name: str, study: StudyResults | None = None, decay_chart: DecayChart | None = None
) -> View:
    """Return a view with one run for each setting: its first seed on the plain split.

    `study` is None for a study that has not been tracked yet.
    """
    conditions = _tags_equal({Tag.STUDY: name, Tag.ROLE: "holdout", Tag.CURRENT: "true"})
    metric, swept_keys = "error", []
    if study:
        metric = study.protocol.metric
        swept_keys = [key for key in study.swept if key != "weight_decay"]
        if study.protocol.seeds > 1:
            conditions.append(f"params.seed = '{study.protocol.seed}'")
    train, validation, test = f"train_{metric}", f"validation_{metric}", f"test_{metric}"

    if decay_chart:
        zero_note = ", 0 at far left" if decay_chart.has_zero_decay else ""
        title = f"By decay{zero_note}: train solid, test dashed, {STAR} upright"
        main_chart = _line_chart(*decay_chart.y_metrics) | {
            "xAxisKey": "metric",
            "selectedXAxisMetricKey": decay_chart.x_metric,
            "useGlobalXaxisKey": False,
            "displayPoints": True,
        }
    else:
        title = "Train against test, in the list's order"
        main_chart = _bar_chart(train, test, validation)
    epoch_charts = [
        _line_chart(train, test),
        _line_chart("train_loss", "test_loss"),
        _line_chart(validation),
        _line_chart("weight_norm"),
    ]
    metric_columns = _columns("metrics", "weight_decay", train, validation, test, "gap")
    return View(
        key=study_view_key(name),
        name=f"{name}: train against test",
        conditions=conditions,
        sections={title: [main_chart], "By epoch: train solid, test dashed": epoch_charts},
        columns=_columns("params", *swept_keys) + metric_columns,
        order_by="metrics.`weight_decay`",
    )


def _summary_views() -> list[View]:
    """Return the views of summary runs: all delivered models, and the current ones."""
    columns = _columns("tags", Tag.COMMIT, Tag.UNTIL, Tag.DATA, Tag.VERDICT)
    columns += _columns("metrics", "claimed_error", "weight_decay", "test_error", "gap")
    history = View(
        key=HISTORY_VIEW,
        name="Delivered models across commits",
        conditions=[*_tags_equal({Tag.KIND: "summary"}), f"tags.`{Tag.UNTIL}` != ''"],
        sections={f"{STAR} is current. Those below were replaced.": [_bar_chart("claimed_error")]},
        columns=columns,
        order_by=f"tags.`{Tag.UNTIL}`",
        ascending=False,
    )
    errors = _bar_chart("train_error", "claimed_error", "validation_error")
    winners = View(
        key=WINNERS_VIEW,
        name="The studies' winners",
        conditions=_tags_equal({Tag.KIND: "summary", Tag.CURRENT: "true"}),
        sections={"Winners, in the list's order": [errors]},
        columns=columns,
        order_by="metrics.`validation_error`",
    )
    return [history, winners]


def _cures_view() -> View:
    return View(
        key=CURES_VIEW,
        name="Cures",
        conditions=_tags_equal({Tag.ROLE: "cure", Tag.SELECTED: "true", Tag.CURRENT: "true"}),
        sections={"Cures, in the list's order": [_bar_chart("train_error", "validation_error")]},
        columns=_columns("tags", Tag.CURE) + _columns("metrics", "validation_error"),
        order_by="metrics.`validation_error`",
    )


def update_views(store: Store, studies: Sequence[StudyResults], summary: ProjectSummary) -> None:
    """Save the views of these studies, replacing those that fitgap saved before."""
    views = [
        _study_view(study.name, study, DecayChart.for_study(summary.studies[study.name]))
        for study in studies
    ]
    views += _summary_views()
    if any(study.protocol.cures for study in studies):
        views.append(_cures_view())
    _save_views(store, views, replace=True)


def _save_views(store: Store, views: Sequence[View], replace: bool) -> None:
    """Save the views, and a description of the experiment that links to them."""
    experiment = store.client.get_experiment(store.experiment_id)
    tags = {VIEW_TAG_PREFIX + view.key: view.tag_value(experiment.creation_time) for view in views}
    links = [f"[{view.name}]({_view_fragment(store.experiment_id, view.key)})" for view in views]
    tags[Tag.DESCRIPTION] = f"fitgap's charts: {', '.join(links)}. {USAGE_HINT}"
    if not replace:
        tags = {key: value for key, value in tags.items() if key not in experiment.tags}

    # A view stored without a marker, as in format 1, is fitgap's own, and may be overwritten.
    existing = {
        key: value
        for key, value in experiment.tags.items()
        if not key.startswith(VIEW_TAG_PREFIX) or MARKER_PREFIX + key in experiment.tags
    }
    for key, value in editable_tag_updates(tags, existing).items():
        store.client.set_experiment_tag(store.experiment_id, key, value)


def serve_ui(experiment: str, studies: Sequence[str], port: int | None) -> None:
    """Print a link to each view, and serve the UI until interrupted.

    If the store is a server already, its links are printed and nothing is started.
    """
    with explain_failures():
        store = Store(experiment)
        # Every link must open, even before the first run.
        _save_views(store, [*map(_study_view, studies), *_summary_views()], replace=False)
        CommitFinder(store).tag_runs(store.runs())
        experiment_tags = store.client.get_experiment(store.experiment_id).tags

    view_keys = {f"Train against test error in {study}": study_view_key(study) for study in studies}
    view_keys["The delivered models across commits"] = HISTORY_VIEW
    view_keys["The studies' winners"] = WINNERS_VIEW
    if VIEW_TAG_PREFIX + CURES_VIEW in experiment_tags:
        view_keys["The cures"] = CURES_VIEW

    def print_links(server: str) -> None:
        for title, key in view_keys.items():
            print(f"{title}:\n  {view_link(server, store.experiment_id, key)}")
        print(USAGE_HINT, flush=True)

    if location.tracking_uri().startswith(("http://", "https://")):
        print_links(mask_credentials(location.tracking_uri()))
        return
    port = _choose_port(port)
    echo("Starting MLflow, which takes some seconds.")
    # Treat SIGTERM like Ctrl-C, so that the server is stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), _run_server(port) as process:
        print_links(f"http://{HOST}:{port}")
        print("Press Ctrl-C to stop.", flush=True)
        if process.wait() != 0:
            raise _server_error()


def _choose_port(requested: int | None) -> int:
    """Return the requested port, or else the default one if it is free, or else any free one."""
    for port in [DEFAULT_PORT, 0] if requested is None else [requested]:
        with contextlib.suppress(OSError), socket.create_server((HOST, port)) as probe:
            return probe.getsockname()[1]
    raise UserError(f"Port {requested} is taken. Name another with --port, or leave --port out.")


@contextlib.contextmanager
def _run_server(port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Run `mlflow server` on this machine. Yields its process once it answers."""
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port)]
    command += ["--no-serve-artifacts"]
    command += ["--default-artifact-root", location.artifact_folder().as_uri()]
    # Under gunicorn or waitress MLflow serves no Assistant API. Under its default, uvicorn, the
    # Assistant would look for language models on this machine, and no option turns that off.
    if sys.platform == "win32":
        command += ["--waitress-opts", "--threads=8"]
    else:
        options = "--threads 8 --timeout 0 --graceful-timeout 2"
        command += ["--workers", "1", "--gunicorn-opts", options]

    file = location.sqlite_file()
    environment = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    # Not on the command line, where other users of the machine could read a password.
    environment["MLFLOW_BACKEND_STORE_URI"] = (
        location.sqlite_uri(file) if file else location.tracking_uri()
    )
    # The job runner is of no use here, and would take most of the server's time and memory.
    environment["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"

    with _server_log().open("wb") as log:
        # Outside the project's folder, whose modules could shadow a library.
        process = subprocess.Popen(
            command, cwd=paths.cache_dir(), env=environment, stdout=log, stderr=log
        )
    try:
        while not _is_healthy(port):
            if process.poll() is not None:
                raise _server_error()
            time.sleep(0.2)
        yield process
    finally:
        process.terminate()
        process.wait()


def _is_healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.HTTPStatus.OK
        except (OSError, http.client.HTTPException):
            return False


def _server_log() -> Path:
    return paths.cache_dir() / "mlflow-server.log"


def _server_error() -> UserError:
    return UserError(f"MLflow's server stopped with an error. Its output is in {_server_log()}.")
