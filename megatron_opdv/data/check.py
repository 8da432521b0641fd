"""The check of a row that training and `opdv data check` share, and a way to run it on many rows."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from tqdm import tqdm

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.boxes import Size, usable_size
from megatron_opdv.data.images import image_size
from megatron_opdv.data.prompts import PromptBuilder, PromptShape
from megatron_opdv.data.types import Row, RowSource, View
from megatron_opdv.data.views import NO_ANSWER, NO_ZOOM, positive_sizes
from megatron_opdv.errors import RowError, UserError, blaming

THREADS = 16  # more than the cores, because they mostly wait for the file system


class CheckedRow(NamedTuple):
    row_index: int
    sizes: list[Size]  # of its images
    length: int  # of the student's prompt
    shape: PromptShape | None = None  # None if lengths are not checked
    teacher_shape: PromptShape | None = None  # of the positive view, where the row's fields give it


@dataclass(frozen=True, slots=True)
class Fault:
    index: int
    message: str  # starts with the file and line


@dataclass(frozen=True)
class RowCheck:
    """What a run needs of a row, checked from its fields and image headers, with no pixel decoded."""

    positive_view: str | None = None  # None if the method does not use --positive-view
    needs_answer: bool = False
    trains_on_answer: bool = False
    prompts: PromptBuilder | None = None  # if None, lengths are not checked
    teacher_prompts: PromptBuilder | None = None
    max_prompt_length: int = Settings.max_prompt_length

    def __call__(self, row: Row) -> CheckedRow:
        """Raise RowError if the row is bad."""
        sizes = [image_size(source, row.where) for source in row.images]
        for source in row.negative_images:
            image_size(source, row.where)
        if self.positive_view == "zoom" and row.images and not row.teacher_images and row.bbox is None:
            raise RowError(f"{row.where}: {NO_ZOOM}")
        seen = positive_sizes(self.positive_view, row, sizes) if row.images else []
        if self.needs_answer and row.answer is None:
            raise RowError(f"{row.where}: {NO_ANSWER}")
        if not self.prompts:
            return CheckedRow(row.index, sizes, 0)
        teacher_shape = None
        with blaming(row.where):
            shape = self.prompts.shape(row.view(), [usable_size(size) for size in sizes])
            length = self.prompts.scaled_length(shape)
            self.require_length(length)
            if seen:  # the teacher's view may have more images, and so more marks
                view = row.view().with_marks(1 + len(seen) - len(sizes), first_only=True)
                teacher_prompts = self.teacher_prompts or self.prompts
                teacher_shape = teacher_prompts.shape(view, seen)
                self.require_length(teacher_prompts.scaled_length(teacher_shape), teacher=True)
            if self.trains_on_answer:
                self.prompts.check_answer(row.answer or "")
        return CheckedRow(row.index, sizes, length, shape, teacher_shape)

    def scales_images(self, checked: CheckedRow) -> bool:
        """Whether an image of this row is scaled down to fit, for the student or for the teacher."""
        if not self.prompts or not checked.shape:
            return False
        if checked.teacher_shape and (self.teacher_prompts or self.prompts).pixel_limit(
            checked.teacher_shape
        ):
            return True
        return self.prompts.pixel_limit(checked.shape) is not None

    def view_lengths(self, views: Sequence[View]) -> list[int]:
        """The prompt tokens of the student's view, which is first, and of each teacher's."""
        if not self.prompts:
            return []
        return [self.prompts.length(views[0]), *map((self.teacher_prompts or self.prompts).length, views[1:])]

    def require_length(self, length: int, teacher: bool = False) -> None:
        if length <= self.max_prompt_length:
            return
        whose = "teacher's " if teacher else ""
        builder = self.teacher_prompts if teacher and self.teacher_prompts else self.prompts
        if builder and builder.target_length:
            fix = "shorten its text or give it fewer images, as smaller images are not enough"
        else:
            fix = "lower --teacher-max-pixels" if teacher else "lower --max-pixels"
        raise UserError(
            f"its {whose}prompt has {length} tokens, above --max-prompt-length {self.max_prompt_length}; "
            f"raise that, or {fix}"
        )


def scale_to_fit(
    settings: Settings, prompts: PromptBuilder, teacher_prompts: PromptBuilder, target_length: int | None
) -> None:
    """Have both builders scale images to prompts of `target_length`, unless the user gave a pixel limit."""
    if settings.max_pixels is not None:
        return
    prompts.scale_to(target_length)
    if settings.teacher_max_pixels is None:
        teacher_prompts.scale_to(target_length)


def check_rows(rows: RowSource, *, needs_zoom: bool, needs_answer: bool) -> list[Fault]:
    check = RowCheck("zoom" if needs_zoom else None, needs_answer)
    return [result for result in map_rows(check, rows, THREADS, batch=32) if isinstance(result, Fault)]


def map_rows[T](
    function: Callable[[Row], T],
    rows: RowSource,
    threads: int,
    batch: int = 1,
    only: Sequence[int] | None = None,
    quiet: bool = False,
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

    indices = range(len(rows)) if only is None else only
    progress = tqdm(
        total=len(indices), desc="checking", unit="row", delay=2, leave=False, disable=quiet or None
    )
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
