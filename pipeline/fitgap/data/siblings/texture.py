"""What is left of a picture without its exposure: fine detail, at an even contrast."""

from functools import cache

import numpy as np
from PIL import Image
from scipy.fft import dct, rfft2
from scipy.ndimage import gaussian_filter1d

from fitgap.data.images import BRIGHTNESS_OF_RGB

# In pixels. Detail is what lies between the first two blurs, and the third measures its contrast.
FINE, COARSE, SURROUNDINGS = 0.4, 0.9, 1.2
# Grey levels that are added before the logarithm, which would blow up the noise in shadows.
SHADOW = 64
# Detail fainter than this, as a share of the brightness, is mostly noise and stays faint.
FAINT = 0.001


@cache
def _stretch(own: int, side: int) -> np.ndarray:
    identity = Image.fromarray(np.eye(own, dtype=np.float32))
    return np.asarray(identity.resize((own, side), Image.Resampling.BICUBIC))


def grey_squares(images: np.ndarray, side: int) -> np.ndarray:
    """Levels from 0 to 255, of bytes (n, height, width, channels)."""
    grey = (
        images[..., 0] if images.shape[3] == 1 else images @ np.array(BRIGHTNESS_OF_RGB, np.float32)
    )
    if grey.shape[1:] != (side, side):
        grey = _stretch(grey.shape[1], side) @ grey @ _stretch(grey.shape[2], side).T
    return grey if grey.dtype == np.uint8 else np.rint(grey).clip(0, 255)


def logarithms(grey: np.ndarray) -> np.ndarray:
    """About their mean. Another exposure then changes little."""
    levels = np.log(grey + np.float32(SHADOW))
    return levels - levels.mean((1, 2), keepdims=True)


def both_ways(matrix: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """Applies it to the rows and to the columns of each of (n, side, side)."""
    across = pictures.reshape(-1, pictures.shape[2]) @ matrix.T
    return matrix @ across.reshape(len(pictures), -1, len(matrix))


@cache
def _blur(side: int, deviation: float) -> np.ndarray:
    return gaussian_filter1d(np.eye(side, dtype=np.float32), deviation, axis=0)


@cache
def cosines(side: int) -> np.ndarray:
    return dct(np.eye(side, dtype=np.float32), norm="ortho", axis=0)


def shrunk(pictures: np.ndarray, side: int) -> np.ndarray:
    own = pictures.shape[1]
    if own <= side:
        return pictures
    return both_ways(cosines(side).T @ cosines(own)[:side] * (side / own) ** 0.5, pictures)


def texture(levels: np.ndarray) -> np.ndarray:
    side = levels.shape[1]
    detail = both_ways(_blur(side, FINE), levels) - both_ways(_blur(side, COARSE), levels)
    return detail / np.sqrt(both_ways(_blur(side, SURROUNDINGS), detail * detail) + FAINT**2)


def freedom(textures: np.ndarray) -> np.ndarray:
    """Roughly how many independent values each holds: few for a stroke, hundreds for a fabric.

    It is the share of the picture that has detail, times the number of frequencies in use.
    """

    def spread(energy: np.ndarray) -> np.ndarray:
        return energy.sum((1, 2)) ** 2 / (energy * energy).sum((1, 2)).clip(1e-9)

    share = spread(textures * textures) / textures[0].size
    return share * 2 * spread(abs(rfft2(textures)) ** 2)
