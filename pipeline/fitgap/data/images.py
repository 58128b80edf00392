"""From an image file to pixels, and from pixels of any size to the shape that a model takes."""

import importlib.util
import io
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fitgap.config.params import CROPPED, Preprocessing, Resize
from fitgap.data import depth
from fitgap.errors import UserError

HEIF_SUFFIXES = {".heic", ".heif"}
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"}
SUFFIXES |= {".pgm", ".ppm", *HEIF_SUFFIXES}
MOST_PIXELS = 250_000_000
# From so many pixels, decoding at a reduced scale saves most of the time.
LARGE_JPEG = 4_000_000
# The side at which siblings are looked for.
THUMBNAIL = 56
BRIGHTNESS_OF_RGB = (0.299, 0.587, 0.114)
TOO_LARGE = f"has more than {MOST_PIXELS:,} pixels"
NO_MEMORY = "is too large for this machine's memory"
# By EXIF orientation: whether to mirror, then how many quarter turns.
ORIENTATIONS = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}

# Pillow warns above its limit, and refuses from the header alone above twice that.
Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImageError(Exception):
    """Its message is the reason, in words that can follow a file's name."""


@cache
def _reads_heif() -> bool:
    if importlib.util.find_spec("pillow_heif") is None:
        return False
    import pillow_heif

    pillow_heif.register_heif_opener()
    return True


def content_of(path: Path) -> bytes:
    if path.suffix.lower() in HEIF_SUFFIXES and not _reads_heif():
        raise UserError(f"{path.name} needs an extra package. Install it: pip install pillow-heif")
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from None


def large_jpeg_size(content: bytes) -> tuple[int, int] | None:
    """Its upright height and width, from its header. None for any other image."""
    with suppress(Exception), Image.open(io.BytesIO(content), formats=["JPEG"]) as stored:
        turned = ORIENTATIONS.get(stored.getexif().get(ExifTags.Base.Orientation, 1), (0, 0))[1] % 2
        if stored.width * stored.height >= LARGE_JPEG:
            return stored.size if turned else (stored.height, stored.width)
    return None


def read(content: bytes, side: int | None = None) -> np.ndarray:
    """The first frame, upright, as `as_stored` gives it.

    With `side`, a large JPEG is decoded at the least scale that leaves it so many pixels each way.
    """
    _reads_heif()
    try:
        if content[:2] in (b"II", b"MM") and (pixels := _deep_tiff(content)) is not None:
            return from_array(pixels)
        with Image.open(io.BytesIO(content)) as stored:
            if side and stored.width * stored.height >= LARGE_JPEG:
                stored.draft(None, (side, side))
            # Once read, the tags are dropped: turning would write them back, and fail on odd ones.
            stored.load()
            orientation = stored.getexif().get(ExifTags.Base.Orientation)
            stored.info.pop("exif", None)
            # Of 16-bit colour, Pillow keeps only the upper byte.
            if stored.format == "PNG" and content[24] == 16 and content[25]:
                import imagecodecs

                return _upright(imagecodecs.png_decode(content), orientation)
            return as_stored(ImageOps.exif_transpose(stored))
    except UnreadableImageError:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImageError(TOO_LARGE) from None
    except MemoryError:
        raise UnreadableImageError(NO_MEMORY) from None
    except UnidentifiedImageError:
        raise UnreadableImageError("is not an image, or is damaged") from None
    # Each format's decoder has errors of its own.
    except Exception as error:
        raise UnreadableImageError(f"is damaged: {error}") from None


