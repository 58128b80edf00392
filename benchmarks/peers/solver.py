"""scikit-learn along the path from strong decay to weak, each solve starting from the last."""

import json
import sys
import time
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss


def main(solver: str, tolerance: float) -> None:
    study = json.loads(Path("study.json").read_text())
    data = dict(np.load("data.npz"))
    labels = data["labels"][data["train"]]
    start = time.perf_counter()
    pixels = data["images"][data["train"]].reshape(len(labels), -1).astype(np.float32)
    pixels /= pixels.std(dtype=np.float64)
    # Centring each pixel only moves the unpenalised intercept, and saves iterations.
    pixels -= pixels.mean(0)
    model = LogisticRegression(solver=solver, tol=tolerance, max_iter=10_000, warm_start=True)
    seconds = time.perf_counter() - start
    trials = []
    for decay in study["sweep"]["weight_decay"]:
        start = time.perf_counter()
        model.set_params(C=1 / (len(labels) * decay)).fit(pixels, labels)
        seconds += time.perf_counter() - start
        penalty = decay * float(np.square(model.coef_).sum()) / 2
        trials.append({"objective": log_loss(labels, model.predict_proba(pixels)) + penalty})
    print(json.dumps({"seconds": seconds, "trials": trials}))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
