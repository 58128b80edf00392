"""What labelling tools export: Label Studio's JSON and CVAT's XML as rows, and their file names."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from fitgap.data.sources.collection import SPLIT_WORDS
from fitgap.data.sources.labels import UNLABELLED

SUFFIXES = (".json", ".xml")
# The columns that Label Studio adds to every export. The first tells that it is one.
LABEL_STUDIO_COLUMNS = (
    "annotation_id",
    "agreement",
    "annotator",
    "created_at",
    "id",
    "lead_time",
    "updated_at",
)
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8,}(-[0-9a-f]{4}-[0-9a-f-]{22})?[-_]")
_ROBOFLOW_SUFFIX = re.compile(r"_(\w{3,4})\.rf\.[0-9a-f]+\.\w+$")

Record = dict[str, Any]


def read_records(path: Path) -> list[Record]:
    """Return the rows of a .json or .xml file. A file about something else has none."""
    if path.suffix.lower() == ".xml":
        return _read_cvat(ElementTree.parse(path).getroot())
    items = json.loads(path.read_bytes())
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return []
    return [record for item in items for record in _flatten_task(item)]


def _read_cvat(root: ElementTree.Element) -> list[Record]:
    """Read the tags of "CVAT for images". Its subsets count if they are named as splits are."""
    images = root.findall("image[@name]") if root.find("image/tag") is not None else []
    has_splits = all(image.get("subset", "").lower() in SPLIT_WORDS for image in images)
    records = []
    for image in images:
        tags = sorted({tag.get("label", "") for tag in image.findall("tag")})
        record: Record = {"path": image.get("name"), "label": tags or UNLABELLED}
        if has_splits:
            record["split"] = image.get("subset")
        records.append(record)
    return records


def _flatten_task(task: Record) -> Iterator[Record]:
    """Yield a Label Studio task as its CSV export has it, and any other record as it is."""
    if not isinstance(task.get("data"), dict) or "annotations" not in task:
        yield task
        return
    annotations = [item for item in task["annotations"] if not item.get("was_cancelled")]
    for annotation in annotations or [{}]:
        choices = {
            result.get("from_name", "choice"): result["value"]["choices"]
            for result in annotation.get("result", ())
            if "choices" in result.get("value", ())
        }
        yield task["data"] | choices | {"annotation_id": annotation.get("id")}


def labels_in_cell(cell: str) -> list[str]:
    """Return the labels of a cell, which may be a list, or Label Studio's {"choices": [...]}."""
    if cell.startswith(("[", '{"choices"')):
        with suppress(ValueError, SyntaxError, TypeError):
            value = ast.literal_eval(cell)
            return list(map(str, value["choices"] if isinstance(value, dict) else value))
    return [cell]


def path_in_url(cell: str) -> str:
    """Return the path that a URL names. Label Studio serves local files as ...?d=PATH."""
    return unquote(cell.rpartition("?d=")[2].partition("?")[0])


def name_before_upload(cell: str) -> str:
    """Return a file's name without the random part that a tool added to it."""
    name = path_in_url(cell).rpartition("/")[2]
    if _ROBOFLOW_SUFFIX.search(name):
        return _ROBOFLOW_SUFFIX.sub(r".\1", name)
    return _UPLOAD_PREFIX.sub("", name) if _UPLOAD_PREFIX.match(name) else ""


def name_after_upload(name: str) -> str:
    """Return a file's name as Label Studio stores it, with no spaces or brackets."""
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))
