"""Real servers on 127.0.0.1, each ended by the test that started it."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest


def program(name):
    found = shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default="")
    return str(found) if found else pytest.skip(f"needs {name}, which .ci/run installs")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (met := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return met


def kill_tree(process):
    if process.poll() is None:
        started = psutil.Process(process.pid)
        for one in [started, *started.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                one.kill()
    process.wait()


@contextlib.contextmanager
def listening(command, port, env=None, **options):
    def is_up():
        if process.poll() is not None:
            log.seek(0)
            pytest.fail(log.read())
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryFile("w+") as log:
        environment = os.environ | (env or {})
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, **options)
        try:
            wait_until(is_up)
            yield process
        finally:
            kill_tree(process)


@contextlib.contextmanager
def postgresql():
    initdb, port = program("initdb"), free_port()
    # PostgreSQL refuses to run as root, and its user cannot enter pytest's folders.
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        place = {"user": user, "cwd": folder}
        create = [initdb, "--no-sync", "--auth=trust", "--username=team", "--encoding=UTF8", "db"]
        subprocess.run(create, check=True, capture_output=True, **place)
        serve = [
            program("postgres"),
            "-D",
            "db",
            "-F",
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            "",
        ]
        with listening(serve, port, **place):
            ready = [program("pg_isready"), "--quiet", "-h", "127.0.0.1", "-p", str(port)]
            wait_until(lambda: subprocess.run(ready).returncode == 0)
            yield f"postgresql+psycopg2://team@127.0.0.1:{port}/postgres"


@contextlib.contextmanager
def mlflow_server(database, artifacts):
    port = free_port()
    command = ["mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", database, "--artifacts-destination", artifacts]
    with listening(command, port, {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def s3_server(folder, key, secret):
    port = free_port()
    command = [program("rclone"), "serve", "s3", folder, "--addr", f"127.0.0.1:{port}"]
    with listening([*command, "--auth-key", f"{key},{secret}"], port):
        yield f"http://127.0.0.1:{port}"
