"""Brings images with more than 8 bits a channel to 8, by the depth that their values really use."""

import re

import numpy as np
from PIL import Image, ImageFile

# Cameras and scanners store values of these depths in 16-bit files, with no mark of which.
_SENSOR_BITS = (8, 10, 12, 14, 16)
_DEEP_COLOUR = re.compile(r"(RGBA?);16([BLN])")
_LARGEST_14_BIT_HIGH_BYTE = 63


def grey_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale an integer or float grey image. Pillow's own conversion would clip it to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    levels = values - min(float(values.min()), 0)  # signed scans, such as CT, start below zero
    if image.mode == "F" and levels.max() <= 1:
        levels *= 255
    grey = Image.fromarray(_scaled(levels))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def low_byte_tiles(file: ImageFile.ImageFile) -> list:
    """Tiles that decode the low bytes of a 16-bit colour file; empty for any other file.

    Pillow keeps only the high byte of such a file's values. With the byte order reversed, it
    keeps the low one. Call this before the file is decoded.
    """
    tiles = []
    for tile in file.tile:
        arguments = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        match = _DEEP_COLOUR.fullmatch(str(arguments[0])) if arguments else None
        if not match:
            return []
        reversed_order = "L" if match[2] == "B" else "B"
        tiles.append(tile._replace(args=(f"{match[1]};16{reversed_order}", *arguments[1:])))
    return tiles


def lacks_high_bits(high: Image.Image) -> bool:
    """Whether the high bytes of a 16-bit colour image show that it uses 14 bits or fewer."""
    return bool(np.asarray(high)[..., :3].max() <= _LARGEST_14_BIT_HIGH_BYTE)


def colour_to_8_bits(high: Image.Image, low: Image.Image) -> Image.Image:
    """Scale a colour image that is given as its high and low bytes. Alpha keeps its high byte."""
    pixels = np.array(high)
    values = pixels[..., :3].astype(np.float32) * 256 + np.asarray(low)[..., :3]
    pixels[..., :3] = _scaled(values)
    image = Image.fromarray(pixels)
    image.info = high.info
    return image


def _scaled(values: np.ndarray) -> np.ndarray:
    """White is the top of the smallest depth that holds every value."""
    brightest = float(values.max())
    white = next((2**bits - 1 for bits in _SENSOR_BITS if brightest < 2**bits), brightest)
    return (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
