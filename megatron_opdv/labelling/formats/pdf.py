"""The pages of a PDF as images."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pypdfium2
from PIL import Image

from megatron_opdv.errors import RowError

DPI = 150
MAX_SIDE = 4096  # pixels; a larger page is drawn at a lower resolution
MAX_PAGES = 100_000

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
        scale = min(DPI / _POINTS_PER_INCH, MAX_SIDE / max(page.get_size()))
        bitmap = page.render(scale=scale)
        image = bitmap.to_pil().convert("RGB")
        bitmap.close()
        return image


@contextmanager
def _opened(path: Path) -> Iterator[pypdfium2.PdfDocument]:
    """Open a PDF while holding PDFium's lock. An error in opening or reading it becomes a RowError."""
    try:
        with _LOCK, pypdfium2.PdfDocument(path) as document:
            yield document
    except (pypdfium2.PdfiumError, OSError, ValueError) as error:
        raise RowError(f"{path} cannot be read ({error}); save it again, with no password") from None
