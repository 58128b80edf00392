"""From the files to their features, as the stages compute them."""

import json
import sys
import time

import numpy as np
import timm  # noqa: F401  (the peer's imports are not timed either)

from fitgap.config.params import DataConfig
from fitgap.config.recipe import Recipe
from fitgap.data import sources
from fitgap.models.features import extractor
from fitgap.training.machine import use_threads


def main(folder: str, name: str, side: int) -> None:
    use_threads(None)
    start = time.perf_counter()
    dataset = sources.read(DataConfig(source=folder, image_size=side))
    features = extractor(Recipe(features=name, encoder_size=side), "cpu")(dataset.inputs)
    seconds = time.perf_counter() - start
    np.save("ours.npy", features[np.argsort(dataset.names)])
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
