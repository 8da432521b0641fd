"""The check of a row that training and `opdv data check` share, and a way to run it on many rows.

A view is the text and images that a model is shown. The student sees the row as it is, and the teacher sees
the "positive view", such as a crop (`zoom`) or the whole image at a higher resolution (`sharp`). A prompt's
"shape" is its text length and image sizes, from which its tokens are counted without decoding an image.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

from tqdm import tqdm

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.boxes import Size, usable_size
from megatron_opdv.data.images import image_size
from megatron_opdv.data.prompts import PromptBuilder, PromptShape
from megatron_opdv.data.types import Row, RowSource, View
from megatron_opdv.data.views import CROP_VIEWS, NO_ANSWER, NO_ZOOM, SHARP_VIEWS, positive_sizes, view_for_row
from megatron_opdv.errors import RowError, UserError, as_row_error

THREADS = 16  # more than the cores, because they mostly wait for the file system


class CheckedRow(NamedTuple):
    """What the check measured of a good row.

    Attributes:
        row_index: The row's index in its data set.
        sizes: The width and height of each of its images.
        length: The tokens of the student's prompt; 0 if lengths are not checked.
        shape: The text length and image sizes of the student's prompt; None if lengths are not checked.
        teacher_shape: The shape of the positive view's prompt, where the row's fields determine it.
        positive_view: The name of the row's positive view; None if it has no image, or the method takes none.
    """

    row_index: int
    sizes: list[Size]
    length: int
    shape: PromptShape | None = None
    teacher_shape: PromptShape | None = None
    positive_view: str | None = None


@dataclass(frozen=True, slots=True)
class Fault:
    """Why a row cannot be used."""

    index: int  # of the row in its data set
    message: str  # starts with the file and line


@dataclass(frozen=True)
class RowCheck:
    """What a run needs of a row, checked from its fields and image headers, with no pixel decoded.

    Attributes:
        positive_view: The value of --positive-view; None if the method does not use it.
        needs_answer: Whether a row with no answer is bad.
        trains_on_answer: Whether the answer is tokenised and trained on, and so must be fit for that.
        prompts: The student's prompt builder. If None, lengths are not checked.
        teacher_prompts: The teachers' prompt builder. If None, the student's is used.
        max_prompt_length: The most tokens that a student's or teacher's prompt may have.
    """

    positive_view: str | None = None
    needs_answer: bool = False
    trains_on_answer: bool = False
    prompts: PromptBuilder | None = None
    teacher_prompts: PromptBuilder | None = None
    max_prompt_length: int = Settings.max_prompt_length

    def __call__(self, row: Row) -> CheckedRow:
        """Check one row's images, answer and prompt lengths, and return its image sizes and prompt shapes.

        Raises:
            RowError: If the row is bad.
        """
        sizes = [image_size(source, row.where) for source in row.images]
        for source in row.negative_images:
            image_size(source, row.where)  # raises if the file is missing or is no image
        view_name = self._view_name(row)
        # Empty if there is no positive view, or it is a plug-in's, whose sizes cannot be predicted.
        teacher_sizes = positive_sizes(view_name, row, sizes)
        if self.needs_answer and row.answer is None:
            raise RowError(f"{row.where}: {NO_ANSWER}")
        if not self.prompts:
            return CheckedRow(row.index, sizes, length=0, positive_view=view_name)

        teacher_shape = None
        with as_row_error(row.where):
            shape = self.prompts.shape(row.view(), [usable_size(size) for size in sizes])
            length = self.prompts.scaled_length(shape)
            self.require_length(length)
            if teacher_sizes:
                # The teacher's view may have more images, and so needs more <image> marks.
                extra_images = len(teacher_sizes) - len(sizes)
                teacher_view = row.view().with_marks(1 + extra_images, first_only=True)
                teacher_view = replace(teacher_view, sharp=view_name in SHARP_VIEWS)
                teacher_prompts = self.teacher_prompts or self.prompts
                teacher_shape = teacher_prompts.shape(teacher_view, teacher_sizes)
                self.require_length(teacher_prompts.scaled_length(teacher_shape), teacher=True)
            if self.trains_on_answer:
                self.prompts.check_answer(row.answer or "")
        return CheckedRow(row.index, sizes, length, shape, teacher_shape, view_name)

    def scales_images(self, checked: CheckedRow) -> bool:
        """Return whether an image of this row is scaled down to fit, for the student or for the teacher."""
        if not self.prompts or not checked.shape:
            return False
        teacher_prompts = self.teacher_prompts or self.prompts
        if checked.teacher_shape and teacher_prompts.pixel_limit(checked.teacher_shape):
            return True
        return self.prompts.pixel_limit(checked.shape) is not None

    def view_lengths(self, views: Sequence[View]) -> list[int]:
        """Return each view's prompt tokens, or nothing if lengths are not checked.

        Args:
            views: The student's view, then each teacher's.
        """
        if not self.prompts:
            return []
        teacher_prompts = self.teacher_prompts or self.prompts
        lengths = [self.prompts.length(views[0])]
        lengths += [teacher_prompts.length(view) for view in views[1:]]
        return lengths

    def require_length(self, length: int, teacher: bool = False) -> None:
        """Raise UserError if the student's prompt, or a `teacher`'s, of `length` tokens is too long."""
        if length <= self.max_prompt_length:
            return
        if teacher:
            subject = "its teacher's prompt"
            prompts = self.teacher_prompts or self.prompts
            fix = "lower --teacher-max-pixels"
        else:
            subject = "its prompt"
            prompts = self.prompts
            fix = "lower --max-pixels"
        if prompts and prompts.target_length:  # the images were already scaled down to fit
            fix = "shorten its text or give it fewer images, as smaller images are not enough"
        raise UserError(
            f"{subject} has {length} tokens, above --max-prompt-length {self.max_prompt_length}; "
            f"raise that, or {fix}"
        )

    def _view_name(self, row: Row) -> str | None:
        """Return the name of the row's positive view, if any. Raises RowError if the row cannot take it."""
        if not row.images or not self.positive_view:
            return None
        if self.positive_view in CROP_VIEWS and not row.has_crop:
            raise RowError(f"{row.where}: {NO_ZOOM}")
        return view_for_row(self.positive_view, row)


