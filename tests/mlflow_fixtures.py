"""Fixtures for tests that use an MLflow store."""

import shutil

import pytest


@pytest.fixture(scope="session", autouse=True)
def one_empty_store(tmp_path_factory):
    """Making MLflow's tables takes seconds, so this process makes them once and copies them."""
    from fitgap.tracking import local

    create, empty = local.create, tmp_path_factory.mktemp("store") / "mlflow.db"

    def copied(path):
        if not empty.exists():
            create(empty)
        shutil.copyfile(empty, path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "create", copied)
        yield
