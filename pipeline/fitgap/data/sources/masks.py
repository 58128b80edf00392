from typing import Any

from fitgap.data.sources.cautions import find_masks  # SHIM masks -> sources.inspect


def find(entries: Any, collection: Any) -> Any:
    masks = find_masks(entries, collection)
    return (masks.pattern, masks.entries) if masks else (None, [])
