"""A worse copy of an image, for a student whose teacher sees the clean one (after S²VOPD)."""

import math
import random

from PIL import Image, ImageEnhance

_JITTER = (
    (ImageEnhance.Brightness, 0.5, 1.5),
    (ImageEnhance.Contrast, 0.5, 1.8),
    (ImageEnhance.Color, 0.2, 1.8),
)
_JITTER_CHANCE = 0.8  # of each of the three


def degraded(image: Image.Image, rng: random.Random, seen: float = 1.0) -> Image.Image:
    """One time in ten, `image` itself.

    `seen` is the share of each side that the model's processor keeps. Scales start from there: halving an
    image that the processor cuts to a third anyway would hide nothing from the student.
    """
    kind = rng.random()
    if kind < 0.3:
        return _jittered(_scaled(image, seen * rng.uniform(0.3, 0.6)), rng)
    if kind < 0.6:
        return _on_black(image, rng)
    if kind < 0.9:
        return _mixed_resolution(image, rng, seen)
    return image


def _scaled(image: Image.Image, scale: float) -> Image.Image:
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def _jittered(image: Image.Image, rng: random.Random) -> Image.Image:
    for enhancer, low, high in _JITTER:
        if rng.random() < _JITTER_CHANCE:
            image = enhancer(image).enhance(rng.uniform(low, high))
    return image


def _on_black(image: Image.Image, rng: random.Random) -> Image.Image:
    small, canvas = _scaled(image, rng.uniform(0.4, 0.8)), Image.new("RGB", image.size)
    canvas.paste(
        small, (rng.randint(0, image.width - small.width), rng.randint(0, image.height - small.height))
    )
    return canvas


def _mixed_resolution(image: Image.Image, rng: random.Random, seen: float) -> Image.Image:
    sharp = _scaled(image, seen * rng.uniform(0.4, 0.6))
    canvas = _scaled(image, seen * rng.uniform(0.2, 0.35)).resize(sharp.size, Image.Resampling.BICUBIC)
    share = math.sqrt(rng.uniform(0.15, 0.35))  # of each side
    width, height = (round(side * share) for side in sharp.size)
    left, top = rng.randint(0, sharp.width - width), rng.randint(0, sharp.height - height)
    canvas.paste(sharp.crop((left, top, left + width, top + height)), (left, top))
    return canvas
