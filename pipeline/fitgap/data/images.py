"""From an image file to pixels, and from pixels of any size to the shape that a model takes."""

import importlib.util
import warnings
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fitgap.errors import UserError

HEIF_SUFFIXES = {".heic", ".heif"}
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"}
SUFFIXES |= {".pgm", ".ppm", *HEIF_SUFFIXES}
MOST_PIXELS = 250_000_000

# Pillow warns above its limit, and refuses from the header alone above twice that.
Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class Unreadable(Exception):
    """Its message is the reason, in words that can follow a file's name."""


@cache
def _reads_heif() -> bool:
    if importlib.util.find_spec("pillow_heif") is None:
        return False
    import pillow_heif

    pillow_heif.register_heif_opener()
    return True


def decode(file: Path | IO[bytes]) -> np.ndarray:
    """The first frame, upright, as `plain_pixels` gives it."""
    if not _reads_heif() and isinstance(file, Path) and file.suffix.lower() in HEIF_SUFFIXES:
        raise UserError(f"{file.name} needs an extra package. Install it: pip install pillow-heif")
    try:
        with Image.open(file) as stored:
            # Once read, the tags are dropped: turning would write them back, and fail on odd ones.
            stored.load()
            stored.getexif()
            stored.info.pop("exif", None)
            return plain_pixels(ImageOps.exif_transpose(stored))
    except Image.DecompressionBombError:
        raise Unreadable(f"has more than {MOST_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise Unreadable("is not an image, or is damaged") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise Unreadable(getattr(error, "strerror", None) or f"is damaged: {error}") from None


def to_bytes(values: np.ndarray, white: float) -> np.ndarray:
    if not (values.min() >= 0 and values.max() <= white):
        raise Unreadable(f"has values outside 0 to {white:,}")
    return np.rint(values * (255 / white)).astype(np.uint8)


def plain_pixels(image: Image.Image) -> np.ndarray:
    """Bytes (height, width, channels) on white, with one channel if the picture is all grey."""
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion would clip everything above 255 to white.
        return to_bytes(np.asarray(image), 1 if image.mode == "F" else 2**16 - 1)[..., None]
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode == "L":
        return np.asarray(image)[..., None]
    pixels = np.asarray(image.convert("RGB"))
    red, green, blue = np.moveaxis(pixels, 2, 0)
    return pixels[..., :1].copy() if (red == green).all() and (red == blue).all() else pixels


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def resize(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Scales the image until it just covers the frame, and keeps its middle."""
    if pixels.shape[:2] == (height, width):
        return pixels
    fitted = ImageOps.fit(as_image(pixels), (width, height), Image.Resampling.BICUBIC)
    return np.asarray(fitted).reshape(height, width, -1)


def prepare(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The one way in for training, predicting and serving. `shape` is (height, width, channels)."""
    height, width, channels = shape
    pixels = resize(pixels, height, width)
    if pixels.shape[2] > channels:
        pixels = np.asarray(as_image(pixels).convert("L"))[..., None]
    return pixels if pixels.shape == shape else pixels.repeat(channels, axis=2)


def resize_all(images: np.ndarray, side: int) -> np.ndarray:
    resized = np.empty((len(images), side, side, images.shape[3]), np.uint8)
    for row, pixels in enumerate(images):
        resized[row] = resize(pixels, side, side)
    return resized
