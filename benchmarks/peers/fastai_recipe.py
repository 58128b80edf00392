"""fastai as its tutorial has it, on a folder with train, validation and test."""

import json
import sys
from pathlib import Path

from fastai.vision.all import (
    ImageDataLoaders,
    Resize,
    error_rate,
    get_image_files,
    set_seed,
    vision_learner,
)


def main(folder: Path, network: str) -> None:
    set_seed(0)
    loaders = ImageDataLoaders.from_folder(
        folder, train="train", valid="validation", item_tfms=Resize(224)
    )
    learner = vision_learner(loaders, network, metrics=error_rate, path=Path.cwd())
    with learner.no_bar():
        learner.fine_tune(3)
        test = loaders.test_dl(get_image_files(folder / "test"), with_labels=True)
        print(json.dumps({"error": float(learner.validate(dl=test)[1])}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
