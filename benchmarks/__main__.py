"""python -m benchmarks [CASE ...]: runs each case, and prints its results as Markdown."""

import argparse
import platform
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import joblib

from benchmarks import (
    advice,
    batches,
    data_checks,
    heatmaps,
    honesty,
    kills,
    models,
    photos,
    published,
    slices,
    speed,
    unknown,
)


@dataclass(frozen=True)
class Case:
    """`run` is called with an empty folder to work in, and then the values of `options`."""

    run: Callable[..., None]
    options: tuple[str, ...] = ()


PHOTO_SETS = ("clothing", "tiles", "solar", "coffee", "sperm", "pacs")
CASES = {
    "start-up": Case(speed.start_up, ("repeats",)),
    "tracking": Case(speed.tracking, ("repeats",)),
    "loop": Case(speed.plain_loop, ("repeats",)),
    "solver": Case(speed.solver, ("repeats",)),
    "usual": Case(speed.usual_recipe, ("repeats",)),
    "growth": Case(speed.growth, ("repeats",)),
    "folder": Case(speed.large_folders),
    "search": Case(advice.search),
    "cures": Case(advice.cures_on_sample),
    "coin-tosses": Case(advice.coin_tosses),
    "coin-toss-claims": Case(honesty.coin_toss_claims),
    "later-batches": Case(honesty.later_batches, ("solar",)),
    "false-orders": Case(honesty.false_orders, ("solar",)),
    "slices": Case(slices.slices),
    "kills": Case(kills.kills),
    "jpegs": Case(photos.jpegs, ("clothing",)),
    "encoder": Case(photos.encoder, ("clothing",)),
    "more-photos": Case(photos.more_photos, ("clothing",)),
    "folds": Case(speed.folds, ("clothing",)),
    "forecasts": Case(advice.forecasts, ("clothing", "cifar")),
    "cures-clothing": Case(advice.cures_on_clothing, ("clothing",)),
    "cures-tiles": Case(advice.cures_on_tiles, ("tiles",)),
    "claims": Case(data_checks.siblings_and_labels, ("clothing", "tiles")),
    "solar-siblings": Case(data_checks.solar_siblings, ("solar",)),
    "fit-clothing": Case(photos.fit_clothing, ("clothing",)),
    "estimate": Case(photos.estimate, ("clothing",)),
    "fit-tiles": Case(photos.fit_tiles, ("tiles",)),
    "published": Case(models.fit_published, tuple(published.SOURCES)),
    "small-model": Case(models.small_model, ("clothing", "coffee")),
    "precision": Case(models.precision, ("project",)),
    "many-photos": Case(models.many_photos, ("clothing",)),
    "heatmaps": Case(heatmaps.peaks_on_masks, ("tiles", "project")),
    "unknown": Case(unknown.unknown_images, PHOTO_SETS),
    "drift": Case(batches.drift_on_pacs, ("pacs",)),
    "drift-groups": Case(batches.drift_in_groups, ("tiles", "solar")),
    "requested-labels": Case(batches.requested_labels, ("pacs", "tiles", "solar")),
    "predict": Case(unknown.predict_speed, ("clothing",)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"all by default: {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3)
    for name in (*PHOTO_SETS, "cifar", "project"):
        parser.add_argument(f"--{name}", type=lambda path: Path(path).resolve(), metavar="FOLDER")
    args = parser.parse_args()
    unknown = sorted(set(args.cases) - set(CASES))
    if unknown:
        parser.error(f"no such case: {', '.join(unknown)}")

    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "mlflow", "scikit-learn"))
    print(f"{joblib.cpu_count()} {platform.machine()} cores, {libraries}", flush=True)
    for name in args.cases or CASES:
        print(f"\n## {name}\n", flush=True)
        case = CASES[name]
        values = [getattr(args, option) for option in case.options]
        if None in values:
            print(f"Skipped: it needs --{' and --'.join(case.options)}.")
            continue
        with tempfile.TemporaryDirectory() as folder:
            case.run(Path(folder), *values)


if __name__ == "__main__":
    main()
