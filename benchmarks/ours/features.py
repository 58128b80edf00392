"""python -m benchmarks.ours.features FOLDER ENCODER SIZE: from image files to ours.npy."""

import json
import sys
import time

import numpy as np
import timm  # noqa: F401  (the peer's imports are not timed either)

from fitgap.config.params import DataConfig
from fitgap.config.recipe import Recipe
from fitgap.data import sources
from fitgap.models.features import build_extractor
from fitgap.training.hardware import use_threads


def main(folder: str, encoder: str, size: int) -> None:
    use_threads(None)
    start = time.perf_counter()
    dataset = sources.read(DataConfig(source=folder, image_size=size))
    features = build_extractor(Recipe(features=encoder, encoder_size=size), "cpu")(dataset.inputs)
    seconds = time.perf_counter() - start
    # In the order of the files' names, like the peer's.
    np.save("ours.npy", features[np.argsort(dataset.names)])
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
