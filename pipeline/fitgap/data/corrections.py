"""`data.corrections`: the user's decisions on labels, laid over a source that stays as it is."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fitgap.config import paths
from fitgap.config.params import DataConfig
from fitgap.data.dataset import DROPPED, Dataset
from fitgap.data.sources import tables
from fitgap.data.sources.collection import normal
from fitgap.data.sources.listing import is_wanted
from fitgap.data.sources.manifest import rows_explained
from fitgap.data.sources.tables import BadRow
from fitgap.errors import UserError, did_you_mean, join_names
from fitgap.utils.escaping import as_typed


def corrections_file(name: str) -> Path:
    path = paths.project_root() / Path(name).expanduser()
    for output in paths.STAGE_OUTPUTS:
        if path.resolve().is_relative_to(paths.project_root() / output):
            raise UserError(
                f"data.corrections: {name} lies in {output}, which DVC empties. Move it beside "
                "params.yaml."
            )
    found = next((one for one in paths.candidates(path) if one.is_file()), None)
    if found is None:
        raise UserError(f"data.corrections: there is no file {name}.")
    return found


def _decisions(path: Path) -> Iterator[tuple[int, str, str]]:
    """Each row's number, path and label. Other columns, as in a copy of labels.csv, are notes."""
    rows = next(iter(tables.read_sheets(path).values()))
    for top, row in enumerate(rows[: tables.FIRST_ROWS], 1):
        header = [cell.lower() for cell in row]
        if "path" in header and "label" in header:
            columns = header.index("path"), header.index("label")
            for number, cells in enumerate(rows[top:], top + 1):
                name, label = (normal(as_typed("".join(cells[at : at + 1]))) for at in columns)
                if name or label:
                    yield number, name.replace("\\", "/").removeprefix("./"), label
            return
    raise BadRow(1, "should be a header with the columns path and label")


def corrected(dataset: Dataset, data: DataConfig) -> Dataset:
    if not data.corrections:
        return dataset
    rows_of, numbers = defaultdict(list), {name: at for at, name in enumerate(dataset.classes)}
    for row, name in enumerate(dataset.names):
        rows_of[normal(name)].append(row)
    labels, given, unused = np.array(dataset.labels), np.array(dataset.given), []
    decided: dict[str, str] = {}
    with rows_explained(data.corrections):
        for number, name, label in _decisions(corrections_file(data.corrections)):
            if decided.setdefault(name, label) != label:
                raise BadRow(number, f"gives {name} another label than an earlier row does")
            passed_over = data.classes or name in dataset.skipped or not is_wanted(name, data)
            if name not in rows_of and passed_over:
                unused.append(name)
            elif name not in rows_of:
                raise BadRow(
                    number,
                    f"names {name or 'nothing'}, which the source lacks. Write paths as "
                    f"reports/labels.csv does, such as {dataset.names[0]}",
                )
            elif not label:
                given[rows_of[name]] = DROPPED
            elif label in numbers:
                labels[rows_of[name]] = numbers[label]
            else:
                near = did_you_mean(label, dataset.classes).removesuffix(".")
                raise BadRow(number, f"has the label {label}, which is no class. {near}")
    changed, soft = labels != dataset.labels, dataset.soft_labels
    if soft is not None:
        soft = np.where(changed[:, None], labels[:, None] == range(len(numbers)), soft)
    note = (
        f"Labels changed by {data.corrections}: {changed.sum():,}. Images dropped: "
        f"{(given == DROPPED).sum():,}."
    )
    note += f" These are not among the images that are read: {join_names(unused, 3)}." * bool(
        unused
    )
    return dataclasses.replace(
        dataset,
        labels=labels,
        given=given,
        soft_labels=soft,
        uncorrected=np.column_stack([dataset.labels, dataset.given]),
        notes=[*dataset.notes, note],
        decided=decided,
    )
