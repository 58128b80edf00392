"""The report stage: analyses the trained studies, and writes reports/.

The analysis is also cached in .fitgap/, where `load_summary` finds it for tracking, the gate and
the Python interface.
"""

import dataclasses
import json
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from fitgap.analysis.claimed import with_claim
from fitgap.analysis.summary import ProjectAnalysis, ProjectSummary
from fitgap.config import fingerprints, paths
from fitgap.config.params import BEST, Params
from fitgap.data.partition import Partition
from fitgap.errors import UserError
from fitgap.reporting.outputs import write_outputs
from fitgap.results import StudyResults, load_studies
from fitgap.utils.files import digest, file_digest, read_checksummed, write_checksummed


def run(params: Params, in_python: bool = False) -> ProjectSummary:
    """Write every file under reports/, and return the summary that they show."""
    # Imported here, since matplotlib is slow to import and `load_summary` does not need it.
    from fitgap.reporting.page import write_pages

    project = _analyse_and_cache(params, _digest_inputs(params))
    reports = paths.in_project(paths.REPORTS)
    write_outputs(reports, project)
    write_pages(reports, project, in_python)
    return project.summary


def load_summary(params: Params) -> ProjectSummary:
    """Return the project's summary: from the cache, or else computed from models/ and data/."""
    key = _digest_inputs(params)
    content = None if paths.ignores_caches() else read_checksummed(_cache_file())
    if content is not None:
        cached = json.loads(content)
        if cached["key"] == key:
            return TypeAdapter(ProjectSummary).validate_python(cached["summary"])
    return _analyse_and_cache(params, key).summary


def with_reported_claim(study: StudyResults, params: Params) -> StudyResults:
    """Return a model with the claim that the report gives it, if it is one of the project's.

    Training stores a claim, but cannot allow for a choice among studies that have no test set.
    Earlier releases stored none.
    """
    if study.claimed and not (params.deliver == BEST and not params.split.test):
        return study
    # The project may have only its champion, or models of other data.
    with suppress(UserError, KeyError):
        latest = StudyResults.load(paths.study_folder(study.name), delivered_only=True)
        same_model = latest.require_delivered().digest == study.require_delivered().digest
        if same_model and latest.processing_digest == study.processing_digest:
            summary = load_summary(params).studies[study.name]
            if summary.claim and (found := summary.performance):
                return with_claim(study, summary.claim, found.classes, found.detection)
    return study


def _analyse_and_cache(params: Params, key: str) -> ProjectAnalysis:
    studies = load_studies(params)
    project = ProjectAnalysis(studies, Partition.load(), params)
    cached = {"key": key, "summary": dataclasses.asdict(project.summary)}
    write_checksummed(_cache_file(), json.dumps(cached).encode())
    return project


def _cache_file() -> Path:
    return paths.cache_dir() / "summary"


def _digest_inputs(params: Params) -> str:
    """Return a digest of the code, the files and the settings that the summary depends on."""
    folders = [paths.in_project(paths.DECODED), paths.in_project(paths.SPLIT)]
    folders += [paths.study_folder(name) for name in params.studies]
    # The JSON files hold the checksums of the images, weights and predictions beside them.
    files = [file for folder in folders for file in sorted(folder.rglob("*.json"))]
    return digest(
        fingerprints.package_code(fingerprints.STAGE_CODE["report"]),
        [file_digest(file) for file in files],
        list(params.studies),
        params.deliver,
        params.data.positive,
        params.data.recall,
        params.split.model_dump(),
    )
