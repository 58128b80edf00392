"""The studies that `fitgap fit` wrote as comments, since their network could not be fetched."""

import re
from pathlib import Path

from fitgap.config.parsing import parse_params, parse_yaml
from fitgap.config.recipe import DEFAULT_ENCODER
from fitgap.errors import UserError
from fitgap.utils.console import echo
from fitgap.utils.files import write_text

POSTPONED_MARKER = (
    "# These wait for a download. fit enables them once it works, unless you delete this line."
)
# The marker, and the comments after it that are indented or empty.
POSTPONED_STUDIES = re.compile(rf"(?m)^{re.escape(POSTPONED_MARKER)}\n((?:#(?:  .*)?$\n?)+)")
WITHOUT_ENCODER = (
    "Without the pretrained network, expect a far poorer model. Run fit again once it can be "
    "fetched, and it is added."
)


def has_postponed_studies(params_file: Path) -> bool:
    return _with_studies_enabled(params_file) is not None


def enable_postponed_studies(params_file: Path) -> bool:
    """Uncomments the studies if their network can now be loaded, and returns whether it did."""
    text = _with_studies_enabled(params_file)
    if text is None:
        return False
    # It imports PyTorch, which a second run does not otherwise need.
    from fitgap.models.pretrained import load_pretrained

    try:
        load_pretrained(DEFAULT_ENCODER)
    except UserError as error:
        echo(f"{error}\n{WITHOUT_ENCODER}")
        return False
    write_text(params_file, text)
    return True


def _with_studies_enabled(params_file: Path) -> str | None:
    """Returns the file's text with those studies, or None if the user's edits leave no room."""
    try:
        text, count = POSTPONED_STUDIES.subn(
            lambda match: re.sub(r"(?m)^#", "", match[1]), params_file.read_text("utf-8")
        )
        parse_params(parse_yaml(text.encode()))
    except (UserError, UnicodeDecodeError):
        return None
    return text if count else None
