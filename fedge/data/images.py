"""Decoding, resizing and augmentation of images. This module needs the [media] extra."""

import io
import math

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from fedge.data.examples import NumpyArray
from fedge.settings import Augmentation

MAX_PIXELS = 2**26
# Draft mode rounds the scaled size up to whole pixels. At this size, that distorts by less than 1%.
MIN_DRAFT_SIZE = 112
MAX_CROP_ASPECT_RATIO = 4 / 3
# Pillow has other decoders, including one that runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601.
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check_content(content: bytes) -> None:
    """Raise an exception if the image file `content` is corrupt or oversized."""
    image = _load_image(content, "RGB", 1)
    if image.mode == "F" and not np.isfinite(np.asarray(image)).all():
        raise ValueError("a pixel is NaN or infinite")


def decode_image(
    content: bytes,
    output: NumpyArray,
    keeps_aspect_ratio: bool,
    augmentation: Augmentation,
    rng: np.random.Generator | None,
) -> None:
    """Write the image file `content` to `output`, of shape (channels, height, width), in the range 0 to 1.

    With `keeps_aspect_ratio`, the center is cropped instead of stretching the image. `augmentation` applies
    only if `rng` is given.
    """
    channel_count, height, width = output.shape
    crop_rng = rng if augmentation.crop else None
    min_crop_side = math.sqrt((1 - augmentation.crop) / MAX_CROP_ASPECT_RATIO) if crop_rng else 1
    draft_size = max(MIN_DRAFT_SIZE, math.ceil(max(height, width) / min_crop_side))
    image = _load_image(content, "RGB" if channel_count == 3 else "L", draft_size)

    image_size = np.array(image.size, float)
    box_size = image_size
    if keeps_aspect_ratio:
        box_size = np.minimum(image_size, min(image_size / (width, height)) * np.array([width, height]))
    position = np.full(2, 0.5)
    if crop_rng:
        side = math.sqrt(1 - augmentation.crop * crop_rng.random())
        stretch = MAX_CROP_ASPECT_RATIO ** crop_rng.uniform(-0.5, 0.5)
        box_size = np.minimum(image_size, box_size * (side * stretch, side / stretch))
        position = crop_rng.random(2)
    left, top = position * (image_size - box_size)
    right, bottom = np.minimum(image_size, box_size + np.array([left, top]))
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR, (left, top, right, bottom)))

    if rng and rng.random() < augmentation.flip:
        pixels = pixels[:, ::-1]
    output[:] = pixels.transpose(2, 0, 1) if pixels.ndim == 3 else pixels
    if image.mode != "F":
        output /= 255
    if rng and augmentation.color:
        _jitter_color(output, *rng.uniform(1 - augmentation.color, 1 + augmentation.color, 3).tolist())


def _load_image(content: bytes, mode: str, draft_size: int) -> Image.Image:
    """Return the upright image in `mode`, or in mode "F" if it has more than 8 bits per pixel value.

    A JPEG file is decoded at the smallest scale at which both sides have at least `draft_size` pixels.
    """
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"its format is none of {', '.join(_FORMATS)}") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}")
    image.draft(None, (draft_size, draft_size))
    image.load()
    transpose = _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode.startswith("I"):  # Pillow's conversion would clip 16-bit values at 255.
        image = Image.fromarray(np.asarray(image, np.float32) / 65535)
    elif image.mode != "F":
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode != mode:
            image = image.convert(mode)
    return image if transpose is None else image.transpose(transpose)


def _jitter_color(pixels: NumpyArray, brightness: float, contrast: float, saturation: float) -> None:
    """Scale the brightness, contrast and saturation of `pixels`, channels first, in place."""
    gray = np.einsum("c,chw->hw", _LUMA_WEIGHTS, pixels) if len(pixels) == 3 else pixels[0].copy()
    pixels *= brightness * contrast * saturation
    pixels += brightness * (contrast * (1 - saturation) * gray + (1 - contrast) * gray.mean())
    np.clip(pixels, 0, 1, out=pixels)
