"""What a run prints at its end: a short table, and where to look next."""

import shutil
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from fitgap.analysis.summary import ProjectSummary
from fitgap.utils import formatting
from fitgap.utils.files import read_json
from fitgap.utils.formatting import percent


def print_results(summary: ProjectSummary | Path, reports: Path = Path("reports")) -> None:
    if isinstance(summary, Path):  # SHIM print_results(reports) -> print_results(summary, reports)
        reports, path = summary, summary / "summary.json"
        verdicts = read_json(reports / "verdicts.json")["studies"]
        numbers = read_json(reports / "metrics.json")
        cautions = [each["text"] for each in read_json(path)["cautions"]] if path.is_file() else []
    else:
        verdicts = {name: study._verdict for name, study in summary.studies.items()}
        numbers = {name: study._metrics for name, study in summary.studies.items()}
        cautions = [text for _, text in summary._cautions]
    table = Table("study", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in ("decay", "train error", "claimed error", "95% interval"):
        table.add_column(name, justify="right", no_wrap=True)
    table.add_column("verdict")
    for study, metrics in numbers.items():
        decay, verdict = metrics["weight_decay"], verdicts[study]["headline"]
        # The reports of format 1 have no claim of their own.
        name = (
            "claimed_error" if "claimed_error" in metrics else f"test_{verdicts[study]['metric']}"
        )
        table.add_row(
            study,
            formatting.MISSING if decay is None else formatting.value(decay),
            percent(metrics.get("train_balanced_error", metrics["train_error"])),
            percent(metrics[name]),
            f"{percent(metrics[f'{name}_low'])} to {percent(metrics[f'{name}_high'])}",
            verdict + " (errors are balanced)" * (verdicts[study]["metric"] != "error"),
        )
    Console(width=shutil.get_terminal_size((120, 24)).columns).print(table)
    for caution in cautions:
        print(f"Caution: {caution}\n")
    for study, told in verdicts.items():
        if (step := told.get("next")) and step["key"] in ("cure", "no_cure"):
            print(f"{study}: {step['headline']}. {step['text']}\n")
    print(f"Read the report:   {reports / 'report.html'} or {reports / 'README.md'}")
    print("Compare the runs:  fitgap ui")
