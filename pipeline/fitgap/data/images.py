"""Decodes image files, converts their pixels to 8 bits, and resizes them.

Pixels are always an array (height, width, channels). Training, prediction and serving all go
through `prepare`, and all resizing goes through `resize`.
"""

import importlib.util
import io
import math
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fitgap.config.params import Preprocessing, Resize
from fitgap.errors import UserError

HEIF_SUFFIXES = (".heic", ".heif")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"),
    *(".pgm", ".ppm", *HEIF_SUFFIXES),
)
MAX_PIXELS = 250_000_000
# From this many pixels, decoding a JPEG at a reduced scale saves most of the time.
LARGE_JPEG = 4_000_000
# The size at which images are searched for siblings.
THUMBNAIL_SIZE = 56
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
TOO_MANY_PIXELS = f"has more than {MAX_PIXELS:,} pixels"
OUT_OF_MEMORY = "is too large for this machine's memory"
# By EXIF orientation: whether to mirror, then how many quarter turns make the image upright.
EXIF_TRANSFORMS = {
    2: (True, 0),
    3: (False, 2),
    4: (True, 2),
    5: (True, 1),
    6: (False, 3),
    7: (True, 3),
    8: (False, 1),
}

# "Deep" pixels have more than 8 bits. A range gives the values that become black and white.
PixelRange = tuple[float, float]
# The shares of hot pixels in an image, and of odd images in a data set, that a range ignores.
OUTLIER_PIXEL_SHARE = 0.001
OUTLIER_IMAGE_SHARE = 0.05
# The values of white in the standard ranges, which all start at 0.
STANDARD_WHITES = (1, 255, 2**16 - 1)
# Resizing, or a conversion to grey, can leave floats this far outside their range.
FLOAT_OVERSHOOT = 0.1
# Any other range is rounded outwards to a grid of at most this many steps.
MAX_RANGE_STEPS = 8

# Pillow warns above its limit, and refuses from the header alone above twice that.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImageError(Exception):
    """An image cannot be read. The message is the reason, worded to follow the file's name."""


# Decoding


@cache
def _register_heif() -> bool:
    """Let Pillow open HEIF files. Return False if the optional package for that is missing."""
    if importlib.util.find_spec("pillow_heif") is None:
        return False
    import pillow_heif

    pillow_heif.register_heif_opener()
    return True


def read_file(path: Path) -> bytes:
    """Return an image file's bytes."""
    if path.suffix.lower() in HEIF_SUFFIXES and not _register_heif():
        raise UserError(f"{path.name} needs an extra package. Install it: pip install pillow-heif")
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from None


def read(content: bytes, min_size: int | None = None) -> np.ndarray:
    """Decode a file's first frame, upright and at its own depth, as `from_array` describes.

    With `min_size`, a large JPEG is decoded at the smallest scale that leaves it that many pixels
    in each direction.
    """
    _register_heif()
    try:
        if content[:2] in (b"II", b"MM"):
            pixels = _read_deep_tiff(content)
            if pixels is not None:
                return from_array(pixels)
        return _read_with_pillow(content, min_size)
    except UnreadableImageError:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImageError(TOO_MANY_PIXELS) from None
    except MemoryError:
        raise UnreadableImageError(OUT_OF_MEMORY) from None
    except UnidentifiedImageError:
        raise UnreadableImageError("is not an image, or is damaged") from None
    # Each format's decoder raises its own kinds of error.
    except Exception as error:
        raise UnreadableImageError(f"is damaged: {error}") from None


def decode(file: Path | IO[bytes]) -> np.ndarray:
    """Decode a single file to uint8 pixels."""
    content = read_file(file) if isinstance(file, Path) else file.read()
    return to_uint8(read(content))


def _read_with_pillow(content: bytes, min_size: int | None) -> np.ndarray:
    with Image.open(io.BytesIO(content)) as image:
        if min_size and image.width * image.height >= LARGE_JPEG:
            image.draft(None, (min_size, min_size))
        image.load()
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        # exif_transpose would write the tags back, which fails on malformed ones.
        image.info.pop("exif", None)
        # Pillow drops the low byte of 16-bit colour. Bytes 24 and 25 give the depth and the type.
        if image.format == "PNG" and content[24] == 16 and content[25] != 0:
            import imagecodecs

            return _make_upright(imagecodecs.png_decode(content), orientation)
        return from_pil(ImageOps.exif_transpose(image))


