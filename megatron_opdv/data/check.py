"""Find every bad row before it costs a run anything."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from tqdm import tqdm

from megatron_opdv.data.boxes import Size, crop_box
from megatron_opdv.data.images import image_size
from megatron_opdv.data.readers import Rows
from megatron_opdv.data.types import Row
from megatron_opdv.data.views import NO_ANSWER, NO_ZOOM
from megatron_opdv.errors import RowError

_THREADS = 16  # they mostly wait for the file system


@dataclass(frozen=True, slots=True)
class Fault:
    index: int
    message: str  # starts with the file and line


def check_rows(rows: Rows, *, needs_zoom: bool, needs_answer: bool) -> list[Fault]:
    """The cheap check: fields, image headers and boxes, with no pixel decoded. One fault a bad row."""

    def check(row: Row) -> None:
        check_row(row, needs_zoom=needs_zoom, needs_answer=needs_answer)

    return [result for result in map_rows(check, rows, _THREADS, batch=32) if result is not None]


def check_row(row: Row, *, needs_zoom: bool, needs_answer: bool) -> list[Size]:
    """Raise RowError if the row is bad; else give the sizes of its images."""
    sizes = [image_size(source, row.where) for source in row.images]
    for source in row.negative_images + (row.teacher_images if needs_zoom else ()):
        image_size(source, row.where)
    if needs_zoom and row.images and not row.teacher_images:
        if row.bbox is None:
            raise RowError(f"{row.where}: {NO_ZOOM}")
        crop_box(row.bbox, sizes[0], row.where)
    if needs_answer and row.answer is None:
        raise RowError(f"{row.where}: {NO_ANSWER}")
    return sizes


def map_rows[T](
    function: Callable[[Row], T], rows: Rows, threads: int, batch: int = 1
) -> Iterator[T | Fault]:
    """Apply `function` to each row in threads, in order, with only a few batches in flight."""

    def apply(index: int) -> T | Fault:
        try:
            return function(rows[index])
        except RowError as error:
            return Fault(index, str(error))

    def finish() -> list[T | Fault]:
        results = pending.popleft().result()
        progress.update(len(results))
        return results

    indices = range(len(rows))
    progress = tqdm(total=len(indices), desc="checking", unit="row", delay=2, leave=False, disable=None)
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[list[T | Fault]]] = deque()
    try:
        for start in range(0, len(indices), batch):
            pending.append(pool.submit(list, map(apply, indices[start : start + batch])))
            if len(pending) > 2 * threads:
                yield from finish()
        while pending:
            yield from finish()
    finally:
        pool.shutdown(cancel_futures=True)
        progress.close()
