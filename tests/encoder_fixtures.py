"""Fixtures for tests that use pretrained networks."""

import pytest


@pytest.fixture(scope="session")
def encoder_weights():
    import timm

    try:
        timm.create_model("resnet18.a1_in1k", pretrained=True)
    except OSError as error:
        pytest.skip(f"needs the encoder's weights from huggingface.co: {error}")


@pytest.fixture
def tiny_networks(monkeypatch):
    """timm's test networks get seeded weights in place of a download."""
    import timm
    import torch

    from fitgap.models import pretrained

    create = timm.create_model

    def seeded(name, pretrained, **given):
        torch.manual_seed(0)
        return create(name, pretrained=pretrained and not name.startswith("test_"), **given)

    fetched = pretrained._fetched
    monkeypatch.setattr(pretrained, "_fetched", lambda at: "" if "/test_" in at else fetched(at))

    monkeypatch.setattr(timm, "create_model", seeded)
    yield
    pretrained._loaded.cache_clear()
