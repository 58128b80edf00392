"""Fills the HTML and Markdown templates from one description of the page."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from fitgap.project.files import write_text
from fitgap.text.markdown import Verbatim, markdown_code, markdown_text


def write_pages(folder: Path, page: dict[str, Any]) -> None:
    def embedded(path: str) -> str:
        kind = path.rpartition(".")[2].replace("svg", "svg+xml")
        return f"data:image/{kind};base64,{base64.b64encode((folder / path).read_bytes()).decode()}"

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
    markdown.filters["verbatim"] = Verbatim
    markdown.filters["code"] = markdown_code
    write_text(folder / "README.md", markdown.get_template("README.md.jinja").render(page))
