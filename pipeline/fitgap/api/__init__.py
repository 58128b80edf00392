"""fitgap from Python. It calls the functions that DVC's stages call. See docs/python.md."""

import base64
import html
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fitgap.api import arguments, folders, inputs
from fitgap.api.caller import left_as_found
from fitgap.commands.fit import fit_project
from fitgap.config import paths
from fitgap.config.params import Params
from fitgap.config.parsing import parse_params
from fitgap.errors import UserError
from fitgap.results import StudyResults
from fitgap.serving.model import Model
from fitgap.stages import download, report, source, split, train
from fitgap.utils.files import read_json

__all__ = ["Found", "Model", "UserError", "fit", "load", "study"]


@dataclass(frozen=True, repr=False, eq=False)
class Found:
    """What a study found. In a notebook it shows as its verdict and its main figure."""

    # As reports/trials.csv.
    trials: pd.DataFrame
    # As one study of reports/metrics.json.
    metrics: dict[str, Any]
    verdict: str
    # The report as one HTML file.
    report: Path
    # The name of the study that the rest is about.
    study: str
    _model: Model | UserError
    _figure: bytes

    @property
    def model(self) -> Model:
        """The delivered model."""
        if isinstance(self._model, UserError):
            raise self._model
        return self._model

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        headline, *rest = map(html.escape, self.verdict.splitlines())
        picture = f"data:image/png;base64,{base64.b64encode(self._figure).decode()}"
        return (
            f"<p><b>{headline}</b> {' '.join(rest[:2])}</p>"
            f'<img alt="Train against test error" width="520" src="{picture}">'
            f"<ul>{''.join(f'<li>{line}</li>' for line in rest[2:])}</ul>"
        )


def study(
    images: Any,
    labels: Any = None,
    *,
    test: Any = None,
    groups: Any = None,
    folder: str | Path | None = None,
    name: str = "study",
    data: dict[str, Any] | None = None,
    split: dict[str, Any] | None = None,
    run: dict[str, Any] | None = None,
    **keys: Any,
) -> Found:
    """Trains a sweep, and says how much it overfits and what error can be claimed.

    images: an array or tensor, a list of images, a torchvision data set, or anything that
        `data.source` takes. Floats may have any range.
    labels: a class for each image, unless `images` has its own.
    test: `(images, labels)` or a data set. By default a fifth of the images are held out.
    groups: a patient, scene or object for each image. A group is never parted by a split.
    folder: where to keep the trials, the report and MLflow's runs. A second call with the same
        folder trains only what is new.
    data, split, run: those sections of params.yaml.
    keys: any key of a study in params.yaml. `model` and `features` may be functions.
    """
    with left_as_found(), folders.project(folder) as root:
        with paths.use_project(root), arguments.as_arguments(name):
            collection = inputs.collect(images, labels, test, groups)
            sections = {"data": data, "split": split, "run": run}
            tree = arguments.tree(None if collection else images, name, keys, sections)
            params = parse_params(tree)
            source.check(params)
            download.keep(inputs.dataset(collection, params.data))
            folders.begin(tree, name)
            _run_stages(params, name, tracked=folder is not None)
        if folder is not None:
            folders.track(root)
        return _found(root, name)


def _run_stages(params: Params, name: str, tracked: bool) -> None:
    split.run(params)
    train.run(params, name, tracked)
    report.run(params)


def _found(root: Path, name: str) -> Found:
    reports, stored = root / paths.REPORTS, StudyResults.load(root / paths.MODELS / name, True)
    try:
        model: Model | UserError = Model(stored)
    except UserError as no_model:
        model = no_model
    verdict = read_json(reports / "verdicts.json")["studies"][name]["paragraphs"]
    cautions = [caution["text"] for caution in read_json(reports / "summary.json")["cautions"]]
    return Found(
        trials=pd.read_csv(reports / "trials.csv", dtype={"study": str}),
        metrics=read_json(reports / "metrics.json")[name],
        verdict="\n".join([*verdict, *cautions]),
        report=reports / "report.html",
        study=name,
        _model=model,
        _figure=(reports / "figures/overview.png").read_bytes(),
    )


def fit(
    source: str | Path, into: str | Path | None = None, minutes: float | None = None, **data: Any
) -> Found:
    """As `fitgap fit`: writes a project that suits the images, runs it, and gives its best study.

    into: the project's folder. A project that is there already keeps its params.yaml.
    minutes: a budget that decides sizes and studies.
    data: keys for the `data` section of a new params.yaml, such as `group`.
    """
    if not isinstance(source, str | os.PathLike):
        raise UserError("fit takes the path of your images. For arrays, use fitgap.study.")
    lines = [f"{key}: {json.dumps(at, default=os.fspath)}" for key, at in data.items()]
    with left_as_found():
        root = fit_project(os.fspath(source), None if into is None else Path(into), minutes, lines)
        return _found(root.resolve(), read_json(root / paths.REPORTS / "summary.json")["study"])


def load(folder: str | Path, study: str | None = None) -> Model:
    """The delivered model of a project, or of one models/STUDY folder.

    study: which of a project's studies. By default the one that its commands mean.
    """
    with left_as_found():
        stored = folders.study_folder(Path(folder).expanduser(), study)
        return Model(StudyResults.load(stored, delivered_only=True))
