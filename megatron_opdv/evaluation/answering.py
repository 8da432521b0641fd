"""Has an engine answer the questions that a journal lacks.

An engine generates responses: the "embedded" one in this process, or else vLLM servers. A journal is the file
of one model's responses to one question set, a line for each row, from which a command resumes.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import batched

from tqdm import tqdm

from megatron_opdv.data.boxes import usable_size
from megatron_opdv.data.images import image_size
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import Prompt, Row, View
from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.errors import RowError, UserError, as_row_error
from megatron_opdv.evaluation.output import Journal
from megatron_opdv.evaluation.questions import Question, QuestionSet, SkipRow
from megatron_opdv.rollout.protocol import Engine, Request, Sampling

EMBEDDED_BATCH_SIZE = 16  # requests in one call of the embedded engine, which decodes them together
_MAX_PROMPT_THREADS = 8


def build_prompt(builder: PromptBuilder, view: View, where: str, longest: int) -> Prompt:
    """Turn a view (a question with the images that the model sees) into token ids and pixels.

    Args:
        builder: The model's prompt builder.
        view: The text and images.
        where: The file and line of the view's row, for errors.
        longest: The most tokens that the prompt may have.

    Raises:
        RowError: If an image is bad, or the prompt is too long. It is never cut, so --on-bad-row decides.
    """
    with as_row_error(where):
        length = builder.length(view)
        if length > longest:
            raise UserError(
                f"its prompt has {length} tokens, and {longest} fit. "
                "Lower --max-pixels or --max-response-length."
            )
        return builder.build(view)


def longest_prompt_in(sets: Sequence[QuestionSet], builder: PromptBuilder, limit: int) -> int:
    """Return the tokens of the longest prompt that has at most `limit`, from the images' headers alone.

    Bad rows are passed over here, and reported when they are asked.
    """
    longest = 0
    for question_set in sets:
        rows = tqdm(
            question_set.read(question_set.questions),
            desc=f"measuring {question_set.title}",
            total=len(question_set.questions),
            leave=False,
            disable=None,
        )
        for row in rows:
            with suppress(UserError):
                sizes = [usable_size(image_size(source)) for source in row.images]
                length = builder.count_tokens(row.view(), sizes)
                if length <= limit:
                    longest = max(longest, length)
    return longest


@dataclass(frozen=True)
class Answerer:
    """Answers questions greedily with one model."""

    builder: PromptBuilder
    get_engine: Callable[[Prompt], Engine]  # is called, with a prompt, only when there is something to answer
    max_response_length: int
    max_prompt_length: int
    batch_size: int
    # A server gets the image itself, and the processor's float pixels of one 4K image take 400 MB.
    keep_pixels: bool = True
    skip: SkipRow | None = None  # without it, the first bad row raises its RowError

    def answer_all(self, question_set: QuestionSet, journal: Journal) -> None:
        """Answer those of a set's questions that `journal` lacks, and add the responses to it."""
        questions = question_set.questions
        pending = {question.row: question for question in questions if question.row not in journal.records}
        if not pending:
            return

        pool = ThreadPoolExecutor(min(self.batch_size, _MAX_PROMPT_THREADS, os.cpu_count() or 1))
        batches = self._prepare_batches(question_set.read(list(pending.values())), pool)
        if not self.keep_pixels:  # with their pixels, two batches at once would take too much memory
            batches = _one_ahead(batches)
        done = len(questions) - len(pending)
        progress = tqdm(desc=question_set.title, total=len(questions), initial=done, unit="row", disable=None)
        try:
            for batch in batches:
                self._answer_batch(batch, pending, journal)
                progress.update(len(batch))
                del batch  # frees its pixels before the next batch is built
        finally:
            progress.close()
            pool.shutdown(cancel_futures=True)

    def _prepare_batches(
        self, rows: Iterator[Row], pool: ThreadPoolExecutor
    ) -> Iterator[list[Future[Request]]]:
        """Yield batches of requests whose prompts `pool` is building."""
        for batch in batched(rows, self.batch_size):
            yield [pool.submit(self._prepare, row) for row in batch]

    def _prepare(self, row: Row) -> Request:
        """Decode a row's images, and build the request that asks its question about them."""
        prompt = build_prompt(self.builder, original_view(Sample(row)), row.where, self.max_prompt_length)
        if not self.keep_pixels:
            prompt = replace(prompt, pixels={})
        return Request(prompt, seed=0, row=row.index)

    def _answer_batch(
        self, batch: Sequence[Future[Request]], questions: dict[int, Question], journal: Journal
    ) -> None:
        """Answer a batch's requests, and add each response to `journal` with its question, found by row."""
        requests = self._wait_for(batch)
        if not requests:
            return
        engine = self.get_engine(requests[0].prompt)
        greedy = Sampling(n=1, max_tokens=self.max_response_length, temperature=0.0)
        for request, (response,) in zip(requests, engine.generate(requests, greedy), strict=True):
            question = questions[request.row]
            record = {
                "row": question.row,
                "problem": question.problem,
                "answer": question.answer,
                "response": self.builder.decode(response.token_ids),
                "response_ids": response.token_ids,
                "truncated": response.truncated,
            }
            journal.add(record)

    def _wait_for(self, batch: Sequence[Future[Request]]) -> list[Request]:
        """Return a batch's requests once they are built, without those of skipped rows.

        A row whose prompt cannot be built is passed to `skip`. Without `skip`, its RowError is raised.
        """
        requests = []
        for future in batch:
            try:
                requests.append(future.result())
            except RowError as error:
                if self.skip is None:
                    hint = "--on-bad-row skip goes on, and counts such a row as wrong"
                    raise RowError(f"{error} ({hint})") from None
                self.skip(error)
        return requests


def _one_ahead[T](items: Iterator[T]) -> Iterator[T]:
    """Yield each item after reading the next, whose images are then decoded while the engine is at work."""
    current = next(items, None)
    while current is not None:
        following = next(items, None)
        yield current
        current = following
