"""The one rule by which pixels of any type become bytes, in training and in prediction.

"Deep" pixels are those that are not uint8. `choose_scale` fits the rule to a data set, and
`rescale` applies it to a new image, or refuses one whose values cannot be on that scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fitgap.config.params import PixelScale, Preprocessing
from fitgap.data import images
from fitgap.data.images import FLOAT_OVERSHOOT, STANDARD_WHITES, PixelRange, UnreadableImageError
from fitgap.errors import UserError

# Darker than this share of white, values may as well be on a scale of their own, such as 12 bits.
MIN_BRIGHTNESS = 1 / 16
# An image is on another scale if its mean pixel lies this share of the training range outside it.
MAX_MEAN_EXCESS = 0.1
# Floats of 0 to 1, and the usual normalised ones, stay below this.
MAX_NORMALISED_VALUE = 4


class OffScaleError(UnreadableImageError):
    """An image's values cannot be on a model's scale."""


@dataclass(frozen=True)
class Measures:
    """What one deep image contributes to the choice of a scale."""

    # Without its hot pixels, and with them.
    typical_range: PixelRange
    full_range: PixelRange
    has_integers: bool


def measure(pixels: np.ndarray) -> Measures:
    colours = images.without_alpha(pixels)
    full_range = float(colours.min()), float(colours.max())
    return Measures(images.measure_range(pixels), full_range, pixels.dtype.kind != "f")


def choose_scale(
    deep: Sequence[Measures], given_range: PixelRange | None, has_bytes: bool
) -> tuple[PixelRange, PixelScale]:
    """Return the values that become black and white, and the rest of the rule.

    `given_range` is data.pixel_range. `has_bytes` says that the data set has 8-bit images too.
    """
    full_ranges = np.array([image.full_range for image in deep])
    lowest, highest = float(full_ranges.min()), float(full_ranges.max())
    peaks = abs(full_ranges[full_ranges[:, 0] < full_ranges[:, 1]]).max(1)
    linear_range: PixelRange | None = None
    byte_range: PixelRange | None
    if given_range:
        pixel_range = byte_range = given_range
    else:
        _refuse_two_scales(peaks)
        linear_range, byte_range = _choose_ranges(deep, has_bytes)
        low, high = linear_range
        slack = FLOAT_OVERSHOOT * (high - low)
        pixel_range = (
            lowest if lowest < low - slack else low,
            highest if highest > high + slack else high,
        )
        if has_bytes:
            byte_range = pixel_range
    if byte_range == (0, 1) and highest >= MIN_BRIGHTNESS:
        # However dull the training images were, any picture is on this scale.
        lowest, highest = min(lowest, 0), max(highest, 1)
    return pixel_range, PixelScale(
        value_range=(min(lowest, pixel_range[0]), max(highest, pixel_range[1])),
        min_peak=float(peaks.min()) if len(peaks) else 0,
        byte_range=byte_range,
        linear_range=None if linear_range == pixel_range else linear_range,
    )


def _choose_ranges(
    deep: Sequence[Measures], has_bytes: bool
) -> tuple[PixelRange, PixelRange | None]:
    """Return the range of most values, and the values that a byte's 0 and 255 stand for."""
    are_integers = all(image.has_integers for image in deep)
    low, high = images.common_range(np.array([image.typical_range for image in deep]))
    common = images.round_range(low, high, are_integers)
    if images.is_standard_range(common):
        return common, common
    if are_integers:
        return common, None
    # Floats of low contrast are stretched, and so must be the files that they were made from.
    white = _standard_white(low, high, are_integers)
    if has_bytes and not white:
        raise UserError(
            f"data.source: some images have 8 bits, and others are floats of {low:g} to {high:g}. "
            "Give them all on one scale, or set data.pixel_range to the floats that stand for "
            "black and white."
        )
    byte_range = (0, white) if white else None
    return (byte_range if byte_range and has_bytes else common), byte_range


def _refuse_two_scales(peaks: np.ndarray) -> None:
    """Refuse images whose largest values are near 1 or near 255, with none in between."""
    is_small = peaks <= 1 + FLOAT_OVERSHOOT
    small, large = peaks[is_small], peaks[~is_small]
    if not (len(small) and len(large)) or np.median(small) < MIN_BRIGHTNESS:
        return
    if large.min() >= 255 * MIN_BRIGHTNESS and large.max() <= 255 * (1 + FLOAT_OVERSHOOT):
        raise UserError(
            f"data.source: {len(small):,} images have values of 0 to 1, and {len(large):,} of 0 to "
            "255. Give them all on one scale. If the first are really almost black, set "
            "data.pixel_range to [0, 255]."
        )