def _read_deep_tiff(content: bytes) -> np.ndarray | None:
    """Decode a deep TIFF. Return None for those that Pillow reads well: 8-bit, palette, CMYK."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        if page.dtype in (np.uint8, bool) or page.photometric > tifffile.PHOTOMETRIC.RGB:
            return None
        if page.imagelength * page.imagewidth > MAX_PIXELS:
            raise UnreadableImageError(TOO_MANY_PIXELS)
        pixels = page.asarray()
        if page.axes == "SYX":
            pixels = np.moveaxis(pixels, 0, -1)
        return _make_upright(np.atleast_3d(pixels), page.tags.valueof("Orientation"))


def _make_upright(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    mirror, turns = EXIF_TRANSFORMS.get(orientation or 1, (False, 0))
    return np.rot90(pixels[:, ::-1] if mirror else pixels, turns)


def large_jpeg_size(content: bytes) -> tuple[int, int] | None:
    """Return a large JPEG's upright (height, width) from its header, or None for any other file."""
    if not content.startswith(b"\xff\xd8"):
        return None
    # A damaged file is reported when it is decoded.
    with suppress(Exception), Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        _, turns = EXIF_TRANSFORMS.get(orientation, (False, 0))
        if image.width * image.height >= LARGE_JPEG:
            return (image.width, image.height) if turns % 2 else (image.height, image.width)
    return None


# Arrays and PIL images


def from_array(pixels: np.ndarray) -> np.ndarray:
    """Bring (height, width, channels) to a standard form, so that equal pictures hash equally.

    uint8 pixels are laid on white if they are transparent, and keep one channel if they are grey.
    Deep pixels stay as they are until `to_uint8` is given the range of their data set.
    """
    channels = pixels.shape[2]
    if channels > 4:
        raise UnreadableImageError(f"has {channels} channels, and fitgap reads grey and RGB")
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
            raise UnreadableImageError("has values that are NaN or infinite")
        return pixels
    if _has_alpha(pixels):
        return from_pil(Image.fromarray(pixels))
    is_grey = all((pixels[..., 0] == pixels[..., index]).all() for index in range(1, channels))
    return np.ascontiguousarray(pixels[..., :1] if is_grey else pixels)


def from_pil(image: Image.Image) -> np.ndarray:
    """Like `from_array`, for a PIL image."""
    is_deep = image.mode.startswith(("I", "F"))
    if not is_deep:
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        if image.mode != "L":
            image = image.convert("RGB")
    return from_array(np.atleast_3d(np.asarray(image)))


def from_any_layout(array: np.ndarray) -> np.ndarray:
    """Like `from_array`, for an image whose channels come first, last or not at all."""
    stack = channels_last(array[None])
    if stack is None:
        raise UnreadableImageError(
            f"holds {array.dtype} of shape {array.shape}, where an image is numbers shaped "
            "(height, width), with or without 1, 3 or 4 channels"
        )
    return from_array(stack[0])


def channels_last(array: np.ndarray) -> np.ndarray | None:
    """Return a view (images, height, width, channels), or None if this is no stack of images."""
    if array.dtype.kind in "buif" and all(array.shape[1:]):
        if array.ndim == 3:
            return array[..., None]
        if array.ndim == 4 and array.shape[3] in (1, 3, 4):
            return array
        if array.ndim == 4 and array.shape[1] in (1, 3, 4):
            return np.moveaxis(array, 1, 3)
    return None


