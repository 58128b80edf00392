"""The fitgap command. Each subcommand imports what it needs only when it runs."""

import importlib
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from fitgap.errors import UserError, suggestion

app = typer.Typer(
    help="Shows how much an image classifier overfits, and what cures it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


Stage = Literal["source", "download", "split", "train", "report", "track"]
StudyOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="A study in params.yaml; the first by default.")
]


def _study_named(name: str | None, studies: list[str]) -> str:
    if name is not None and name not in studies:
        raise UserError(f"params.yaml has no study {name}. {suggestion(name, studies)}")
    return name or studies[0]


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to make the project.")],
    data: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE", help="mnist, fashion-mnist, cifar10, or a folder of images."
        ),
    ] = None,
    example: Annotated[
        str | None, typer.Option(metavar="NAME", help="Start from an example, such as classroom.")
    ] = None,
) -> None:
    """Make a git and DVC project in which `dvc repro` works."""
    from fitgap.scaffold import create_project

    print(create_project(folder, data, example))


@app.command()
def ui(
    study: StudyOption = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="5000 by default, or else any free port.")
    ] = None,
) -> None:
    """Serve MLflow's UI on 127.0.0.1, and print links to the charts of train against test."""
    from fitgap.params_file import load_params

    params = load_params()
    first = _study_named(study, list(params.studies))

    from fitgap.tracking.server import show

    show(params.run.experiment, list(dict.fromkeys([first, *params.studies])), port)


@app.command()
def stage(name: Stage, study: StudyOption = None) -> None:
    """Run one stage of the pipeline. `dvc repro` calls this for you."""
    from fitgap.params_file import load_params

    params = load_params()
    arguments = [_study_named(study, list(params.studies))] if name == "train" else []
    importlib.import_module(f"fitgap.stages.{name}").run(params, *arguments)


def main() -> None:
    try:
        app(prog_name="fitgap")
    except (UserError, OSError) as error:
        print(f"fitgap: {error}", file=sys.stderr)
        sys.exit(2)
