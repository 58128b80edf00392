"""The fitgap command. Each subcommand imports what it needs only when it runs."""

import importlib
import io
import os
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from fitgap.config.paths import MODELS
from fitgap.errors import NO_SPACE_ERRNOS, UserError

app = typer.Typer(
    help="Shows how much an image classifier overfits, and what cures it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


FULL_DISK = (
    "The disk is full. Free some space and run the command again: finished trials are kept. "
    "fitgap prune frees what can be made again."
)
# Of an OpenMP thread that waits for another. At the usual 300,000, one busy program beside fitgap
# makes a small network or a solve ten times slower.
SPINS_BEFORE_SLEEP = "10000"

Stage = Literal["source", "download", "split", "train", "report", "track"]
StudyOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="By default, the study that deliver names.")
]
Margin = Annotated[
    float, typer.Option(min=0, help="How many paired standard errors better the model must be.")
]
NewClasses = Annotated[
    bool, typer.Option("--new-classes", help="If the classes changed, judge it as a first model.")
]
DataLines = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="LINE", help="A line for params.yaml's data section."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")]


@app.command()
def fit(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A folder, archive or table of images.")
    ],
    into: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The project's folder; NAME-study by default."),
    ] = None,
    minutes: Annotated[
        float | None, typer.Option(metavar="N", help="A budget that decides sizes and studies.")
    ] = None,
    lines: DataLines = None,
) -> None:
    """Look at the images, write a project that suits them, run it, and give the verdict."""
    from fitgap.commands.fit import closing_words, fit_project

    print(closing_words(fit_project(source, into, minutes, lines or ())))


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to make the project.")],
    data: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE",
            help="mnist, fashion-mnist, cifar10, or your own folder, archive, table or .npz file.",
        ),
    ] = None,
    example: Annotated[
        str | None, typer.Option(metavar="NAME", help="Start from an example, such as classroom.")
    ] = None,
    lines: DataLines = None,
) -> None:
    """Make a git and DVC project in which `dvc repro` works."""
    from fitgap.commands.init import create_project

    print(create_project(folder, data, example, lines or ()))


@app.command()
def ui(
    study: StudyOption = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="5000 by default, or else any free port.")
    ] = None,
) -> None:
    """Serve MLflow's UI on 127.0.0.1, and print links to the charts of train against test."""
    from fitgap.commands.delivery import delivered_study
    from fitgap.config.parsing import load_params, study_named

    params = load_params()
    first = study_named(study, params)
    # Before the first run there is no best study yet.
    with suppress(UserError):
        first = delivered_study(study, params)

    from fitgap.tracking.server import show

    show(params.run.experiment, list(dict.fromkeys([first, *params.studies])), port)


@app.command()
def predict(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images, or folders.")],
    study: StudyOption = None,
) -> None:
    """Print each image's class and its probability as CSV."""
    from fitgap.commands.delivery import delivered_study
    from fitgap.config.parsing import load_params

    name = delivered_study(study, load_params())

    from fitgap.serving.predict import predict

    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file's name comes out as the bytes that it has on disk.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    predict(MODELS / name, paths, sys.stdout)


@app.command()
def export(
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx", help="The file to write.")],
    study: StudyOption = None,
) -> None:
    """Write the model as one ONNX file: from an image's RGB bytes to probabilities."""
    from fitgap.commands.delivery import delivered_study
    from fitgap.config.parsing import load_params

    name = delivered_study(study, load_params())

    from fitgap.serving.export import export

    print(export(MODELS / name, file))


@app.command()
def gate(
    study: StudyOption = None,
    margin: Margin = 1,
    new_classes: NewClasses = False,
    dry_run: DryRun = False,
    follows: Annotated[
        str | None, typer.Option(metavar="NAME", help="The study's old name, if it was renamed.")
    ] = None,
) -> None:
    """Make the new model the champion if it deserves it. A regression exits with status 3."""
    from fitgap.commands.delivery import delivered_study, forget_verdict, line_of_versions
    from fitgap.config.parsing import load_params

    forget_verdict()
    params = load_params()
    name = delivered_study(study, params)

    from fitgap.commands.gate import gate

    line = line_of_versions(study, params)
    verdict = gate(params, name, margin, new_classes, dry_run, line, follows)
    print(verdict.markdown(), end="")
    raise typer.Exit(verdict.exit_status)


@app.command()
def rollback(
    study: StudyOption = None,
    to: Annotated[
        str | None, typer.Option(metavar="VERSION", help="The previous champion by default.")
    ] = None,
) -> None:
    """Make an earlier version the champion, and bar the present one."""
    from fitgap.commands.delivery import forget_verdict, line_of_versions
    from fitgap.config.parsing import load_params

    params = load_params()
    from fitgap.tracking.registry import Registry
    from fitgap.tracking.store import explained_failures, project_lock

    with explained_failures(), project_lock("gate"):
        # A study that params.yaml no longer has can still have a champion.
        registry = Registry(params.run.experiment, study or line_of_versions(None, params))
        if not registry.champion():
            line_of_versions(study, params)
        forget_verdict()
        registry.roll_back(to, lambda done: print(done, flush=True))


@app.command()
def retrain(
    study: StudyOption = None,
    margin: Margin = 1,
    new_classes: NewClasses = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Promote and push nothing.")] = False,
) -> None:
    """Pull, reproduce, gate and push: all that a CI job has to call."""
    from fitgap.commands.delivery import forget_verdict
    from fitgap.commands.retrain import retrain
    from fitgap.config.parsing import load_params, study_named

    forget_verdict()
    study_named(study, load_params())
    options = [f"--study={study}"] * bool(study) + [f"--margin={margin}"]
    options += ["--new-classes"] * new_classes + ["--dry-run"] * dry_run
    raise typer.Exit(retrain(options, dry_run))


@app.command()
def prune(
    dry_run: DryRun = False,
    keep_features: Annotated[
        bool, typer.Option("--keep-features", help="Keep what encoders have computed.")
    ] = False,
) -> None:
    """Free the space of checkpoints, cached features and trials that no study uses now."""
    from fitgap.config.parsing import load_params
    from fitgap.training.cache import prune

    print(prune(dry_run, keep_features, list(load_params().studies)))


@app.command()
def mend() -> None:
    """Set aside those of DVC's own files that are damaged. Nothing is deleted."""
    from fitgap.commands.mend import mend
    from fitgap.config.parsing import load_params

    load_params()
    print(mend())


@app.command()
def stage(name: Stage, study: StudyOption = None) -> None:
    """Run one stage of the pipeline. `dvc repro` calls this for you."""
    from fitgap.config.parsing import load_params, study_named
    from fitgap.stages import record

    params = load_params()
    arguments = [study_named(study, params)] if name == "train" else []
    always_runs = name in ("source", "track")
    with nullcontext() if always_runs else record.unchanged(params, "-".join([name, *arguments])):
        importlib.import_module(f"fitgap.stages.{name}").run(params, *arguments)


def main() -> None:
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", SPINS_BEFORE_SLEEP)
    try:
        app(prog_name="fitgap")
    except (UserError, OSError) as error:
        full = isinstance(error, OSError) and error.errno in NO_SPACE_ERRNOS
        print(f"fitgap: {FULL_DISK if full else error}", file=sys.stderr)
        sys.exit(2)
