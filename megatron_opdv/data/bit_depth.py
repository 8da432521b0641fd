"""Brings images with more than 8 bits a channel to 8, by the depth that their values really use."""

import re

import numpy as np
from PIL import Image, ImageFile

# Cameras and scanners store values of these depths in 16-bit files, with no mark of which.
_SENSOR_BITS = (8, 10, 12, 14, 16)
# Pillow's raw modes for 16-bit colour. The byte order is big-endian, little-endian or native.
_DEEP_COLOUR_MODE = re.compile(r"(?P<channels>RGBA?);16(?P<byte_order>[BLN])")
_LARGEST_14_BIT_HIGH_BYTE = 63


def grey_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale an integer or float grey image to 8 bits. Pillow's own conversion would clip it to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    black = min(float(values.min()), 0)  # signed scans, such as CT, start below zero
    levels = values - black
    is_float_from_0_to_1 = image.mode == "F" and levels.max() <= 1
    if is_float_from_0_to_1:
        levels *= 255
    grey = Image.fromarray(_scale_to_8_bits(levels))
    if "transparency" in image.info:
        is_opaque = values != image.info["transparency"]
        grey.putalpha(Image.fromarray(is_opaque))
    return grey


def low_byte_tiles(file: ImageFile.ImageFile) -> list:
    """Return decoder tiles that read the low bytes of a 16-bit colour file; none for any other file.

    Pillow keeps only the high byte of such a file's values. With the byte order reversed, it
    keeps the low one. Call this before the file is decoded.
    """
    tiles = []
    for tile in file.tile:
        arguments = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if not arguments:
            return []
        mode = _DEEP_COLOUR_MODE.fullmatch(str(arguments[0]))
        if not mode:
            return []
        reversed_order = "L" if mode["byte_order"] == "B" else "B"
        reversed_mode = f"{mode['channels']};16{reversed_order}"
        tiles.append(tile._replace(args=(reversed_mode, *arguments[1:])))
    return tiles


def lacks_high_bits(high_bytes: Image.Image) -> bool:
    """Return whether the high bytes of a 16-bit colour image show that it uses 14 bits or fewer."""
    colours = np.asarray(high_bytes)[..., :3]
    return bool(colours.max() <= _LARGEST_14_BIT_HIGH_BYTE)


def colour_to_8_bits(high_bytes: Image.Image, low_bytes: Image.Image) -> Image.Image:
    """Scale a 16-bit colour image, given as its high and low bytes, to 8 bits. Alpha keeps its high byte."""
    pixels = np.array(high_bytes)
    values = pixels[..., :3].astype(np.float32) * 256 + np.asarray(low_bytes)[..., :3]
    pixels[..., :3] = _scale_to_8_bits(values)
    image = Image.fromarray(pixels)
    image.info = high_bytes.info
    return image


def _scale_to_8_bits(values: np.ndarray) -> np.ndarray:
    """Scale non-negative values to uint8, with the level that `_white_level` finds as 255."""
    scale = 255 / _white_level(float(values.max()))
    return (values * scale).round().clip(0, 255).astype(np.uint8)


def _white_level(brightest: float) -> float:
    """Return the largest value of the smallest sensor depth that holds `brightest`, or else `brightest`."""
    for bits in _SENSOR_BITS:
        if brightest < 2**bits:
            return 2**bits - 1
    return brightest
