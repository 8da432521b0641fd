"""A contact sheet: a few rows' three views side by side, to see at a glance that the boxes are right."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

from megatron_opdv.data.readers import Rows
from megatron_opdv.data.survey import ROLES, ViewChoice

_CELL, _GAP, _CAPTION = 240, 8, 40
_COLUMNS, _MOST_ROWS = 2, 12
_WIDTH, _HEIGHT = 3 * (_CELL + _GAP) + 2 * _GAP, _CELL + _CAPTION + 2 * _GAP


def contact_sheet(rows: Rows, indices: Sequence[int], choice: ViewChoice) -> Image.Image:
    """Draw up to a dozen of `indices`, evenly spread, with each view's first image."""
    count = min(len(indices), _MOST_ROWS)
    sheet = Image.new("RGB", (_WIDTH * min(count, _COLUMNS), _HEIGHT * -(-count // _COLUMNS)), "white")
    font = ImageFont.load_default(13)
    for place in range(count):
        row = rows[indices[place * len(indices) // count]]
        card = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
        draw = ImageDraw.Draw(card)
        draw.text(
            (_GAP, _GAP), f"row {row.index}: {' '.join(row.problem[:400].split())[:100]}", "black", font
        )
        for column, (role, view) in enumerate(zip(ROLES, choice.build(row), strict=True)):
            left, top = _GAP + column * (_CELL + _GAP), _GAP + _CAPTION
            size = " + ".join(f"{image.width} x {image.height}" for image in view.images[:2])
            draw.text((left, top - 20), f"{role}, {size or 'no image'}", "dimgray", font)
            if view.images:
                card.paste(ImageOps.pad(view.images[0], (_CELL, _CELL), color="gainsboro"), (left, top))
        sheet.paste(card, (place % _COLUMNS * _WIDTH, place // _COLUMNS * _HEIGHT))
    return sheet
