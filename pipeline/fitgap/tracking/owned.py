"""Tags that users can edit too: names, colours, descriptions and views. Their edits stay."""

from collections.abc import Mapping

from fitgap.utils.files import digest

NAME, COLOUR, NOTE = "mlflow.runName", "mlflow.runColor", "mlflow.note.content"
# Beside each such tag, a digest of what fitgap wrote into it.
# Under mlflow., since the UI hides such tags.
WROTE = "mlflow.fitgap.wrote."


def unless_edited(wanted: Mapping[str, str], present: Mapping[str, str]) -> dict[str, str]:
    """Those of `wanted` that are absent, or still as fitgap left them, each with its digest."""
    tags = {}
    for key, text in wanted.items():
        wrote = present.get(WROTE + key, "").split()
        if present.get(key) != text and (key not in present or digest(present[key]) in wrote):
            # The old text's too, and first, in case a kill comes between the two writes.
            tags[WROTE + key] = " ".join(digest(one) for one in (present.get(key), text))
            tags[key] = text
    return tags