def _standard_white(low: float, high: float, are_integers: bool) -> int | None:
    """Return the white of the standard scale that these values are on, if there is one."""
    for white in STANDARD_WHITES[1:] if are_integers else STANDARD_WHITES[:2]:
        slack = 0 if are_integers else FLOAT_OVERSHOOT * min(white, high)
        if -slack <= low and high <= white + slack:
            is_narrowest = white == (255 if are_integers else 1)
            return white if is_narrowest or high >= MIN_BRIGHTNESS * white else None
    return None


def stored_scale(preprocessing: Preprocessing) -> PixelScale | None:
    """Return a model's scale. For one that stores none, a standard range implies it."""
    pixel_range = preprocessing.pixel_range
    if preprocessing.scale is None and pixel_range and images.is_standard_range(pixel_range):
        return PixelScale(value_range=pixel_range, min_peak=pixel_range[1], byte_range=pixel_range)
    return preprocessing.scale


def rescale(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Return the bytes that training would have made of this picture, or refuse it."""
    pixel_range, scale = preprocessing.pixel_range, stored_scale(preprocessing)
    if scale is None:
        return images.to_uint8(pixels, pixel_range) if pixel_range else _standard_to_bytes(pixels)

    if pixels.dtype not in (np.uint8, bool) and _is_on_scale(pixels, scale):
        return images.to_uint8(pixels, pixel_range, scale.linear_range)
    low, high = scale.value_range
    advice = (
        f"the model was trained on values of {low:g} to {high:g}. Give it arrays, tensors or TIFF "
        "files that are scaled or normalised exactly as its training images were"
    )
    if scale.byte_range:
        picture = _standard_to_bytes(pixels, advice)
        if scale.byte_range == pixel_range:
            return picture
        values = picture * (scale.byte_range[1] / 255)
        if _mean_excess(values, scale) <= MAX_MEAN_EXCESS:
            return images.to_uint8(values, pixel_range, scale.linear_range)
    raise _off_scale_error(pixels, advice)


def _standard_to_bytes(
    pixels: np.ndarray,
    advice: str = "the model was trained on 8-bit images. Give it those, or floats of 0 to 1",
) -> np.ndarray:
    """Convert values of 0 to 1, 255 or 65,535 to bytes, and refuse any others."""
    if pixels.dtype == np.uint8:
        return pixels
    colours = images.without_alpha(pixels)
    low, high = float(colours.min()), float(colours.max())
    are_integers = pixels.dtype.kind in "iu" or (high > 1 and not (colours % 1).any())
    white = _standard_white(low, high, are_integers)
    if white is None:
        raise _off_scale_error(pixels, advice)
    return images.to_uint8(pixels, (0, white))


def _off_scale_error(pixels: np.ndarray, advice: str) -> OffScaleError:
    colours = images.without_alpha(pixels)
    kind = "8-bit values" if pixels.dtype == np.uint8 else "values"
    found = f"{float(colours.min()):g} to {float(colours.max()):g}"
    return OffScaleError(f"has {kind} of {found}, but {advice}")


def _is_on_scale(pixels: np.ndarray, scale: PixelScale) -> bool:
    """Return whether a deep image's values can mean what the training images' did."""
    values = images.without_alpha(pixels).astype(np.float64)
    low, high = scale.value_range
    if pixels.dtype.kind == "f" and np.ptp(values):
        # These two lie within the range, but fill only a corner of it.
        is_tiny = abs(values).max() <= min(MAX_NORMALISED_VALUE, scale.min_peak / 4)
        if is_tiny and high > 2 * MAX_NORMALISED_VALUE:
            return False
        if low < -FLOAT_OVERSHOOT and _are_bytes_over_255(values):
            return False
    return _mean_excess(values, scale) <= MAX_MEAN_EXCESS


def _are_bytes_over_255(values: np.ndarray) -> bool:
    """Return whether these floats are what torchvision's ToTensor makes, before any normalising."""
    levels = np.rint(255 * values)
    if levels.min() < 0 or levels.max() > 255 or not np.allclose(255 * values, levels, atol=1e-3):
        return False
    # Normalising to the range -1 to 1 gives such floats too, but only from odd levels.
    return bool((levels[levels > 0] % 2 == 0).any())


def _mean_excess(values: np.ndarray, scale: PixelScale) -> float:
    low, high = scale.value_range
    return float(abs(values - values.clip(low, high)).mean()) / (high - low)
