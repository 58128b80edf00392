"""`fitgap fit` on real photos, with nothing set by hand, and fastai beside it."""

import shutil
from pathlib import Path

from benchmarks.tiles import with_groups
from benchmarks.timing import Timing, cost, show, timed, timed_module
from fitgap.utils.files import read_json
from fitgap.utils.formatting import percent

RESNET = "resnet18.tv_in1k"


def _fit(title: str, source: Path, project: Path, target: str) -> Timing:
    timing = timed("fitgap", "fit", source, "--into", project, cwd=project.parent)
    summary, studies = (read_json(project / f"reports/{at}.json") for at in ("summary", "metrics"))
    best = studies[summary["study"]]
    ladder = ", ".join(f"{name} {percent(own['claimed_error'])}" for name, own in studies.items())
    print(
        f"- {title}: {summary['metric']} **{percent(summary['error'])}** "
        f"({percent(summary['error_low'])} to {percent(summary['error_high'])}), target {target}. "
        f"{ladder}. Calibration error {best['calibration_error']:.3f}, from "
        f"{best['calibration_error_before']:.3f}. {cost([timing])}",
        flush=True,
    )
    return timing


def clothing(root: Path, folder: Path) -> None:
    ours = _fit("Clothing", folder, root / "clothing", "8% and a calibration error of 0.04")
    theirs = timed_module("benchmarks.peers.fastai_recipe", folder, RESNET, cwd=root)
    title = f"fastai, with a test error of {percent(theirs.said['error'])}, over fit"
    show(title, {"fastai": [theirs], "fit": [ours]}, "2x")


def tiles(root: Path, folder: Path) -> None:
    _fit("Tiles, as published", folder, root / "tiles", "40%")
    # The same images, so their features need not be computed again.
    shutil.copytree(root / "tiles/.fitgap/features", root / "grouped/.fitgap/features")
    _fit("Tiles, with the 214 groups", with_groups(folder, root / "t.csv"), root / "grouped", "40%")
