"""Makes a new project from the files in templates/ and examples/."""

import importlib.metadata
import json
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fitgap.config import paths
from fitgap.config.fingerprints import PACKAGE
from fitgap.config.params import DataConfig
from fitgap.config.parsing import parse_params, parse_yaml
from fitgap.data import sources
from fitgap.data.sources import NAMED_SOURCES, source_path
from fitgap.errors import UserError, did_you_mean, join_names
from fitgap.utils.console import echo
from fitgap.utils.files import write_text

TEMPLATES = PACKAGE / "templates"
EXAMPLES = PACKAGE / "examples"
# Templates go by other names, since git, DVC and pip would obey or skip them by these.
PROJECT_FILES = {
    "dvc.yaml": "stages.yaml",
    ".dvc/config": "dvc-config",
    ".dvc/.gitignore": "dvc-gitignore",
    ".dvcignore": "dvcignore",
    ".gitattributes": "gitattributes",
    ".gitignore": "gitignore",
    ".github/workflows/retrain.yml": "retrain.yml",
}
CONSTRAINTS = ".github/constraints.txt"
# The default studies need images, so a generated source brings its own.
EXAMPLE_FOR_SOURCE = {"xor": "xor", "circle": "circle", "bands": "bands", "gaussians": "dimensions"}


def example_names() -> list[str]:
    return sorted(path.stem for path in EXAMPLES.glob("*.yaml"))


def as_yaml(source: str) -> str:
    # A JSON string is also a YAML string, whatever the path holds.
    return source if source in NAMED_SOURCES else json.dumps(source, ensure_ascii=False)


def params_text(example: str | None, source: str | None) -> str:
    if example is not None and example not in example_names():
        raise UserError(f"There is no example {example}. {did_you_mean(example, example_names())}")
    example = example or EXAMPLE_FOR_SOURCE.get(source or "")
    path = EXAMPLES / f"{example}.yaml" if example else TEMPLATES / "params.yaml"
    text = path.read_text(encoding="utf-8")
    if source is None:
        return text
    return re.sub(r"(?m)^  source: \S+", lambda _: f"  source: {as_yaml(source)}", text, count=1)


def source_as_seen_from(folder: Path, source: str) -> str:
    if source in NAMED_SOURCES:
        return source
    images, home = source_path(source, Path.cwd()), folder.resolve()
    if home.is_relative_to(images):
        raise UserError(f"{folder} lies within {source}. Make the project outside the images.")
    if not images.is_relative_to(home):
        return images.as_posix()
    inside = f"./{images.relative_to(home).as_posix()}"
    source_path(inside, home)
    return inside


def requirements_text(params: str = "") -> str:
    """Names fitgap by where it was installed from, since no index has it."""
    found = next(iter(importlib.metadata.distributions(name="fitgap")), None)
    origin = json.loads((found and found.read_text("direct_url.json")) or "{}")
    address = origin.get("url", PACKAGE.parents[1].as_uri())
    if vcs := origin.get("vcs_info"):
        address = f"{vcs['vcs']}+{address}@{vcs['commit_id']}"
    advice = "# CI cannot reach this path. Put git+https://HOST/fitgap.git@COMMIT in its place.\n"
    local = address.startswith(("file:", "git+file:"))
    extras = "heic,parquet,postgres,s3" + ",ray" * bool(re.search(r"(?m)^[^#]*ray_address", params))
    return (
        "# What the retraining workflow installs. Add any package that your own code imports.\n"
        f"--constraint {CONSTRAINTS}\n{advice * local}fitgap[{extras}] @ {address}\n"
    )


def _git(folder: Path, *arguments: str) -> bool:
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True).returncode == 0


def with_lines(text: str, lines: Sequence[str]) -> str:
    """Each line goes under `data`, in place of any with its key."""
    for line in map(str.strip, lines):
        key, colon, _ = line.partition(":")
        if not colon or "\n" in line:
            raise UserError(
                f"--set takes a line of params.yaml, such as 'resize: pad', not {line}."
            )
        end = re.search(r"(?m)^data:.*\n(?:(?: .*)?\n)*? .*\n(?!\n* )", text)
        assert end
        section = re.sub(rf"(?m)^  {re.escape(key)}:.*\n", "", end[0])
        text = f"{text[: end.start()]}{section}  {line}\n{text[end.end() :]}"
    return text


@contextmanager
def trial_reading(text: str, folder: Path) -> Iterator[DataConfig]:
    """The `data` of this params.yaml, for a look at its source before the project exists."""
    data = parse_params(parse_yaml(text.encode())).data
    if data.source not in NAMED_SOURCES:
        data = data.model_copy(
            update={"source": str(folder.resolve() / Path(data.source).expanduser())}
        )
    if data.corrections:
        data = data.model_copy(update={"corrections": str(folder.resolve() / data.corrections)})
    try:
        # An archive has to be unpacked somewhere.
        with tempfile.TemporaryDirectory() as scratch, paths.use_project(Path(scratch)):
            yield data
    except UserError as error:
        how = "No project was made. To make one with a line under data, add --set 'KEY: VALUE'."
        raise UserError(f"{error}\n{how}") from None


def write_project(folder: Path, params: str) -> tuple[list[str], bool]:
    """Never overwrites a file. Returns remarks on the source, and whether git has committed."""
    files = {
        name: (TEMPLATES / stored).read_text("utf-8") for name, stored in PROJECT_FILES.items()
    }
    files["params.yaml"] = params
    wanted = {"requirements.txt": requirements_text(params)}
    wanted[CONSTRAINTS] = (TEMPLATES / "constraints.txt").read_text("utf-8")
    files |= {name: text for name, text in wanted.items() if not (folder / name).exists()}
    # DVC would empty these two on the first run.
    taken = [name for name in (*files, "reports", "models") if (folder / name).exists()]
    if taken:
        raise UserError(f"{folder} already holds {join_names(taken)}. Name a new folder.")
    with trial_reading(params, folder) as data:
        remarks = sources.check(data)
    if "requirements.txt" not in files:
        lines = wanted["requirements.txt"].partition("\n")[2].rstrip()
        echo(f"Your requirements.txt stays as it is. The retraining workflow needs in it:\n{lines}")
    new_repository = not (folder / ".git").exists()
    folder.mkdir(parents=True, exist_ok=True)
    if new_repository and not _git(folder, "init"):
        raise UserError(f"git init failed in {folder}. Run it there to see why.")
    for name, text in files.items():
        write_text(folder / name, text)
    _git(folder, "add", *files)
    return remarks, new_repository and _git(folder, "commit", "-m", "Start a fitgap project")


def create_project(
    folder: Path, data: str | None = None, example: str | None = None, lines: Sequence[str] = ()
) -> str:
    """Returns what to do next."""
    params = with_lines(params_text(example, data and source_as_seen_from(folder, data)), lines)
    remarks, committed = write_project(folder, params)
    commands = f"  cd {shlex.quote(str(folder))}\n  dvc repro"
    steps = ["\n".join([*remarks, f"Made {folder}. Look over its params.yaml, then:"]), commands]
    steps += ["Commit the new files before you use dvc exp run."] * (not committed)
    steps += [
        "These studies are for teaching. For a model to use on your photos: fitgap fit SOURCE"
    ]
    return "\n\n".join(steps)
