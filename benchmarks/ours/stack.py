"""python -m benchmarks.ours.stack SPLIT...: trains one stack, and evaluates it on these splits.

It reads the study.json and data.npz that `work.ready_to_train` wrote in the current folder.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

from fitgap.config.parsing import parse_study
from fitgap.training.batches import SplitRows
from fitgap.training.fit import StackJob, fit
from fitgap.training.hardware import use_threads


def main(split_names: list[str]) -> None:
    use_threads(None)
    study = parse_study("study", json.loads(Path("study.json").read_text()))
    data = dict(np.load("data.npz"))
    start = time.perf_counter()
    splits = {name: SplitRows(data[name], data["labels"][data[name]]) for name in split_names}
    job = StackJob(list(study.settings), table=data["images"], splits=splits, classes=10, seed=0)
    trials = [output.measures for output in fit(job)]
    print(json.dumps({"seconds": time.perf_counter() - start, "trials": trials}))


if __name__ == "__main__":
    main(sys.argv[1:])
