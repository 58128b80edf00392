"""How fast this machine runs the encoder, if it can be had at all."""

import time
from dataclasses import dataclass

import numpy as np

from fitgap.config.params import RunConfig
from fitgap.config.recipe import USUAL_ENCODER
from fitgap.errors import UserError
from fitgap.models import features
from fitgap.training import machine

ENCODER = USUAL_ENCODER
SIDE, IMAGES = 112, {"cpu": 16, "cuda": 128}


@dataclass(frozen=True)
class Pace:
    # For one image of `SIDE` pixels. Without the encoder, what two ordinary cores take.
    seconds: float = 0.025
    has_gpu: bool = False
    # Why the encoder could not be had.
    failure: str = ""


def measure() -> Pace:
    device = machine.choose_device(RunConfig())
    batch = np.zeros((IMAGES[device], SIDE, SIDE, 3), np.uint8)
    try:
        extract = features.encoder(ENCODER, SIDE, device)
        extract(batch)
    except UserError as error:
        return Pace(has_gpu=device == "cuda", failure=str(error))
    start = time.perf_counter()
    extract(batch)
    return Pace((time.perf_counter() - start) / len(batch), device == "cuda")
