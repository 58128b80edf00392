"""Serves MLflow's UI on this machine, and prints links to the saved views."""

import contextlib
import json
import os
import signal
import socket
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fitgap.errors import UserError
from fitgap.tracking import views
from fitgap.tracking.address import artifact_folder, tracking_uri
from fitgap.tracking.store import Store, explained_failures
from fitgap.tracking.sync import note_commits
from fitgap.utils.console import mask_credentials

HOST = "127.0.0.1"
USUAL_PORT = 5000
SCRIPT = Path(__file__).with_name("ui.js")


def show(experiment: str, studies: Sequence[str], port: int | None) -> None:
    """The first study's link comes first. Blocks while it serves."""
    with explained_failures():
        store = Store(experiment)
        views.save_views(store, studies)
        note_commits(store, store.runs())
        saved = store.client.get_experiment(store.experiment_id).tags
    named = {f"Train against test error in {study}": views.study_view(study) for study in studies}
    named["The delivered models across commits"] = views.HISTORY
    named["The studies' winners"] = views.WINNERS
    if views.VIEW_TAG + views.CURES in saved:
        named["The cures"] = views.CURES

    def print_links(address: str, last_line: str) -> None:
        for title, view in named.items():
            print(f"{title}:\n  {views.link(address, store.experiment_id, view)}")
        print(last_line, flush=True)

    if tracking_uri().startswith(("http://", "https://")):
        print_links(mask_credentials(tracking_uri()), views.ON_RELOAD)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _listening(port) as listener, contextlib.suppress(KeyboardInterrupt):
        server = _server(views.link("", store.experiment_id, views.study_view(studies[0])))
        print_links(f"http://{HOST}:{listener.getsockname()[1]}", "Press Ctrl-C to stop.")
        server.run([listener])


def _listening(wanted: int | None) -> socket.socket:
    for port in (USUAL_PORT, 0) if wanted is None else (wanted,):
        with contextlib.suppress(OSError):
            return socket.create_server((HOST, port))
    raise UserError(f"Port {wanted} is taken. Name another with --port, or leave --port out.")


def _server(first_link: str) -> Any:
    """What `mlflow server` runs, with `SCRIPT` in its page."""
    os.environ.update(
        _MLFLOW_SERVER_FILE_STORE=tracking_uri(),
        _MLFLOW_SERVER_ARTIFACT_ROOT=artifact_folder().as_uri(),
        # The job runner is of no use here, and would take most of the server's time and memory.
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    # Its own dependencies' deprecations are nothing that a user can act on.
    warnings.simplefilter("ignore")
    import uvicorn
    from mlflow.server import app as pages
    from mlflow.server.fastapi_app import app
    from starlette.responses import Response

    script = SCRIPT.read_text("utf-8").replace("FIRST_LINK", json.dumps(first_link))
    page = Path(str(pages.static_folder), "index.html").read_text("utf-8")
    pages.view_functions["serve"] = lambda: page.replace(
        "<head>", f"<head><script>{script}</script>"
    )

    async def without_the_assistant(scope: Any, receive: Any, send: Any) -> None:
        """It would look for language models on this machine."""
        asked = "/mlflow/assistant/" in scope.get("path", "")
        await (Response(status_code=404) if asked else app)(scope, receive, send)

    return uvicorn.Server(
        uvicorn.Config(without_the_assistant, log_level="warning", timeout_graceful_shutdown=2)
    )
