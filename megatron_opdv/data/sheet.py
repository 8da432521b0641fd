"""A contact sheet: a few rows' views side by side, to see at a glance that the boxes are right."""

import shutil
import subprocess
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageChops, ImageDraw, ImageFont, ImageStat

from megatron_opdv.data.survey import ROLES, ViewBuilder
from megatron_opdv.data.types import Box, RowSource

_CELL, _GAP, _CAPTION = 240, 8, 40
_COLUMNS, _MOST_ROWS = 2, 12
_WIDTH, _HEIGHT = 3 * (_CELL + _GAP) + 2 * _GAP, _CELL + _CAPTION + 2 * _GAP
_BORDER = 5  # around each picture, and the farthest that the green line stands off its box
_REDNESS_NOISE = 4  # of a line's mean, from 0 to 255


def contact_sheet(
    rows: RowSource, indices: Sequence[int], build: ViewBuilder, boxes: bool = True
) -> Image.Image:
    """Draw up to a dozen of `indices`, evenly spread, with each view's first image."""
    count = min(len(indices), _MOST_ROWS)
    sheet = Image.new("RGB", (_WIDTH * min(count, _COLUMNS), _HEIGHT * -(-count // _COLUMNS)), "white")
    font = ImageFont.load_default(13)
    for place in range(count):
        row = rows[indices[place * len(indices) // count]]
        card = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
        draw = ImageDraw.Draw(card)
        caption, its_font = _legible(f"row {row.index}: {' '.join(row.problem[:400].split())[:100]}", font)
        draw.text((_GAP, _GAP), caption, "black", its_font)
        for column, (role, view) in enumerate(zip(ROLES, build(row), strict=False)):
            left, top = _GAP + column * (_CELL + _GAP), _GAP + _CAPTION
            size = " + ".join(f"{image.width} x {image.height}" for image in view.images[:2])
            draw.text((left, top - 20), f"{role}, {size or 'no image'}", "dimgray", font)
            if view.images:
                shown = row.boxes if len(row.images) == 1 else row.boxes[:1]
                outlined = boxes and role == "student" and not row.teacher_images
                card.paste(_cell(view.images[0], shown if outlined else ()), (left, top))
        sheet.paste(card, (place % _COLUMNS * _WIDTH, place // _COLUMNS * _HEIGHT))
    return sheet


def _cell(image: Image.Image, boxes: Sequence[Box]) -> Image.Image:
    """Return a small picture of the image on a grey square, with the boxes outlined."""
    side = _CELL - 2 * _BORDER
    scale = side / max(image.size)
    small = image.resize((max(round(scale * image.width), 1), max(round(scale * image.height), 1)))
    left = (_CELL - small.width) // 2
    top = (_CELL - small.height) // 2
    cell = Image.new("RGB", (_CELL, _CELL), "gainsboro")
    cell.paste(small, (left, top))
    for box in boxes:
        x1, x2 = sorted(left + min(max(round(scale * x), 0), small.width) for x in box[0::2])
        y1, y2 = sorted(top + min(max(round(scale * y), 0), small.height) for y in box[1::2])
        _outline(cell, (x1, y1, x2 - 1, y2 - 1))
    return cell


def _outline(image: Image.Image, box: Box) -> None:
    """Draw a green line around the box. Many images have a red one there, so it steps out to clear that."""
    red, green, blue = image.split()
    redness = ImageChops.subtract(red, ImageChops.lighter(green, blue))
    x1, y1, x2, y2 = box
    lines = []
    for offset in range(1, _BORDER + 1):
        line = Image.new("1", image.size)
        ImageDraw.Draw(line).rectangle((x1 - offset, y1 - offset, x2 + offset, y2 + offset), outline=1)
        lines.append((ImageStat.Stat(redness, line).mean[0], line))
    least = min(covered for covered, _ in lines)
    nearest = next(line for covered, line in lines if covered <= least + _REDNESS_NOISE)
    image.paste("lime", mask=nearest)


def _legible(text: str, font: Any) -> tuple[str, Any]:
    """The text with a font that has its characters. Pillow's own has little more than ASCII."""
    if text.isascii():
        return text, font
    wanted = " ".join(f"{ord(letter):x}" for letter in set(text) if letter.isalnum())
    if shutil.which("fc-list"):
        query = ["fc-list", "--format=%{file}\\n", f":charset={wanted}:scalable=true"]
        if files := subprocess.run(query, capture_output=True, text=True).stdout.splitlines():
            return text, ImageFont.truetype(min(files), 13)
    return f"{text.partition(':')[0]}: (no installed font has this question's characters)", font
