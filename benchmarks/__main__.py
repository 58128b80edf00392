"""python -m benchmarks [CASE ...]: prints each case's figures as Markdown."""

import argparse
import platform
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import joblib

from benchmarks import (
    claims,
    contests,
    cures,
    decoding,
    folds,
    forecasts,
    growth,
    kills,
    overheads,
    photos,
    search,
)

CASES: dict[str, Callable[[Path, int], None]] = {
    "start-up": overheads.start_up,
    "tracking": overheads.tracking,
    "loop": contests.plain_loop,
    "solver": contests.solver,
    "usual": contests.usual_recipe,
    "growth": growth.sweeps,
    "folder": growth.folders,
    "search": search.search,
    "cures": cures.default,
    "coin-tosses": cures.coin_tosses,
    "kills": kills.kills,
}
# These need real photos. Each is given the folders that it names.
PHOTO_CASES: dict[str, tuple[Callable[..., None], tuple[str, ...]]] = {
    "jpegs": (decoding.jpegs, ("clothing",)),
    "encoder": (decoding.encoder, ("clothing",)),
    "more-photos": (decoding.more_photos, ("clothing",)),
    "folds": (folds.folds, ("clothing",)),
    "forecasts": (forecasts.forecasts, ("clothing", "cifar")),
    "cures-clothing": (cures.clothing, ("clothing",)),
    "cures-tiles": (cures.tiles, ("tiles",)),
    "claims": (claims.claims, ("clothing", "tiles")),
    "fit-clothing": (photos.clothing, ("clothing",)),
    "fit-tiles": (photos.tiles, ("tiles",)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"all by default: {', '.join(CASES | PHOTO_CASES)}"
    )
    parser.add_argument("--repeats", type=int, default=3)
    for name in ("clothing", "tiles", "cifar"):
        parser.add_argument(f"--{name}", type=lambda path: Path(path).resolve(), metavar="FOLDER")
    given = parser.parse_args()
    if unknown := set(given.cases) - set(CASES | PHOTO_CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "mlflow", "scikit-learn"))
    print(f"{joblib.cpu_count()} {platform.machine()} cores, {libraries}", flush=True)
    for name in given.cases or CASES | PHOTO_CASES:
        print(f"\n## {name}\n", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            if name in CASES:
                CASES[name](Path(folder), given.repeats)
                continue
            case, needed = PHOTO_CASES[name]
            if all(folders := [getattr(given, one) for one in needed]):
                case(Path(folder), *folders)
            else:
                print(f"Skipped: it needs --{' and --'.join(needed)}.")


main()
