"""Fixtures for tests that use pretrained networks."""

import pytest


@pytest.fixture(scope="session")
def encoder_weights():
    """Downloads ResNet-18, or skips the test."""
    import timm

    try:
        timm.create_model("resnet18.a1_in1k", pretrained=True)
    except OSError as error:
        pytest.skip(f"needs the encoder's weights from huggingface.co: {error}")


@pytest.fixture
def tiny_networks(monkeypatch):
    """Gives timm's test networks seeded weights in place of a download."""
    import timm
    import torch

    from fitgap.models import pretrained

    create_model, weights_overlay = timm.create_model, pretrained._weights_overlay

    def create_seeded_model(name, pretrained, **options):
        torch.manual_seed(0)
        return create_model(name, pretrained=pretrained and not name.startswith("test_"), **options)

    def overlay_unless_tiny(config):
        return {} if "/test_" in config.hf_hub_id else weights_overlay(config)

    monkeypatch.setattr(timm, "create_model", create_seeded_model)
    monkeypatch.setattr(pretrained, "_weights_overlay", overlay_unless_tiny)
    yield
    pretrained._load_once.cache_clear()
