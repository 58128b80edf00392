"""Pixels of more than 8 bits: one mapping to bytes for a whole data set."""

import math

import numpy as np

Range = tuple[float, float]

# Hot pixels, and a few odd images, have no say in the range.
ODD_PIXELS, ODD_IMAGES = 0.001, 0.05
# White, where values run from 0 as they usually do.
WHITES = (1, 255, 2**16 - 1)
# Resizing, or a conversion to grey, can leave floats a little outside their range.
OVERSHOOT = 0.1
# Any other range is rounded outwards to a grid of this many steps or fewer.
MOST_STEPS = 8


def colours(pixels: np.ndarray) -> np.ndarray:
    """Without the channel of transparency."""
    return pixels[..., :-1] if pixels.shape[2] in (2, 4) else pixels


def extremes(pixels: np.ndarray) -> Range:
    values = colours(pixels).ravel()
    odd = int(ODD_PIXELS * len(values))
    low, high = np.partition(values, (odd, -1 - odd))[[odd, -1 - odd]]
    return (float(low), float(high)) if low < high else (float(values.min()), float(values.max()))


def shared_range(by_image: np.ndarray, whole: bool) -> Range:
    """From each image's `extremes`. It is coarse, so that further images seldom move it."""
    low = float(np.quantile(by_image[:, 0], ODD_IMAGES, method="lower"))
    high = float(np.quantile(by_image[:, 1], 1 - ODD_IMAGES, method="higher"))
    for white in WHITES:
        slack = 0 if whole else OVERSHOOT * white
        keeps_detail = high - low >= white / 2 or (whole and white <= 255)
        if -slack <= low and high <= white + slack and keeps_detail:
            return 0, white
    step = 2.0 ** math.floor(math.log2((high - low or 1) / MOST_STEPS))
    while math.ceil(high / step) - math.floor(low / step) > MOST_STEPS:
        step *= 2
    bottom = math.floor(low / step)
    return bottom * step, max(math.ceil(high / step), bottom + 1) * step


def is_usual(pixel_range: Range) -> bool:
    return pixel_range[0] == 0 and pixel_range[1] in WHITES


def to_bytes(pixels: np.ndarray, pixel_range: Range) -> np.ndarray:
    """Values outside the range become black or white. Transparency has a scale of its own."""
    low, high = pixel_range
    scaled = (pixels.astype(np.float64) - low) * (255 / (high - low))
    if pixels.shape[2] in (2, 4):
        opaque = next((white for white in WHITES if pixels[..., -1].max() <= white), high)
        scaled[..., -1] = pixels[..., -1] * (255 / opaque)
    return np.rint(scaled.clip(0, 255)).astype(np.uint8)
