"""A worse copy of an image, for a student whose teacher sees the clean one (after S²VOPD)."""

import math
import random

from PIL import Image, ImageEnhance

from megatron_opdv.data.image_edits import scale_image

# Each colour jitter, with the lowest and highest factor that it is applied with.
_JITTERS = (
    (ImageEnhance.Brightness, 0.5, 1.5),
    (ImageEnhance.Contrast, 0.5, 1.8),
    (ImageEnhance.Color, 0.2, 1.8),
)
_JITTER_PROBABILITY = 0.8  # of each of the three


def degraded(image: Image.Image, rng: random.Random, processor_scale: float = 1.0) -> Image.Image:
    """Return a copy that is degraded in one of three random ways; one time in ten, `image` itself.

    Args:
        image: The clean image.
        rng: Draws the kind of degradation and its strength.
        processor_scale: The share of each side that the model's image processor keeps. Scales start from
            there: halving an image that the processor cuts to a third anyway would hide nothing.
    """
    draw = rng.random()
    if draw < 0.3:
        small = _shrink(image, processor_scale * rng.uniform(0.3, 0.6))
        return _jitter_colours(small, rng)
    if draw < 0.6:
        return _shrink_onto_black(image, rng)
    if draw < 0.9:
        return _mix_resolutions(image, rng, processor_scale)
    return image


def _shrink(image: Image.Image, scale: float) -> Image.Image:
    return scale_image(image, scale, Image.Resampling.BICUBIC)


def _jitter_colours(image: Image.Image, rng: random.Random) -> Image.Image:
    """Change the brightness, contrast and saturation at random."""
    for enhancer, low, high in _JITTERS:
        if rng.random() < _JITTER_PROBABILITY:
            image = enhancer(image).enhance(rng.uniform(low, high))
    return image


def _shrink_onto_black(image: Image.Image, rng: random.Random) -> Image.Image:
    """Shrink the image, and paste it at a random position on a black canvas of its old size."""
    small = _shrink(image, rng.uniform(0.4, 0.8))
    left = rng.randint(0, image.width - small.width)
    top = rng.randint(0, image.height - small.height)
    canvas = Image.new("RGB", image.size)
    canvas.paste(small, (left, top))
    return canvas


def _mix_resolutions(image: Image.Image, rng: random.Random, processor_scale: float) -> Image.Image:
    """Shrink the image, and lower its resolution further outside one random rectangle."""
    sharp = _shrink(image, processor_scale * rng.uniform(0.4, 0.6))
    coarse = _shrink(image, processor_scale * rng.uniform(0.2, 0.35))
    canvas = coarse.resize(sharp.size, Image.Resampling.BICUBIC)

    side_share = math.sqrt(rng.uniform(0.15, 0.35))  # the rectangle covers 15% to 35% of the area
    width = round(sharp.width * side_share)
    height = round(sharp.height * side_share)
    left = rng.randint(0, sharp.width - width)
    top = rng.randint(0, sharp.height - height)
    sharp_rectangle = sharp.crop((left, top, left + width, top + height))
    canvas.paste(sharp_rectangle, (left, top))
    return canvas
