"""Fetching weights from a mock of Hugging Face on 127.0.0.1."""

import hashlib
import http.server
import io
from types import SimpleNamespace

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch

from fitgap.errors import UserError
from fitgap.models import pretrained
from support import serving

NAME = "test_resnet.r160_in1k"
# In place of a status: the server closes the connection without an answer.
HANG_UP = 0


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves `files` by path. First it answers each method with that method's `failures`."""
    state = SimpleNamespace(files={}, failures={"HEAD": [], "GET": []}, requests=0)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            content = state.files.get(self.path.replace("/resolve/main", "").lstrip("/"), b"")
            failures = state.failures[self.command]
            status = failures.pop(0) if failures else 200 if content else 404
            if status == HANG_UP:
                return
            self.send_response(status)
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            body = content if status == 200 else b""
            self.send_header("X-Repo-Commit", 40 * "a")
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with serving(Handler) as address:
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr("time.sleep", lambda _: None)
        yield state


@pytest.fixture(scope="module")
def weights():
    return timm.create_model(NAME).state_dict()


def assert_loads(weights):
    network = pretrained._load_once.__wrapped__(NAME)
    assert all(torch.equal(tensor, weights[key]) for key, tensor in network.state_dict().items())


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("status", [429, 500, 503, HANG_UP])
def test_a_passing_failure_is_retried(hub, weights, method, status):
    hub.files[f"timm/{NAME}/model.safetensors"] = safetensors.torch.save(weights)
    hub.failures[method] = [status, status]
    assert_loads(weights)
    assert not hub.failures[method]


@pytest.mark.parametrize("status", [403, 503, HANG_UP])
def test_a_lasting_failure_is_refused(hub, status):
    hub.failures["HEAD"] = 100 * [status]
    with pytest.raises(UserError, match="could not be loaded"):
        pretrained._load_once.__wrapped__(NAME)
    assert hub.requests < 10


def test_pickled_weights_are_downloaded_once_and_then_need_no_host(hub, weights):
    file = io.BytesIO()
    torch.save(weights, file)
    hub.files[f"timm/{NAME}/pytorch_model.bin"] = file.getvalue()
    assert_loads(weights)
    hub.requests = 0
    assert_loads(weights)
    assert hub.requests == 0


def test_the_authors_repository_serves_where_timms_has_nothing(hub, weights, monkeypatch):
    monkeypatch.setitem(pretrained.AUTHORS_REPOSITORIES, f"timm/{NAME}", "authors/network")
    hub.files["authors/network/model.safetensors"] = safetensors.torch.save(weights)
    assert_loads(weights)
    hub.requests = 0
    assert_loads(weights)
    assert hub.requests == 0
