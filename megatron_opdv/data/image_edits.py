"""The edits that the built-in views make to a decoded image. None changes the image that it is given.

A view is what a model is shown of a row. Zooming and framing make the positive teacher's, which should be
easier to read. Masking and pixelating make degraded ones.
"""

import math
import random

from PIL import Image

from megatron_opdv.data.boxes import Size, usable_size
from megatron_opdv.data.images import MAX_PIXELS

ZOOM = 2
FRAME_SCALE = 1.6
MAX_FRAME_SIDE = 4096
MASK_AREA = 1 / 3
PIXELATE_SCALE = 0.1


def scale_image(image: Image.Image, scale: float, resampling: Image.Resampling) -> Image.Image:
    """Multiply each side by `scale`, keeping at least one pixel."""
    width = max(1, round(image.width * scale))
    height = max(1, round(image.height * scale))
    return image.resize((width, height), resampling)


def pad_to_usable_size(image: Image.Image) -> Image.Image:
    """Centre the image on white if an image processor would refuse it as too small or too thin."""
    size = usable_size(image.size)
    if size == image.size:
        return image
    return _centre_on_white(image, size)


def frame(image: Image.Image) -> Image.Image:
    """Centre the image on a white square, FRAME_SCALE times as wide as its longer side.

    An image processor that stretches its input to a square then keeps the shapes of letters.
    """
    size = framed_size(image.size)
    scale = MAX_FRAME_SIDE / (FRAME_SCALE * max(image.size))
    if scale < 1:
        image = scale_image(image, scale, Image.Resampling.LANCZOS)
    return _centre_on_white(image, size)


def framed_size(size: Size) -> Size:
    """Return the size that `frame` gives an image of this size."""
    side = min(int(FRAME_SCALE * max(size)), MAX_FRAME_SIDE)
    return side, side


def zoomed_size(size: Size) -> Size:
    """Return the size of a crop after zooming. One that would pass MAX_PIXELS is not enlarged."""
    width, height = size
    if width * height * ZOOM**2 > MAX_PIXELS:
        return width, height
    return width * ZOOM, height * ZOOM


def mask_random_rectangle(image: Image.Image, rng: random.Random) -> Image.Image:
    """Cover MASK_AREA of the image with a black rectangle of random position and aspect ratio."""
    area = image.width * image.height * MASK_AREA
    aspect_ratio = rng.uniform(0.5, 2.0)
    # If the random aspect ratio does not fit a thin image, change the ratio and keep the area.
    wanted_width = max(math.sqrt(area * aspect_ratio), area / image.height)
    width = min(max(round(wanted_width), 1), image.width)
    height = min(max(round(area / width), 1), image.height)
    left = rng.randint(0, image.width - width)
    top = rng.randint(0, image.height - height)
    masked = image.copy()
    masked.paste((0, 0, 0), (left, top, left + width, top + height))
    return masked


def pixelate(image: Image.Image) -> Image.Image:
    """Shrink each side by PIXELATE_SCALE and enlarge it again, which keeps the size and loses detail."""
    small = scale_image(image, PIXELATE_SCALE, Image.Resampling.BILINEAR)
    return small.resize(image.size, Image.Resampling.NEAREST)


def _centre_on_white(image: Image.Image, size: Size) -> Image.Image:
    width, height = size
    left = (width - image.width) // 2
    top = (height - image.height) // 2
    canvas = Image.new("RGB", size, "white")
    canvas.paste(image, (left, top))
    return canvas
