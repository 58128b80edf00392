# SHIM fitgap.tracking.lines.other_champions -> Registry.find_orphaned_champions
from collections.abc import Collection

from fitgap.tracking.registry import Registry


def other_champions(
    client: object, experiment: str, study: str, in_use: Collection[str]
) -> dict[str, bool]:
    return Registry(experiment, study).find_orphaned_champions(study, in_use)
