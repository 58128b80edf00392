"""Training and evaluation alone: one stack, from arrays in memory, on the sides that are named."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch

from fitgap.config.parsing import parse_study
from fitgap.training.batches import Examples
from fitgap.training.fit import fit
from fitgap.training.machine import use_threads


def main(names: list[str]) -> None:
    use_threads(None)
    study = parse_study("study", json.loads(Path("study.json").read_text()))
    data = dict(np.load("data.npz"))
    start = time.perf_counter()
    splits = {
        name: Examples(*(torch.tensor(data[part][data[name]]) for part in ("images", "labels")))
        for name in names
    }
    trials = [outcome.measures for outcome in fit(study.settings, splits, classes=10)]
    print(json.dumps({"seconds": time.perf_counter() - start, "trials": trials}))


if __name__ == "__main__":
    main(sys.argv[1:])
