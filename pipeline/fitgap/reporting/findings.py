"""Puts each finding of a diagnosis, and its advice, into words.

In templates/sentences/, headlines.jinja and findings.jinja have a macro named after each type of
finding, and advice.jinja has one for each action.
"""

import json
import re
import textwrap
from dataclasses import dataclass, replace
from typing import Any

from fitgap.analysis import findings
from fitgap.analysis.cures import DOUBTFUL
from fitgap.analysis.evidence import Prescription
from fitgap.analysis.findings import Finding
from fitgap.analysis.summary import StudySummary
from fitgap.analysis.uncertainty import Estimate
from fitgap.reporting.sentences import say
from fitgap.utils import formatting
from fitgap.utils.formatting import percent

# How far a study's keys are indented in params.yaml.
STUDY_INDENT = " " * 4


@dataclass(frozen=True)
class FindingText:
    """A finding in words. reports/verdicts.json stores exactly these fields."""

    key: str
    headline: str
    text: str
    # What to do, and the command to run. It leads up to `change`, so it has no full stop.
    advice: str = ""
    # What to write in params.yaml, one key per line.
    change: str = ""
    # Whether the advice is only a rule of thumb.
    untried: bool = True
    # Whether `change` is the whole study, and replaces its lines.
    replaces: bool = False

    @property
    def instructions(self) -> str:
        """The advice, and then each line to paste on a line of its own."""
        if not self.change:
            return ""
        return f"{self.advice}:\n{textwrap.indent(self.change, STUDY_INDENT)}"


def describe_finding(finding: Finding, study: StudySummary, in_python: bool = False) -> FindingText:
    """Put a finding into words. With `in_python`, its advice is for a caller of `fitgap.study`."""
    macro = type(finding).__name__
    described = FindingText(
        key=finding.key,
        headline=say(f"headlines.{macro}", finding=finding),
        text=say(f"findings.{macro}", finding=finding, metric=study.metric_name),
    )
    if isinstance(finding, findings.BestCure):
        return _add_prescription(described, finding, study.name, in_python)
    if finding.advice is None:
        return described
    action, keys = finding.advice.action, finding.advice.keys
    place = say("advice.set_keys", study=study.name, has_split="split" in keys, in_python=in_python)
    advice = f"{say(f'advice.{action}')} {place}"
    return replace(described, advice=advice, change=format_keys(keys, in_python))


def _add_prescription(
    text: FindingText, finding: findings.BestCure, study: str, in_python: bool
) -> FindingText:
    if finding.cure == DOUBTFUL:
        file, images = doubtful_file_name(study), finding.doubtful_images
        advice = say("advice.drop_doubtful", images=images, file=file, in_python=in_python)
        keys: dict[str, Any] = {"corrections": file}
        change = format_keys({"data": keys} if in_python else keys, in_python)
        return replace(text, advice=advice, change=change, untried=False)
    fixed_keys = finding.prescription.no_longer_swept
    advice = say("advice.replace_study", study=study, fixed_keys=fixed_keys, in_python=in_python)
    change = format_prescription(finding.prescription, in_python)
    return replace(text, advice=advice, change=change, untried=False, replaces=True)


def doubtful_file_name(study: str) -> str:
    """Name the file in reports/ that lists the images which the cure `DOUBTFUL` left out."""
    return f"doubtful-{study}.csv"


def format_estimate(estimate: Estimate | None) -> str:
    """Format a share with its interval, as in "7.0% (5.1% to 9.4%)"."""
    if estimate is None:
        return f"{formatting.MISSING} ({formatting.MISSING} to {formatting.MISSING})"
    return f"{percent(estimate.value)} ({percent(estimate.low)} to {percent(estimate.high)})"


def format_prescription(prescription: Prescription, in_python: bool = False) -> str:
    """Return all the lines that stand under the study's name in params.yaml."""
    sweep = {"sweep": {"weight_decay": list(prescription.decays)}}
    return format_keys(prescription.keys | sweep, in_python)


def format_keys(keys: dict[str, Any], in_python: bool = False) -> str:
    """Write keys one per line, as YAML or as keyword arguments."""
    if in_python:
        return ",\n".join(f"{key}={value!r}" for key, value in keys.items())
    return "\n".join(f"{key}: {_format_yaml(value)}" for key, value in keys.items())


def _format_yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_format_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str) and not re.fullmatch(r"[\w.:-]+", value):
        return json.dumps(value, ensure_ascii=False)
    return formatting.value(value)
