"""What a run prints at its end: a table of the studies, the cautions, and where to look next."""

import shutil
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from fitgap.analysis.summary import ProjectSummary
from fitgap.reporting.cautions import list_cautions
from fitgap.reporting.verdict import CURE_KEYS, describe_verdict
from fitgap.utils import formatting
from fitgap.utils.formatting import MISSING, percent


def print_results(summary: ProjectSummary, reports: Path) -> None:
    """Print a project's results. The folder `reports` is only named, and not read."""
    verdicts = {name: describe_verdict(study) for name, study in summary.studies.items()}

    table = Table("study", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in ("decay", "train error", "claimed error", "95% interval"):
        table.add_column(column, justify="right", no_wrap=True)
    table.add_column("verdict")
    for name, study in summary.studies.items():
        decay = MISSING if study.weight_decay is None else formatting.value(study.weight_decay)
        claimed, interval = MISSING, f"{MISSING} to {MISSING}"
        if study.claim:
            error = study.claim.error
            claimed = percent(error.value)
            interval = f"{percent(error.low)} to {percent(error.high)}"
        headline = verdicts[name].headline
        if study.metric == "balanced_error":
            headline += " (errors are balanced)"
        table.add_row(name, decay, percent(study.train_error), claimed, interval, headline)
    Console(width=shutil.get_terminal_size((120, 24)).columns).print(table)

    for caution in list_cautions(summary):
        print(f"Caution: {caution.text}\n")
    for name, verdict in verdicts.items():
        for finding in verdict.with_keys(CURE_KEYS):
            print(f"{name}: {finding.headline}. {finding.text}\n")
    print(f"Read the report:   {reports / 'report.html'} or {reports / 'README.md'}")
    print("Compare the runs:  fitgap ui")
