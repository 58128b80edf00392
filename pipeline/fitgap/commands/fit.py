"""From a source to a finished project, by the same road as `fitgap init` and `dvc repro`."""

import contextlib
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import jinja2

from fitgap.commands import dvc, init
from fitgap.commands.mend import mend_lock
from fitgap.config import paths
from fitgap.config.parsing import load_params
from fitgap.data.sources import NAMED_SOURCES
from fitgap.data.sources.collection import params_lines
from fitgap.errors import UserError
from fitgap.utils.console import echo
from fitgap.utils.files import read_json
from fitgap.utils.formatting import count

# What DVC says of git and of its own files, which would bury the progress.
DVC_CHATTER = re.compile(
    r"> fitgap |(Generating|Updating) lock file|To (track|enable) |\t(git add|dvc config)|"
    r"Use `dvc push`|Stage '|ERROR: failed to reproduce|Read the report|Compare the runs|$|"
    # One line a phase is enough.
    r".*, stack (?!1 of)|.*, outer fold \d+(, round|: 1 trial)"
)


def _place(source: str, home: Path) -> str:
    return source if source in NAMED_SOURCES else str((home / Path(source).expanduser()).resolve())


def _folder_for(source: str, into: Path | None) -> Path:
    if into is not None:
        return into.expanduser()
    place = _place(source, Path.cwd())
    # There may be no params.yaml here, or another tool's.
    with contextlib.suppress(UserError):
        if _place(load_params().data.source, Path.cwd()) == place:
            return Path()
    images = Path(place)
    name = f"{images.name.partition('.')[0] if images.is_file() else images.name}-study"
    # Never within the images.
    return images.parent / name if Path.cwd().is_relative_to(images) else Path(name)


def _minutes(seconds: float) -> str:
    return count(max(1, round(seconds / 60)), "minute")


def _write_project(source: str, folder: Path, minutes: float | None, lines: Sequence[str]) -> None:
    # They import PyTorch, which a second run has no need of.
    from fitgap.commands import ladder, pace, survey

    written = init.as_yaml(init.source_as_seen_from(folder, source))
    head = init.with_lines(f"data:\n  source: {written}\nstudies: {{a: {{}}}}\n", lines)
    with init.trial_reading(head, folder) as data:
        found = survey.survey(data)
    if found.masks:
        lines = [*lines, params_lines({"exclude": [*data.exclude, found.masks]})]
    if found.rarer and not data.positive:
        lines = [*lines, params_lines({"positive": found.rarer}) + "    # the class to detect"]
    chosen = ladder.choose(found, pace.measure(), minutes)
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("fitgap"), trim_blocks=True, keep_trailing_newline=True
    )
    text = pages.get_template("fit.yaml.jinja").render(
        source=written,
        ladder=chosen,
        encoder=pace.ENCODER,
        baseline_side=ladder.BASELINE_SIDE,
        baseline_folds=min(ladder.BASELINE_FOLDS, chosen.folds or 0),
        blocks=ladder.TUNED_BLOCKS,
        epochs=ladder.TUNED_EPOCHS,
        decays=list(ladder.TUNED_DECAYS),
    )
    init.write_project(folder, init.with_lines(text, lines))
    for note in found.notes:
        echo(note)
    if chosen.pace.failure:
        echo(f"{chosen.pace.failure}\nGoing on without it, so expect a far poorer model.")
    over = minutes is not None and chosen.seconds > 60 * minutes
    echo(
        f"Wrote {folder / paths.PARAMS} for {found.images:,} images. It should take about "
        f"{_minutes(chosen.seconds)}{', and no smaller plan is worth running' * over}."
    )


def _reproduce(folder: Path) -> None:
    if mend_lock(folder):
        echo("dvc.lock was cut short or damaged, so it was moved to .fitgap/damaged.")
    said = []
    with dvc.started("dvc", "repro", folder=folder) as process:
        for line in map(str.rstrip, process.stdout or ()):
            said.append(line)
            if not DVC_CHATTER.match(line):
                echo(line)
    if process.returncode:
        own = "\n".join(said).rpartition("\nfitgap: ")
        cause = f" {own[2].partition(chr(10))[0]}" if own[1] else ""
        raise UserError(
            f"The run in {folder} stopped.{cause} Once that is mended, run fit again: finished "
            "trials are kept."
        )


def fit_project(
    source: str, into: Path | None = None, minutes: float | None = None, lines: Sequence[str] = ()
) -> Path:
    """Returns the project's folder. A project that exists keeps its params.yaml."""
    if minutes is not None and not minutes > 0:
        raise UserError(f"minutes should be more than 0, not {minutes:g}.")
    folder = _folder_for(source, into)
    if not (folder / "dvc.yaml").is_file():
        _write_project(source, folder, minutes, lines)
    else:
        own = load_params(folder / paths.PARAMS).data.source
        if _place(own, folder) != _place(source, Path.cwd()):
            raise UserError(f"{folder} is a project for {own}. Name another folder with --into.")
        unused = " So --minutes and --set do nothing: edit that file." * bool(minutes or lines)
        echo(f"{folder / paths.PARAMS} stays as it is, and only what is new is trained.{unused}")
    _reproduce(folder)
    return folder


def closing_words(folder: Path) -> str:
    reports = folder / paths.REPORTS
    summary = read_json(reports / "summary.json")
    verdict = read_json(reports / "verdicts.json")["studies"][summary["study"]]
    cautions = "caution" if len(summary["cautions"]) == 1 else "cautions"
    enter = f"cd {shlex.quote(str(folder))} && " * (folder != Path())
    return "\n".join(
        [
            f"\nThe model is that of the study {summary['study']}. {verdict['headline']}.",
            verdict["claim"] + f" Mind the {cautions} above." * bool(summary["cautions"]),
            f"Read the report:  {reports / 'report.html'}",
            f"Use the model:    {enter}fitgap predict PATH...    (or: fitgap export model.onnx)",
        ]
    )
