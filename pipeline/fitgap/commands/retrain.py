"""`fitgap retrain`: pull, reproduce, gate and push, as any CI job would."""

import os
import subprocess
from pathlib import Path

from fitgap.commands import dvc
from fitgap.commands.delivery import forget_verdict
from fitgap.commands.edits import edited_data
from fitgap.commands.mend import mend_lock
from fitgap.config import paths
from fitgap.errors import join_names
from fitgap.tracking.address import named_uri, store_file
from fitgap.utils.console import mask_credentials
from fitgap.utils.escaping import markdown_table, markdown_text
from fitgap.utils.files import read_json, write_text
from fitgap.utils.formatting import percent

FAILURE = 2
NO_REGISTRY = (
    "This is a CI job, and MLFLOW_TRACKING_URI names no lasting store, so there is no champion to "
    "compare with. The MLflow runs stay in this job's mlflow.db, and are not kept anywhere else."
)
NO_REMOTE = (
    "There is no DVC remote, so the decoded data and the trained models are not kept, and another "
    "machine will train them again."
)


def _run(module: str, *arguments: str) -> int:
    print(f"$ {module} {' '.join(arguments)}", flush=True)
    with dvc.started(module, *arguments) as process:
        for line in process.stdout or ():
            print(mask_credentials(line), end="", flush=True)
    return process.returncode


def _asked(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


def _results() -> str:
    verdicts = read_json(paths.REPORTS / "verdicts.json")["studies"]
    rows = [
        [
            study,
            verdicts[study]["headline"],
            *(percent(own[f"{side}_error"]) for side in ("train", "validation", "claimed")),
            f"{percent(own['claimed_error_low'])} to {percent(own['claimed_error_high'])}",
        ]
        for study, own in read_json(paths.REPORTS / "metrics.json").items()
    ]
    header = [
        "Study",
        "verdict",
        "train error",
        "validation error",
        "claimed error",
        "95% interval",
    ]
    cautions = read_json(paths.REPORTS / "summary.json")["cautions"]
    told = (f"**Caution:** {markdown_text(caution['text'])}" for caution in cautions)
    return "\n\n".join([markdown_table(header, rows), *told])


def _pull(summary: list[str]) -> bool:
    """The user's data must arrive. A stage's outputs need not, since they can be made again."""
    data = _asked("git", "ls-files", "-z", "*.dvc").split("\0")[:-1]
    if data and (edited := edited_data(data)):
        summary.append(
            f"**Failed:** DVC has not been given the changes to {markdown_text(join_names(edited))}, "
            "and a pull would undo them, so nothing was done. To keep them, run `dvc add` on that "
            "path and commit. If a pull was only cut short, run `dvc pull` again."
        )
        return False
    if data and _run("dvc", "pull", "--", *data):
        summary.append("**Failed:** the data could not be pulled from the DVC remote.")
        return False
    if Path("dvc.lock").is_file() and _run("dvc", "pull", "--allow-missing"):
        summary.append("Earlier results could not be pulled, so they were made again.")
    return True


def _reproduce_and_gate(gate_options: list[str], summary: list[str], remote: bool) -> int:
    local = store_file()
    # A job's own new store would make a first champion of every model.
    lasting = named_uri() or not os.environ.get("CI") or (local and local.exists())
    # DVC's run cache finds what an earlier job trained, even if its dvc.lock was never merged.
    if _run("dvc", "repro", *(["--pull"] if remote else [])):
        summary.append("**Failed:** `dvc repro` stopped, so the model is not gated. See the log.")
        return FAILURE
    summary.append(_results())
    if not lasting:
        summary.append(f"The model is **not gated**. {NO_REGISTRY}")
        return 0
    status, verdict = _run("fitgap", "gate", *gate_options), paths.gate_folder() / "verdict.md"
    failed = "**Failed:** the gate reached no verdict, so the model is not gated. See the log."
    summary.append(verdict.read_text("utf-8").strip() if verdict.is_file() else failed)
    return status


def retrain(gate_options: list[str], dry_run: bool) -> int:
    """Returns the exit status. What was trained is pushed even if a later step fails."""
    folder, summary = paths.gate_folder(), ["# Retraining"]
    forget_verdict()
    if dry_run:
        os.environ[paths.DRY_RUN] = "1"
    if mend_lock():
        summary.append("dvc.lock was cut short or damaged, so it was moved to .fitgap/damaged.")
    remote = dvc.asked("config", "core.remote")
    status = FAILURE
    if not remote or _pull(summary):
        status = _reproduce_and_gate(gate_options, summary, bool(remote))
        if not remote:
            summary.append(NO_REMOTE)
        elif dry_run:
            summary.append("This was a dry run, so nothing was pushed.")
        elif _run("dvc", "push", "--run-cache"):
            summary.append("**Failed:** the results could not be pushed to the DVC remote.")
            status = status or FAILURE
    text = mask_credentials("\n\n".join(summary)) + "\n"
    write_text(folder / "summary.md", text)
    print(f"\n{text}", end="")
    return status
