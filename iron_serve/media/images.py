"""From an image file to RGB pixels that fill a budget of tokens."""

import io
import math
import struct
from typing import TYPE_CHECKING

import numpy as np

from iron_serve.media.attachment import BUDGETS, Attachment

if TYPE_CHECKING:
    from PIL.Image import Image

PATCH = 16  # pixels along a patch's side
POOL = 3  # patches along a token's side
CELL = PATCH * POOL

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")  # not all of Pillow's: EPS would run a program
MOST_PIXELS = 80_000_000
MOST_SIDE = 65_535  # resizing goes one axis at a time, so a longer sliver would be widened to gigabytes


def read_image(file: Attachment) -> np.ndarray:
    """Return uint8 [height, width, 3], upright. An animation gives its first frame."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = f"is too large: the limits are {MOST_PIXELS:,} pixels and {MOST_SIDE:,} along a side"
    try:
        with Image.open(io.BytesIO(file.data), formats=FORMATS) as image:
            if image.width * image.height > MOST_PIXELS or max(image.size) > MOST_SIDE:
                raise file.refusal(too_large)
            ImageOps.exif_transpose(image, in_place=True)
            height, width = fitted_size(image.height, image.width, BUDGETS[file.detail])
            return np.asarray(_as_rgb(image).resize((width, height), Image.Resampling.BICUBIC))
    except Image.DecompressionBombError:
        raise file.refusal(too_large) from None
    except UnidentifiedImageError:
        raise file.refusal(f"is not a file of a supported type: {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, LookupError, struct.error) as error:
        raise file.refusal(f"cannot be decoded: {error}") from error


def _as_rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode in ("I", "F"):
        raise ValueError("32-bit samples have no defined white")
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255, which leaves a white picture
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def fitted_size(height: int, width: int, budget: int) -> tuple[int, int]:
    """Return the largest size of about the same shape that is at most `budget` whole cells."""
    scale = math.sqrt(budget * CELL**2 / (height * width))
    rows, columns = (math.floor(scale * side / CELL) for side in (height, width))
    if not rows or not columns:  # a sliver is stretched to one cell
        rows, columns = (budget, 1) if rows else (1, budget)
    return rows * CELL, columns * CELL


def token_count(pixels: np.ndarray) -> int:
    return pixels.shape[0] * pixels.shape[1] // CELL**2


def patches(pixels: np.ndarray) -> np.ndarray:
    """Return [rows, columns, a patch's pixels with the channel last]."""
    rows, columns = pixels.shape[0] // PATCH, pixels.shape[1] // PATCH
    return pixels.reshape(rows, PATCH, columns, -1).swapaxes(1, 2).reshape(rows, columns, -1)
