"""Fills the HTML and Markdown templates from one description of the page."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from fitgap.utils.escaping import Verbatim, markdown_code, markdown_text
from fitgap.utils.files import write_text


def write_pages(folder: Path, page: dict[str, Any]) -> None:
    photos: dict[str, bytes] = page["photos"]

    def embedded(path: str) -> str:
        kind = path.rpartition(".")[2].replace("svg", "svg+xml")
        content = photos.get(path) or (folder / path).read_bytes()
        return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"

    def saved(path: str) -> Verbatim:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(photos[path])
        return Verbatim(path)

    options: dict[str, Any] = {
        "loader": jinja2.PackageLoader("fitgap.reporting"),
        "undefined": jinja2.StrictUndefined,
        "trim_blocks": True,
        "lstrip_blocks": True,
        "keep_trailing_newline": True,
    }
    html = jinja2.Environment(autoescape=True, **options)
    html.filters["embedded"] = embedded
    write_text(folder / "report.html", html.get_template("report.html.jinja").render(page))

    markdown = jinja2.Environment(finalize=markdown_text, **options)
    markdown.filters.update(verbatim=Verbatim, code=markdown_code, saved=saved)
    write_text(folder / "README.md", markdown.get_template("README.md.jinja").render(page))