def scale_to_fit(
    settings: Settings, prompts: PromptBuilder, teacher_prompts: PromptBuilder, target_length: int | None
) -> None:
    """Have both builders scale images down to prompts of `target_length`, unless the user gave a pixel limit.

    --max-pixels turns scaling off for both, and --teacher-max-pixels for the teachers. This also sets the
    resolution of sharp views, which are scaled to fit unless --teacher-max-pixels is given.
    """
    if settings.max_pixels is None:
        prompts.scale_to(target_length)
        if settings.teacher_max_pixels is None:
            teacher_prompts.scale_to(target_length)

    sharp_length = None
    if settings.teacher_max_pixels is None:
        sharp_length = prompts.target_length or settings.max_prompt_length
    teacher_prompts.sharpen(prompts, settings.teacher_max_pixels, sharp_length)


def check_rows(rows: RowSource, *, needs_zoom: bool, needs_answer: bool) -> list[Fault]:
    """Check every row with no model, and return the faults in row order.

    Args:
        rows: The rows to check.
        needs_zoom: Whether a row with an image must have a box or `teacher_images`.
        needs_answer: Whether each row must have an answer.
    """
    check = RowCheck(positive_view="zoom" if needs_zoom else None, needs_answer=needs_answer)
    results = map_rows(check, rows, THREADS, batch=32)
    return [result for result in results if isinstance(result, Fault)]


def map_rows[T](
    function: Callable[[Row], T],
    rows: RowSource,
    threads: int,
    batch: int = 1,
    only: Sequence[int] | None = None,
    quiet: bool = False,
) -> Iterator[T | Fault]:
    """Apply `function` to rows in a pool of threads, with only a few batches in flight.

    Args:
        function: Called with each parsed row.
        rows: All rows.
        threads: The size of the pool.
        batch: How many rows a thread takes at a time.
        only: The indices of the rows to visit; all of them if None.
        quiet: Show no progress bar.

    Yields:
        For each row, in order, the function's result; or a Fault if parsing or the function raised RowError.
    """

    def apply_to_batch(batch_indices: Sequence[int]) -> list[T | Fault]:
        results: list[T | Fault] = []
        for index in batch_indices:
            try:
                results.append(function(rows[index]))
            except RowError as error:
                results.append(Fault(index, str(error)))
        return results

    def wait_for_oldest_batch() -> list[T | Fault]:
        results = pending.popleft().result()
        progress.update(len(results))
        return results

    indices = range(len(rows)) if only is None else only
    disable = True if quiet else None  # with None, tqdm shows the bar on a terminal only
    progress = tqdm(total=len(indices), desc="checking", unit="row", delay=2, leave=False, disable=disable)
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[list[T | Fault]]] = deque()
    try:
        for start in range(0, len(indices), batch):
            pending.append(pool.submit(apply_to_batch, indices[start : start + batch]))
            # Enough batches to keep the threads busy, and few enough to bound the results in memory.
            if len(pending) > 2 * threads:
                yield from wait_for_oldest_batch()
        while pending:
            yield from wait_for_oldest_batch()
    finally:
        pool.shutdown(cancel_futures=True)
        progress.close()