def _deep_tiff(content: bytes) -> np.ndarray | None:
    """None for what Pillow reads without loss: bytes, palettes and inks."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        if page.dtype in (np.uint8, bool) or page.photometric > tifffile.PHOTOMETRIC.RGB:
            return None
        if page.imagelength * page.imagewidth > MOST_PIXELS:
            raise UnreadableImageError(TOO_LARGE)
        pixels = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray()
        return _upright(np.atleast_3d(pixels), page.tags.valueof("Orientation"))


def _upright(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    mirrored, turns = ORIENTATIONS.get(orientation or 1, (0, 0))
    return np.rot90(pixels[:, ::-1] if mirrored else pixels, turns)


def as_stored(image: Image.Image) -> np.ndarray:
    """(height, width, channels). Bytes lie on white, with one channel if they are all grey.

    Deeper pixels stay as they are, until `as_bytes` is given the range of their data set.
    """
    if image.has_transparency_data and not image.mode.startswith(("I", "F")):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if not image.mode.startswith(("I", "F")) and image.mode != "L":
        image = image.convert("RGB")
    return from_array(np.atleast_3d(np.asarray(image)))


def from_array(pixels: np.ndarray) -> np.ndarray:
    """As `as_stored`, for an array (height, width, channels)."""
    if pixels.shape[2] > 4:
        raise UnreadableImageError(f"has {pixels.shape[2]} channels, and fitgap reads grey and RGB")
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
            raise UnreadableImageError("has values that are NaN or infinite")
        return pixels
    if pixels.shape[2] in (2, 4):
        return as_stored(Image.fromarray(pixels))
    grey = all((pixels[..., 0] == pixels[..., at]).all() for at in range(1, pixels.shape[2]))
    return np.ascontiguousarray(pixels[..., :1] if grey else pixels)


def channels_last(array: np.ndarray) -> np.ndarray | None:
    """(images, height, width, channels). None if the array is no stack of images."""
    if array.dtype.kind in "buif" and all(array.shape[1:]):
        if array.ndim == 3:
            return array[..., None]
        if array.ndim == 4 and array.shape[3] in (1, 3, 4):
            return array
        if array.ndim == 4 and array.shape[1] in (1, 3, 4):
            return np.moveaxis(array, 1, 3)
    return None


def from_any_layout(array: np.ndarray) -> np.ndarray:
    """As `from_array`, with the channels first, last or absent."""
    if (stack := channels_last(array[None])) is None:
        raise UnreadableImageError(
            f"holds {array.dtype} of shape {array.shape}, where an image is numbers shaped "
            "(height, width), with or without 1, 3 or 4 channels"
        )
    return from_array(stack[0])


def as_bytes(pixels: np.ndarray, pixel_range: depth.Range | None = None) -> np.ndarray:
    """With no range, as for a model that was trained on bytes, the type of the pixels gives it."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixel_range is None:
        white = 1 if pixels.dtype.kind in "fb" else 255 if pixels.itemsize == 8 else 2**16 - 1
        return from_array(to_bytes(pixels, white))
    return from_array(depth.to_bytes(pixels, pixel_range))


def to_bytes(values: np.ndarray, white: float) -> np.ndarray:
    if not (values.min() >= 0 and values.max() <= white):
        raise UnreadableImageError(f"has values outside 0 to {white:,}")
    return np.rint(values * (255 / white)).astype(np.uint8)


def decode(file: Path | IO[bytes]) -> np.ndarray:
    """One file by itself, as bytes."""
    return as_bytes(read(content_of(file) if isinstance(file, Path) else file.read()))


def plain_pixels(image: Image.Image) -> np.ndarray:
    return as_bytes(as_stored(image))


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def resize(pixels: np.ndarray, height: int, width: int, way: Resize = "crop") -> np.ndarray:
    """`stretch` and `pad` keep the whole picture; `crop` keeps its middle."""
    if pixels.shape[:2] == (height, width):
        return pixels
    image, frame, smooth = as_image(pixels), (width, height), Image.Resampling.BICUBIC
    if way == "pad":
        # Not ImageOps.pad, which fails where a thin strip would round to no pixels.
        scale = min(width / image.width, height / image.height)
        inner = image.resize([max(1, round(side * scale)) for side in image.size], smooth)
        image = Image.new(image.mode, frame)
        image.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
    else:
        image = ImageOps.fit(image, frame, smooth) if way == "crop" else image.resize(frame, smooth)
    return np.asarray(image).reshape(height, width, -1)


def prepare(
    pixels: np.ndarray, shape: tuple[int, ...], preparation: Preprocessing = CROPPED
) -> np.ndarray:
    """The one way in for training, predicting and serving. `shape` is (height, width, channels)."""
    height, width, channels = shape
    pixels = resize(as_bytes(pixels, preparation.pixel_range), height, width, preparation.resize)
    if pixels.shape[2] > channels:
        pixels = np.asarray(as_image(pixels).convert("L"))[..., None]
    return pixels if pixels.shape == shape else pixels.repeat(channels, axis=2)


def shrunk(inputs: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Images, each stretched to this shape. Points stay as they are."""
    if inputs.ndim != 4 or inputs.shape[1:] == shape:
        return inputs
    resized = np.empty((len(inputs), *shape), np.uint8)
    for row, pixels in enumerate(inputs):
        resized[row] = resize(pixels, shape[0], shape[1], "stretch")
    return resized


def resize_all(images: np.ndarray, side: int) -> np.ndarray:
    return shrunk(images, (side, side, images.shape[3]))
