"""What a run prints at its end: a short table, and where to look next."""

import shutil
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from fitgap.utils import formatting
from fitgap.utils.files import read_json
from fitgap.utils.formatting import percent


def print_results(reports: Path) -> None:
    verdicts = read_json(reports / "verdicts.json")["studies"]
    table = Table("study", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in ("decay", "train error", "claimed error", "95% interval"):
        table.add_column(name, justify="right", no_wrap=True)
    table.add_column("verdict")
    for study, metrics in read_json(reports / "metrics.json").items():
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
    summary = reports / "summary.json"
    for caution in read_json(summary)["cautions"] if summary.is_file() else ():
        print(f"Caution: {caution['text']}\n")
    for study, told in verdicts.items():
        if (step := told.get("next")) and step["key"] in ("cure", "no_cure"):
            print(f"{study}: {step['headline']}. {step['text']}\n")
    print(f"Read the report:   {reports / 'report.html'} or {reports / 'README.md'}")
    print("Compare the runs:  fitgap ui")
