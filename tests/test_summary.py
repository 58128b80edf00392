"""The project's summary: its cache, and the choice of the best study."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from fitgap.analysis.comparison import best_study
from fitgap.config.parsing import load_params
from fitgap.data.partition import Partition
from fitgap.reporting.outputs import metrics_row, verdict_record
from fitgap.results import load_studies
from fitgap.stages.report import load_summary
from projects import run_stages

STUDIES = {
    "weak": {"weight_decay": 1e4, "dimensions": 1},
    "good": {"sweep": {"weight_decay": [0.01, 1]}, "calibrate": True},
    "lost": {"optimizer": "sgd", "epochs": 2, "weight_decay": 1e30},
}
CACHE = Path(".fitgap/summary")


@pytest.fixture
def params():
    data = {"source": "gaussians", "samples": 300}
    run_stages(tracked=False, data=data, studies=STUDIES, deliver="best")
    return load_params()


def is_computed_again(params):
    with mock.patch.object(Partition, "load", wraps=Partition.load) as load_data:
        load_summary(params)
    return load_data.called


def test_the_cached_summary_gives_the_reports_numbers_and_words_without_reading_them(params):
    metrics = json.loads(Path("reports/metrics.json").read_text())
    verdicts = json.loads(Path("reports/verdicts.json").read_text())["studies"]
    shutil.rmtree("reports")
    assert not is_computed_again(params)
    summary = load_summary(params)
    assert {name: metrics_row(study) for name, study in summary.studies.items()} == metrics
    assert {name: verdict_record(study) for name, study in summary.studies.items()} == verdicts
    assert summary.delivered.claim.error.value == metrics["good"]["claimed_error"]
    assert summary.studies["lost"].claim is None
    assert summary.delivered.name == best_study(load_studies(params)).name == "good"


def test_a_damaged_or_stale_cache_is_a_miss(params, monkeypatch):
    CACHE.write_bytes(CACHE.read_bytes()[:-10])
    assert is_computed_again(params)
    assert not is_computed_again(params)

    assert load_summary(replace(params, deliver="first")).delivered.name == "weak"
    other_recall = replace(params, data=params.data.model_copy(update={"recall": 0.5}))
    assert load_summary(other_recall).delivered.performance.detection.target_recall == 0.5

    # Another model under the same name and settings, with the cache of the first.
    first_decay, stale = load_summary(params).studies["weak"].weight_decay, CACHE.read_bytes()
    sections = json.loads(Path("params.yaml").read_text())
    sections["studies"]["weak"]["weight_decay"] = 5
    run_stages(tracked=False, **sections)
    CACHE.write_bytes(stale)
    assert (first_decay, load_summary(params).studies["weak"].weight_decay) == (1e4, 5)

    monkeypatch.setenv("FITGAP_FRESH", "1")
    assert is_computed_again(params)


def test_printing_the_results_imports_neither_matplotlib_nor_torch():
    script = (
        "import sys, fitgap.stages.report, fitgap.reporting.closing\n"
        "assert not {'matplotlib', 'torch', 'sklearn'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
