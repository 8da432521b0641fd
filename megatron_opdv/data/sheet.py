"""A contact sheet: a few rows' views side by side, to see at a glance that the boxes are right."""

import shutil
import subprocess
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps

from megatron_opdv.data.survey import ROLES, Views
from megatron_opdv.data.types import Box, RowSource

_CELL, _GAP, _CAPTION = 240, 8, 40
_COLUMNS, _MOST_ROWS = 2, 12
_WIDTH, _HEIGHT = 3 * (_CELL + _GAP) + 2 * _GAP, _CELL + _CAPTION + 2 * _GAP


def contact_sheet(rows: RowSource, indices: Sequence[int], build: Views, boxes: bool = True) -> Image.Image:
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
                small = ImageOps.contain(view.images[0], (_CELL, _CELL))
                if boxes and role == "student" and not row.teacher_images:
                    for box in row.boxes if len(row.images) == 1 else row.boxes[:1]:
                        _outline(small, box, small.width / view.images[0].width)
                card.paste(ImageOps.pad(small, (_CELL, _CELL), color="gainsboro"), (left, top))
        sheet.paste(card, (place % _COLUMNS * _WIDTH, place // _COLUMNS * _HEIGHT))
    return sheet


def _outline(image: Image.Image, box: Box, scale: float) -> None:
    """The box is green because many images already have a red one drawn in."""
    (x1, x2), (y1, y2) = (sorted(scale * value for value in box[start::2]) for start in (0, 1))
    ImageDraw.Draw(image).rectangle((x1 - 1, y1 - 1, x2 + 1, y2 + 1), outline="lime", width=2)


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
