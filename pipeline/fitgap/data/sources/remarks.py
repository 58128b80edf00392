"""What decoding did to a user's images, in sentences for the console and the report."""

import numpy as np

from fitgap.config.params import DataConfig, Preprocessing
from fitgap.data.dataset import Caution
from fitgap.errors import join_names
from fitgap.utils.formatting import count, percent, value

# Less of a picture than this is hardly missed.
NOTABLE_LOSS = 0.01


def blank(names: list[str]) -> list[Caution]:
    text = (
        f"Blank images, all of one colour: {len(names):,} ({join_names(names, 3)}). They may be masks "
        "or failed captures. Remove them, or leave them out with data.exclude."
    )
    return [Caution("blank", text)] if names else []


def cropped(originals: np.ndarray, shape: tuple[int, ...], data: DataConfig) -> list[Caution]:
    ratios = originals[:, 0] / originals[:, 1] / (shape[0] / shape[1])
    lost = 1 - np.minimum(ratios, 1 / ratios)
    if data.resize != "crop" or lost.max() < NOTABLE_LOSS:
        return []
    text = (
        f"Cropping cuts into {(lost >= NOTABLE_LOSS).sum():,} of {count(len(lost), 'image')}. It "
        f"removes {percent(lost.mean())} of a picture on average, and up to {percent(lost.max())}. "
        "To keep the whole picture, set data.resize to stretch or pad."
    )
    return [Caution("cropped", text)]


def deep(extremes: np.ndarray, preparation: Preprocessing) -> tuple[list[str], list[Caution]]:
    if not len(extremes) or not preparation.pixel_range:
        return [], []
    low, high = preparation.pixel_range
    note = (
        f"In the {count(len(extremes), 'image')} with more than 8 bits, {value(low)} is read as "
        f"black and {value(high)} as white."
    )
    slack = (high - low) / 10
    clipped = int(((extremes[:, 0] < low - slack) | (extremes[:, 1] > high + slack)).sum())
    whole = value([float(min(low, extremes.min())), float(max(high, extremes.max()))])
    text = (
        f"Images that lose their darkest or brightest parts, outside {value(low)} to "
        f"{value(high)}: {clipped:,}. To keep those, set data.pixel_range to {whole}."
    )
    return [note], [Caution("clipped", text)] * bool(clipped)
