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
from fitgap.analysis.findings import Advice, Finding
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


def describe_finding(finding: Finding, study: StudySummary) -> FindingText:
    """Put a finding and its advice into words."""
    macro = type(finding).__name__
    described = FindingText(
        key=finding.key,
        headline=say(f"headlines.{macro}", finding=finding),
        text=say(f"findings.{macro}", finding=finding, metric=study.metric_name),
    )
    if isinstance(finding, findings.BestCure):
        return _add_prescription(described, finding, study.name)
    if finding.advice:
        advice = _describe_advice(finding.advice, study.name)
        return replace(described, advice=advice, change=format_keys(finding.advice.keys))
    return described


def _describe_advice(advice: Advice, study: str) -> str:
    place = "set_split_and_keys" if "split" in advice.keys else "set_keys"
    return " ".join([say(f"advice.{advice.action}"), say(f"advice.{place}", study=study)])


def _add_prescription(text: FindingText, finding: findings.BestCure, study: str) -> FindingText:
    if finding.cure == DOUBTFUL:
        file = doubtful_file_name(study)
        advice = say("advice.drop_doubtful", images=finding.doubtful_images, file=file)
        return replace(text, advice=advice, change=f"corrections: {file}", untried=False)
    prescription = finding.prescription
    advice = say("advice.replace_study", study=study, fixed_keys=prescription.no_longer_swept)
    lines = format_prescription(prescription)
    return replace(text, advice=advice, change=lines, untried=False, replaces=True)


def doubtful_file_name(study: str) -> str:
    """Name the file in reports/ that lists the images which the cure `DOUBTFUL` left out."""
    return f"doubtful-{study}.csv"


def format_estimate(estimate: Estimate | None) -> str:
    """Format a share with its interval, as in "7.0% (5.1% to 9.4%)"."""
    if estimate is None:
        return f"{formatting.MISSING} ({formatting.MISSING} to {formatting.MISSING})"
    return f"{percent(estimate.value)} ({percent(estimate.low)} to {percent(estimate.high)})"


def format_prescription(prescription: Prescription) -> str:
    """Return all the lines that stand under the study's name in params.yaml."""
    return format_keys(prescription.keys | {"sweep": {"weight_decay": prescription.decays}})


def format_keys(keys: dict[str, Any]) -> str:
    """Write keys as YAML, one per line."""
    return "\n".join(f"{key}: {_format_yaml(value)}" for key, value in keys.items())


def _format_yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_format_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str) and not re.fullmatch(r"[\w.:-]+", value):
        return json.dumps(value, ensure_ascii=False)
    return formatting.value(value)
