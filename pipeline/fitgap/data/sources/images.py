"""From an image file to pixels, and from pixels of any size to one size."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"}


def decode(path: Path) -> np.ndarray:
    """Upright bytes (height, width, channels), with one channel if the picture is all grey."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):
        # Pillow's own conversion would clip everything above 255 to white.
        return np.rint(np.asarray(image) / 257).astype(np.uint8)[..., None]
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    pixels = np.asarray(image.convert("RGB"))
    return pixels[..., :1].copy() if (pixels == pixels[..., :1]).all() else pixels


def resize(pixels: np.ndarray, side: int) -> np.ndarray:
    """Scales the shorter side to `side`, and keeps the middle of the longer one."""
    if pixels.shape[:2] == (side, side):
        return pixels
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    fitted = ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC)
    return np.asarray(fitted).reshape(side, side, -1)


def resize_all(images: np.ndarray, side: int) -> np.ndarray:
    return np.stack([resize(pixels, side) for pixels in images])
