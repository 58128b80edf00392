"""Serves MLflow's UI on this machine, and prints links to the saved views."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

import psutil

from fitgap.errors import UserError
from fitgap.text.credentials import without_credentials
from fitgap.tracking import views
from fitgap.tracking.address import tracking_uri
from fitgap.tracking.store import Store, explained_failures

HOST = "127.0.0.1"
USUAL_PORT = 5000


def show(experiment: str, studies: Sequence[str], port: int | None) -> None:
    """The first study's link comes first. Blocks while it serves."""
    with explained_failures():
        store = Store(experiment)
        views.save_views(store, studies)
    if tracking_uri().startswith(("http://", "https://")):
        _print_links(without_credentials(tracking_uri()), store, studies)
        return
    port = _free_port(port)
    server = _start(port)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _wait_until_serving(server, port)
        _print_links(f"http://{HOST}:{port}", store, studies)
        print("Press Ctrl-C to stop.", flush=True)
        server.wait()
    except KeyboardInterrupt:
        pass
    finally:
        _stop(server)


def _print_links(address: str, store: Store, studies: Sequence[str]) -> None:
    named = {f"Train against test error in {study}": views.study_view(study) for study in studies}
    for title, view in (named | {"The chosen models across commits": views.HISTORY}).items():
        print(f"{title}:\n  {views.link(address, store.experiment_id, view)}", flush=True)


def _free_port(wanted: int | None) -> int:
    for port in (USUAL_PORT, 0) if wanted is None else (wanted,):
        with contextlib.suppress(OSError), socket.create_server((HOST, port)) as probe:
            return probe.getsockname()[1]
    raise UserError(f"Port {wanted} is taken. Name another with --port, or leave --port out.")


def _start(port: int) -> subprocess.Popen[bytes]:
    settings = {
        # The job runner is of no use here, and would take most of the server's time and memory.
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        # Its own dependencies' deprecations are nothing that a user can act on.
        "PYTHONWARNINGS": "ignore",
        # Not on the command line, where other users could read a database's password.
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(),
    }
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port)]
    command += ["--workers", "1", "--uvicorn-opts", "--log-level warning"]
    return subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL)


def _wait_until_serving(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        connection = http.client.HTTPConnection(HOST, port, timeout=5)
        with contextlib.suppress(OSError), contextlib.closing(connection):
            connection.request("GET", "/health")
            if connection.getresponse().status == http.client.OK:
                return
        time.sleep(0.2)
    raise UserError("MLflow's server stopped before it could serve. Its own message is above.")


def _stop(server: subprocess.Popen[bytes]) -> None:
    """MLflow's command leaves its web server running when it is ended, so end them all."""
    if server.poll() is not None:
        return
    started = [*psutil.Process(server.pid).children(recursive=True), psutil.Process(server.pid)]
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    psutil.wait_procs(started, timeout=10)