def to_pil(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _has_alpha(pixels: np.ndarray) -> bool:
    return pixels.shape[2] in (2, 4)


# Deep pixels


def measure_range(pixels: np.ndarray) -> PixelRange:
    """Return one image's darkest and brightest values, ignoring hot pixels and alpha."""
    values = (pixels[..., :-1] if _has_alpha(pixels) else pixels).ravel()
    outliers = int(OUTLIER_PIXEL_SHARE * len(values))
    ranks = [outliers, -1 - outliers]
    low, high = np.partition(values, ranks)[ranks]
    if low < high:
        return float(low), float(high)
    return float(values.min()), float(values.max())


def choose_range(image_ranges: np.ndarray, are_integers: bool) -> PixelRange:
    """Choose one range for a data set from its images' ranges (n, 2).

    The result is coarse, so that further images seldom move it.
    """
    low = float(np.quantile(image_ranges[:, 0], OUTLIER_IMAGE_SHARE, method="lower"))
    high = float(np.quantile(image_ranges[:, 1], 1 - OUTLIER_IMAGE_SHARE, method="higher"))
    for white in STANDARD_WHITES:
        slack = 0 if are_integers else FLOAT_OVERSHOOT * white
        keeps_detail = high - low >= white / 2 or (are_integers and white <= 255)
        if -slack <= low and high <= white + slack and keeps_detail:
            return 0, white
    step = 2.0 ** math.floor(math.log2((high - low or 1) / MAX_RANGE_STEPS))
    while math.ceil(high / step) - math.floor(low / step) > MAX_RANGE_STEPS:
        step *= 2
    bottom = math.floor(low / step)
    top = max(math.ceil(high / step), bottom + 1)
    return bottom * step, top * step


def is_standard_range(pixel_range: PixelRange) -> bool:
    return pixel_range[0] == 0 and pixel_range[1] in STANDARD_WHITES


def to_uint8(pixels: np.ndarray, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Convert deep pixels to uint8, clipping the values outside `pixel_range`.

    Without a range, the dtype implies one, and values outside it are an error.
    """
    if pixels.dtype == np.uint8:
        return pixels
    if pixel_range is None:
        white = _implied_white(pixels.dtype)
        if not (pixels.min() >= 0 and pixels.max() <= white):
            raise UnreadableImageError(f"has values outside 0 to {white:,}")
        return from_array(np.rint(pixels * (255 / white)).astype(np.uint8))
    low, high = pixel_range
    scaled = (pixels.astype(np.float64) - low) * (255 / (high - low))
    if _has_alpha(pixels):
        # Alpha has a scale of its own.
        alpha = pixels[..., -1]
        opaque = next((white for white in STANDARD_WHITES if alpha.max() <= white), high)
        scaled[..., -1] = alpha * (255 / opaque)
    return from_array(np.rint(scaled.clip(0, 255)).astype(np.uint8))


def _implied_white(dtype: np.dtype) -> int:
    if dtype.kind in "fb":
        return 1
    # int64 is what NumPy makes of a list of byte values.
    return 255 if dtype.itemsize == 8 else 2**16 - 1


# Resizing


def resize(pixels: np.ndarray, height: int, width: int, mode: Resize) -> np.ndarray:
    """Resize bicubically. `stretch` and `pad` keep the whole picture, and `crop` its middle.

    The pixels are uint8, or one channel of float32.
    """
    if pixels.shape[:2] == (height, width):
        return pixels
    image, bicubic = to_pil(pixels), Image.Resampling.BICUBIC
    if mode == "stretch":
        image = image.resize((width, height), bicubic)
    elif mode == "crop":
        image = ImageOps.fit(image, (width, height), bicubic)
    else:
        # Not ImageOps.pad, which fails where a thin strip would round to no pixels.
        scale = min(width / image.width, height / image.height)
        inner = image.resize([max(1, round(length * scale)) for length in image.size], bicubic)
        image = Image.new(image.mode, (width, height))
        image.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
    return np.asarray(image).reshape(height, width, -1)


def prepare(pixels: np.ndarray, shape: tuple[int, ...], preprocessing: Preprocessing) -> np.ndarray:
    """Turn any decoded image into a model's uint8 input of `shape`, (height, width, channels)."""
    height, width, channels = shape
    pixels = to_uint8(pixels, preprocessing.pixel_range)
    pixels = resize(pixels, height, width, preprocessing.resize)
    if pixels.shape[2] > channels:
        pixels = np.asarray(to_pil(pixels).convert("L"))[..., None]
    return pixels if pixels.shape == shape else pixels.repeat(channels, axis=2)


def resize_stack(inputs: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Stretch each image of (n, height, width, channels) to `shape`. Points stay as they are."""
    if inputs.ndim != 4 or inputs.shape[1:] == shape:
        return inputs
    resized = np.empty((len(inputs), *shape), np.uint8)
    for row, pixels in enumerate(inputs):
        resized[row] = resize(pixels, shape[0], shape[1], "stretch")
    return resized


def resize_all(images: np.ndarray, size: int) -> np.ndarray:
    """Stretch each image of (n, height, width, channels) to a square."""
    return resize_stack(images, (size, size, images.shape[3]))
