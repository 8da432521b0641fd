"""A contact sheet: a few rows' views side by side, to see at a glance that the boxes are right.

A view is the text and images that a model is shown. A row has up to three: the student's, the positive
teacher's (such as a crop) and the negative teacher's (a degraded copy).
"""

import math
import shutil
import subprocess
from collections.abc import Sequence

from PIL import Image, ImageChops, ImageDraw, ImageFont, ImageStat

from megatron_opdv.data.image_edits import scale_image
from megatron_opdv.data.survey import ROLES, ViewBuilder
from megatron_opdv.data.types import Box, Row, RowSource, View

# The sheet is a grid of cards, one for each row. A card has a caption, and a square cell for each view.
_MAX_CARDS = 12
_COLUMNS = 2
_CELL_SIDE = 240  # pixels, as are the sizes below
_GAP = 8
_CAPTION_HEIGHT = 40
_CARD_WIDTH = len(ROLES) * (_CELL_SIDE + _GAP) + 2 * _GAP
_CARD_HEIGHT = _CELL_SIDE + _CAPTION_HEIGHT + 2 * _GAP
_FONT_SIZE = 13
_BORDER = 5  # around each picture, and the farthest that the green line stands off its box
_REDNESS_NOISE = 4  # lines whose mean redness (0 to 255) differs by no more than this count as equal

type Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def contact_sheet(rows: RowSource, indices: Sequence[int], build: ViewBuilder) -> Image.Image:
    """Draw a sample of the rows, each with the first image of each of its views.

    Args:
        rows: All rows.
        indices: The rows to choose from. Up to a dozen are drawn, evenly spread.
        build: Builds a row's views.
    """
    count = min(len(indices), _MAX_CARDS)
    width = _CARD_WIDTH * min(count, _COLUMNS)
    height = _CARD_HEIGHT * math.ceil(count / _COLUMNS)
    sheet = Image.new("RGB", (width, height), "white")
    font = ImageFont.load_default(_FONT_SIZE)
    for position in range(count):
        row = rows[indices[position * len(indices) // count]]
        card = _draw_card(row, build(row), font)
        grid_row, grid_column = divmod(position, _COLUMNS)
        sheet.paste(card, (grid_column * _CARD_WIDTH, grid_row * _CARD_HEIGHT))
    return sheet


def _draw_card(row: Row, views: list[View], font: Font) -> Image.Image:
    """Draw one row: the start of its question, and under it a labelled cell for each view."""
    card = Image.new("RGB", (_CARD_WIDTH, _CARD_HEIGHT), "white")
    draw = ImageDraw.Draw(card)
    question = " ".join(row.problem[:400].split())
    caption, caption_font = _legible(f"row {row.index}: {question[:100]}", font)
    draw.text((_GAP, _GAP), caption, "black", caption_font)

    student_boxes: Sequence[Box] = ()
    if not row.teacher_images:
        # With several images, only the first box lies on the one that is drawn.
        student_boxes = row.boxes if len(row.images) == 1 else row.boxes[:1]

    top = _GAP + _CAPTION_HEIGHT
    for column, (role, view) in enumerate(zip(ROLES, views, strict=False)):
        left = _GAP + column * (_CELL_SIDE + _GAP)
        images = view.images if view.shows_images else ()
        sizes = " + ".join(f"{image.width} x {image.height}" for image in images[:2])
        label_top = top - 20  # the second of the caption's two lines
        draw.text((left, label_top), f"{role}, {sizes or 'no image'}", "dimgray", font)
        if images:
            boxes = student_boxes if role == "student" else ()
            card.paste(_draw_cell(images[0], boxes), (left, top))
    return card


def _draw_cell(image: Image.Image, boxes: Sequence[Box]) -> Image.Image:
    """Return a small picture of the image on a grey square, with the boxes outlined."""
    scale = (_CELL_SIDE - 2 * _BORDER) / max(image.size)
    small = scale_image(image, scale, Image.Resampling.BICUBIC)
    left = (_CELL_SIDE - small.width) // 2
    top = (_CELL_SIDE - small.height) // 2
    cell = Image.new("RGB", (_CELL_SIDE, _CELL_SIDE), "gainsboro")
    cell.paste(small, (left, top))

    def scaled(coordinate: float, limit: int) -> int:
        return min(max(round(scale * coordinate), 0), limit)

    for box in boxes:
        x1, x2 = sorted(left + scaled(x, small.width) for x in box[0::2])
        y1, y2 = sorted(top + scaled(y, small.height) for y in box[1::2])
        _outline(cell, (x1, y1, x2 - 1, y2 - 1))
    return cell


def _outline(image: Image.Image, box: Box) -> None:
    """Draw a green line around the box, in place.

    Many images already have a red line there, so the nearest offset that covers the least red is used.
    """
    red, green, blue = image.split()
    redness = ImageChops.subtract(red, ImageChops.lighter(green, blue))
    x1, y1, x2, y2 = box
    candidates = []  # each line's mean redness and its mask, the nearest first
    for offset in range(1, _BORDER + 1):
        line = Image.new("1", image.size)
        rectangle = (x1 - offset, y1 - offset, x2 + offset, y2 + offset)
        ImageDraw.Draw(line).rectangle(rectangle, outline=1)
        mean_redness = ImageStat.Stat(redness, line).mean[0]
        candidates.append((mean_redness, line))

    least_redness = min(mean_redness for mean_redness, _ in candidates)
    for mean_redness, line in candidates:
        if mean_redness <= least_redness + _REDNESS_NOISE:
            image.paste("lime", mask=line)
            return


def _legible(caption: str, default_font: Font) -> tuple[str, Font]:
    """Return the caption and a font that has its characters; Pillow's own has little more than ASCII.

    If no installed font has them, the caption says so in place of the question.
    """
    if caption.isascii():
        return caption, default_font
    if shutil.which("fc-list"):
        code_points = " ".join(f"{ord(letter):x}" for letter in set(caption) if letter.isalnum())
        query = ["fc-list", "--format=%{file}\\n", f":charset={code_points}:scalable=true"]
        font_files = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
        if font_files:
            return caption, ImageFont.truetype(min(font_files), _FONT_SIZE)
    row_label = caption.partition(":")[0]
    return f"{row_label}: (no installed font has this question's characters)", default_font
