"""The crops that the search tries on an image: grid cells, lines of text, and the model's own grounding.

"Grounding" is asking the model for the box of a region. A "text layer" is a PDF page's own lines of text with
their boxes. "Ink" is the pixels that differ from their surroundings, by which lines are found without one.
"""

import re
from collections.abc import Sequence
from itertools import groupby, product
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from megatron_opdv.data.boxes import Size
from megatron_opdv.data.types import Box, TextLine

GRIDS = (2, 3)  # cells along each side
MAX_TEXT_CROPS = 6
GROUNDING_PROMPT = "Locate the region that answers this question, and output its bbox in JSON format: {}"

_MARGIN = 0.1  # of a cell's or a box's side, added all round, so that a word on its edge stays whole
_MAX_AREA_SHARE = 0.6  # a larger crop shows little more than the image does
_INK_SIDE = 1024  # images are searched for ink at no more than this many pixels a side
_INK_CONTRAST = 32  # grey levels by which ink differs from what is around it
_MIN_INK_SHARE = 0.02  # of a row of pixels, for it to be part of a line
_MIN_LINE_PIXELS = 3
_MIN_INK_LINES = 3  # with fewer, the image is not taken for a page of text
_WORD = re.compile(r"\w+(?:[.,]\d+)*")
_FOUR_NUMBERS = re.compile(r"\[\s*(\d{1,5})\s*,\s*(\d{1,5})\s*,\s*(\d{1,5})\s*,\s*(\d{1,5})\s*\]")


class Candidate(NamedTuple):
    """A crop to try."""

    origin: str  # "grid", "text layer", "lines" or "grounding"
    box: Box  # x1, y1, x2, y2 in pixels


def grid_cells(size: Size) -> list[Candidate]:
    """Return the cells of each of GRIDS on an image of this width and height."""
    width, height = size
    candidates = []
    for cells in GRIDS:
        for row, column in product(range(cells), repeat=2):
            left = column * width / cells
            top = row * height / cells
            cell = (left, top, left + width / cells, top + height / cells)
            candidates.append(Candidate("grid", _with_margin(cell)))
    return candidates


def text_layer_crops(lines: Sequence[TextLine], question: str, response: str) -> list[Candidate]:
    """Return a crop around each of the lines that share the rarest words with a question or a response.

    A crop takes in the lines beside, above and below its own, as a label's value is often there.
    """
    words_by_line = [_words(line.text) for line in lines]
    scores = [0.0] * len(lines)
    for word in sorted(_words(f"{question} {response}")):
        holders = [index for index, words in enumerate(words_by_line) if word in words]
        for index in holders:
            # A word counts for less the more lines have it.
            scores[index] += 1 / len(holders)
    ranked = sorted(range(len(lines)), key=lambda index: -scores[index])

    candidates = []
    for index in ranked[:MAX_TEXT_CROPS]:
        if not scores[index]:
            break
        _, top, _, bottom = lines[index].box
        reach = bottom - top
        near = [line.box for line in lines if line.box[3] >= top - reach and line.box[1] <= bottom + reach]
        candidates.append(Candidate("text layer", _with_margin(_around(near))))
    return candidates


def line_bands(image: Image.Image) -> list[Candidate]:
    """Return up to MAX_TEXT_CROPS bands of whole lines, in an image of text that has no text layer.

    There are none if the image has fewer than _MIN_INK_LINES lines.
    """
    lines = _ink_lines(image)
    if len(lines) < _MIN_INK_LINES:
        return []
    candidates = []
    for indices in np.array_split(np.arange(len(lines)), min(MAX_TEXT_CROPS, len(lines))):
        band = _around([lines[index] for index in indices])
        candidates.append(Candidate("lines", _with_margin(band)))
    return candidates


def grounded_crops(response: str, size: Size, units: int) -> list[Candidate]:
    """Return the first box in a response to GROUNDING_PROMPT, whose coordinates run from 0 to `units`."""
    match = _FOUR_NUMBERS.search(response)
    if not match:
        return []
    x1, y1, x2, y2 = (int(number) / units for number in match.groups())
    width, height = size
    return [Candidate("grounding", _with_margin((x1 * width, y1 * height, x2 * width, y2 * height)))]


def usable(candidates: Sequence[Candidate], size: Size) -> list[Candidate]:
    """Clip candidates to whole pixels of the image, and drop those that are empty, too large or repeated."""
    width, height = size
    by_box: dict[Box, Candidate] = {}
    for origin, (x1, y1, x2, y2) in candidates:
        left = max(0, round(x1))
        top = max(0, round(y1))
        right = min(width, round(x2))
        bottom = min(height, round(y2))
        is_empty = right - left < 2 or bottom - top < 2
        if is_empty or (right - left) * (bottom - top) > _MAX_AREA_SHARE * width * height:
            continue
        box = (left, top, right, bottom)
        by_box.setdefault(box, Candidate(origin, box))
    return list(by_box.values())


def _ink_lines(image: Image.Image) -> list[Box]:
    """Return the box of each run of pixel rows that hold ink, from the top."""
    grey = image.convert("L")
    grey.thumbnail((_INK_SIDE, _INK_SIDE))
    # A blur gives the local background, so that light ink on a dark page is found too.
    surroundings = grey.filter(ImageFilter.BoxBlur(8))
    ink = np.asarray(ImageChops.difference(grey, surroundings)) > _INK_CONTRAST
    scale = image.height / grey.height

    lines = []
    top = 0
    for has_ink, rows in groupby(ink.mean(axis=1) > _MIN_INK_SHARE):
        bottom = top + len(list(rows))
        if has_ink and bottom - top >= _MIN_LINE_PIXELS:
            columns = np.flatnonzero(ink[top:bottom].any(axis=0)).tolist()
            lines.append((scale * columns[0], scale * top, scale * (columns[-1] + 1), scale * bottom))
        top = bottom
    return lines


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))


def _around(boxes: Sequence[Box]) -> Box:
    """Return the smallest box that holds all of these."""
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def _with_margin(box: Box) -> Box:
    """Grow a box on each side by _MARGIN of its size. `usable` clips it to the image later."""
    x1, y1, x2, y2 = box
    x_margin = _MARGIN * (x2 - x1)
    y_margin = _MARGIN * (y2 - y1)
    return x1 - x_margin, y1 - y_margin, x2 + x_margin, y2 + y_margin
