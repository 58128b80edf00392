"""Five folds of eight decays, solved, against scikit-learn's LogisticRegressionCV."""

import time
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import KFold

from benchmarks.contests import SCIKIT_LEARN
from benchmarks.timing import Timing, show
from benchmarks.work import DECAYS
from fitgap.config import paths
from fitgap.config.params import DataConfig
from fitgap.config.recipe import USUAL_ENCODER, Recipe
from fitgap.data import sources
from fitgap.models.features import extractor
from fitgap.training.batches import Examples
from fitgap.training.fit import fit
from fitgap.training.machine import use_threads

SOLVERS = (SCIKIT_LEARN[0], "lbfgs")


def contest(title: str, inputs: np.ndarray, labels: np.ndarray, solver: str) -> None:
    use_threads(None)
    folds = list(KFold(5, shuffle=True, random_state=0).split(inputs))
    start = time.perf_counter()
    flat = inputs.reshape(len(inputs), -1).astype(np.float32)
    # As fitgap does: one scale for all pixels, and one for each feature.
    flat = (flat - flat.mean(0)) / (flat.std() if inputs.ndim == 4 else flat.std(0))
    strengths = [1 / (len(folds[0][0]) * decay) for decay in DECAYS]
    keys = {"solver": solver, "tol": SCIKIT_LEARN[1], "max_iter": 10_000, "n_jobs": 2}
    keys |= {"l1_ratios": (0,), "scoring": "accuracy", "use_legacy_attributes": False}
    peer = LogisticRegressionCV(Cs=strengths, cv=folds, refit=False, **keys).fit(flat, labels)
    middle = time.perf_counter()
    recipes, errors = [Recipe(weight_decay=decay, tolerance=1e-3) for decay in DECAYS], []
    for fold in folds:
        parts = (Examples(torch.tensor(inputs[rows]), torch.tensor(labels[rows])) for rows in fold)
        learned = fit(
            recipes, dict(zip(("train", "validation"), parts, strict=True)), labels.max() + 1
        )
        errors.append([one.measures["validation_error"] for one in learned])
    theirs, ours = Timing(middle - start, 0), Timing(time.perf_counter() - middle, 0)
    show(title, {f"scikit-learn, {solver}": [theirs], "fitgap": [ours]}, "12x")
    apart = abs(np.mean(errors, 0) - (1 - peer.scores_.mean(0).ravel())).max()
    print(f"  Validation errors differ by at most {100 * apart:.2f} points.", flush=True)


def folds(root: Path, clothing: Path) -> None:
    sample = sources.read(DataConfig(source="fashion-mnist-sample"))
    contest("10,000 Fashion-MNIST images", sample.inputs, sample.labels, SOLVERS[0])
    with paths.use_project(root):
        photos = sources.read(DataConfig(source=str(clothing), image_size=112))
    features = extractor(Recipe(features=USUAL_ENCODER, encoder_size=112), "cpu")(photos.inputs)
    for solver in SOLVERS:
        contest("The clothing's features", features, photos.labels, solver)
