"""The report stage: analyses the trained studies, and writes reports/."""

import json

from pydantic import TypeAdapter

from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.summary import ProjectSummary
from fitgap.config import fingerprints, paths
from fitgap.config.params import Params
from fitgap.data.partition import Partition
from fitgap.results import StudyResults
from fitgap.utils.files import digest, file_digest, read_checksummed, write_checksummed


def load_studies(params: Params) -> list[StudyResults]:
    # By params.yaml, not by folder: a removed study's folder stays behind.
    return [StudyResults.load(paths.in_project(paths.MODELS) / name) for name in params.studies]


def run(params: Params) -> list[StudyAnalysis]:
    from fitgap.reporting.report import write_report

    studies, partition = load_studies(params), Partition.load()
    reports = paths.in_project(paths.REPORTS)
    return write_report(reports, studies, partition.copies, partition.splits, params)


def load_summary(params: Params) -> ProjectSummary:
    key, path = _inputs_digest(params), paths.cache_dir() / "summary"
    adapter = TypeAdapter(ProjectSummary)
    content = None if paths.ignores_caches() else read_checksummed(path)
    if content and json.loads(content)["key"] == key:
        return adapter.validate_python(json.loads(content)["summary"])
    from fitgap.reporting.report import summarize

    studies, partition = load_studies(params), Partition.load()
    summary = summarize(studies, partition.copies, partition.splits, params)
    stored = {"key": key, "summary": adapter.dump_python(summary)}
    write_checksummed(path, json.dumps(stored).encode())
    return summary


def _inputs_digest(params: Params) -> str:
    folders = [paths.DECODED, paths.SPLIT, *(paths.MODELS / name for name in params.studies)]
    files = [
        path for folder in folders for path in sorted(paths.in_project(folder).rglob("*.json"))
    ]
    return digest(
        fingerprints.package_code(fingerprints.STAGE_CODE["report"]),
        [file_digest(path) for path in files],
        [list(params.studies), params.deliver, params.data.positive, params.data.recall],
        params.split.model_dump(),
    )
