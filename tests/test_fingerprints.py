"""A stage runs again when code that it imports changes, and training never for the report's."""

from pathlib import Path

import grimp
import pytest

from fitgap.config.fingerprints import PACKAGE, STAGE_CODE, code_files


def is_tracking(module):
    return module.split(".")[:2] == ["fitgap", "tracking"]


@pytest.fixture(scope="module")
def import_graph():
    """Includes imports within functions. tracking/ is left out, since it changes no output."""
    graph = grimp.build_graph("fitgap", cache_dir=None, exclude_type_checking_imports=True)
    for module in filter(is_tracking, list(graph.modules)):
        graph.remove_module(module)
    # Importing a module also runs the __init__.py of its package.
    for module in graph.modules - {"fitgap"}:
        graph.add_import(importer=module, imported=module.rpartition(".")[0])
    return graph


def module_name(file):
    parts = Path("fitgap", file.relative_to(PACKAGE)).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


def fingerprinted_modules(stage):
    files = [file for name in STAGE_CODE[stage] for file in code_files(name)]
    return {module_name(file) for file in files if file.suffix == ".py"}


@pytest.mark.parametrize("stage", STAGE_CODE)
def test_a_fingerprint_covers_every_module_that_its_stage_imports(import_graph, stage):
    module = f"fitgap.stages.{stage}"
    imported = {module, *import_graph.find_upstream_modules(module)}
    assert imported - fingerprinted_modules(stage) == set()


@pytest.mark.parametrize("stage", ["download", "split", "train"])
def test_editing_the_report_runs_no_earlier_stage(stage):
    modules = fingerprinted_modules(stage)
    assert not any(module.startswith("fitgap.reporting") for module in modules)
    assert "fitgap.stages.report" not in modules
