"""The pages of a PDF as images, and their text layers."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pypdfium2
from PIL import Image

from megatron_opdv.data.types import TextLine
from megatron_opdv.errors import RowError

DPI = 150
MAX_SIDE = 4096  # pixels; a larger page is drawn at a lower resolution
MAX_PAGES = 100_000

_MAX_LINES = 2000  # of a page
_POINTS_PER_INCH = 72
_LOCK = threading.Lock()  # PDFium may be called by one thread at a time


def page_count(path: Path) -> int:
    """Return a PDF's number of pages, or raise a RowError if it is unreadable or has too many."""
    with _opened(path) as document:
        if len(document) > MAX_PAGES:
            raise RowError(f"{path} has more than {MAX_PAGES:,} pages; split it")
        return len(document)


def render_page(path: Path, number: int) -> Image.Image:
    """Draw a page in RGB as a viewer shows it, with filled-in forms. Pages count from 1."""
    with _opened(path) as document:
        document.init_forms()
        page = document[number - 1]
        bitmap = page.render(scale=_scale(page))
        image = bitmap.to_pil().convert("RGB")
        bitmap.close()
        return image


def text_lines(path: Path, number: int) -> list[TextLine]:
    """Return the runs of text in a page's text layer, with their boxes in pixels of `render_page`'s image."""
    with _opened(path) as document:
        page = document[number - 1]
        width, height = (math.ceil(side * _scale(page)) for side in page.get_size())
        to_image = pypdfium2.PdfPosConv(page, (0, 0, width, height, 0))  # it follows the page's rotation
        text_page = page.get_textpage()
        lines = []
        for index in range(min(text_page.count_rects(), _MAX_LINES)):
            left, bottom, right, top = text_page.get_rect(index)
            text = " ".join(text_page.get_text_bounded(left, bottom, right, top).split())
            corners = [to_image.to_bitmap(left, top), to_image.to_bitmap(right, bottom)]
            xs, ys = zip(*corners, strict=True)
            if text:
                lines.append(TextLine(text, (min(xs), min(ys), max(xs), max(ys))))
        return lines


def _scale(page: pypdfium2.PdfPage) -> float:
    """Return the scale at which a page is drawn, in pixels per PDF point."""
    return min(DPI / _POINTS_PER_INCH, MAX_SIDE / max(page.get_size()))


@contextmanager
def _opened(path: Path) -> Iterator[pypdfium2.PdfDocument]:
    """Open a PDF while holding PDFium's lock. An error in opening or reading it becomes a RowError."""
    try:
        with _LOCK, pypdfium2.PdfDocument(path) as document:
            yield document
    except (pypdfium2.PdfiumError, OSError, ValueError) as error:
        raise RowError(f"{path} cannot be read ({error}); save it again, with no password") from None
