"""Has an engine answer the questions that a journal lacks."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import batched

from tqdm import tqdm

from megatron_opdv.data.boxes import usable_size
from megatron_opdv.data.images import image_size
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import Prompt, Row, View
from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.errors import OpdvError, RowError, UserError, blaming
from megatron_opdv.evaluation.output import Journal
from megatron_opdv.evaluation.questions import QuestionSet
from megatron_opdv.rollout.protocol import Engine, Request, Sampling

REQUESTS_A_CALL = 16  # for the embedded engine, which decodes them together


def build_prompt(builder: PromptBuilder, view: View, where: str, longest: int) -> Prompt:
    """Too long a prompt is never cut: it raises a RowError, so that --on-bad-row decides."""
    with blaming(where):
        if (length := builder.length(view)) > longest:
            raise UserError(
                f"its prompt has {length} tokens, and {longest} fit. "
                "Lower --max-pixels or --max-response-length."
            )
        return builder.build(view)


def longest_length(sets: Sequence[QuestionSet], builder: PromptBuilder, limit: int) -> int:
    """The longest prompt within `limit`, in tokens, from image headers. Bad rows are reported later."""
    longest = 0
    for questions in sets:
        rows = questions.read(questions.questions)
        for row in tqdm(rows, f"measuring {questions.title}", len(questions.questions), False, disable=None):
            with suppress(OpdvError):
                sizes = [usable_size(image_size(source)) for source in row.images]
                length = builder.count_tokens(row.view(), sizes)
                longest = max(longest, length if length <= limit else 0)
    return longest


def answer_all(
    questions: QuestionSet,
    journal: Journal,
    builder: PromptBuilder,
    engine: Callable[[Prompt], Engine],
    *,
    max_tokens: int,
    longest_prompt: int,
    batch_size: int,
    keep_pixels: bool = True,
    skip: Callable[[RowError], None] | None = None,
) -> None:
    """Answer greedily. `engine` is first called, with a prompt, only when there is something to answer."""
    todo = {question.row: question for question in questions.questions if question.row not in journal.records}
    if not todo:
        return

    def prepare(row: Row) -> Request:
        prompt = build_prompt(builder, original_view(Sample(row)), row.where, longest_prompt)
        # A server gets the image itself, and the processor's float pixels of one 4K image take 400 MB.
        return Request(prompt if keep_pixels else replace(prompt, pixels={}), seed=0, row=row.index)

    total = len(questions.questions)
    pool = ThreadPoolExecutor(min(batch_size, 8, os.cpu_count() or 1))
    batches = (
        [pool.submit(prepare, row) for row in rows]
        for rows in batched(questions.read(list(todo.values())), batch_size)
    )
    try:
        with tqdm(
            desc=questions.title, total=total, initial=total - len(todo), unit="row", disable=None
        ) as progress:
            # With their pixels, two batches at once would take too much memory.
            for batch in batches if keep_pixels else _one_ahead(batches):
                requests = _ready(batch, skip)
                replies = (
                    engine(requests[0].prompt).generate(requests, Sampling(1, max_tokens, 0.0))
                    if requests
                    else []
                )
                for request, (response,) in zip(requests, replies, strict=True):
                    question = todo[request.row]
                    journal.add(
                        {
                            "row": question.row,
                            "problem": question.problem,
                            "answer": question.answer,
                            "response": builder.decode(response.token_ids),
                            "response_ids": response.token_ids,
                            "truncated": response.truncated,
                        }
                    )
                progress.update(len(batch))
                del batch, requests
    finally:
        pool.shutdown(cancel_futures=True)


def _one_ahead[T](items: Iterator[T]) -> Iterator[T]:
    """Reads one item ahead, so the next batch's images are decoded while the engine answers this one."""
    current = next(items, None)
    while current is not None:
        following = next(items, None)
        yield current
        current = following


def _ready(batch: Sequence[Future[Request]], skip: Callable[[RowError], None] | None) -> list[Request]:
    requests = []
    for future in batch:
        try:
            requests.append(future.result())
        except RowError as error:
            if skip is None:
                raise RowError(
                    f"{error} (--on-bad-row skip goes on, and counts such a row as wrong)"
                ) from None
            skip(error)
    return requests
