"""Has the starting model answer a few training rows, on the student's view and on the teachers'.

A view is the text and images that the model is shown. A "teacher" here is the same model on a view with more
detail, such as a zoomed crop.
"""

import gc
import logging
import math
import random
from collections.abc import Callable, Sequence
from itertools import batched
from statistics import fmean
from typing import NamedTuple

import torch

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import Row, View
from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.errors import RowError, UserError
from megatron_opdv.gpu import require_bf16
from megatron_opdv.models.hub import HfModel
from megatron_opdv.rollout.embedded.engine import load_engine
from megatron_opdv.rollout.protocol import Engine, Request, Sampling
from megatron_opdv.training.planning.data import TrainingData
from megatron_opdv.training.search.finder import search_rows

log = logging.getLogger(__name__)

type ViewOf = Callable[[Sample], View]
# From some rows and a limit on a response's tokens, to each row's reply by its index.
type Ask = Callable[[Sequence[Row], int], dict[int, Reply]]

_FIRST_ROWS = 24  # enough for a choice, at a small part of a run's cost
_ALL_ROWS = 96  # enough to be sure that a teacher is useless
_BATCH_SIZE = 8


class Reply(NamedTuple):
    """The model's greedy response to one view of a row.

    Attributes:
        text: The response.
        tokens: Its length.
        truncated: Whether the length limit cut it.
        confidence: The mean probability of its tokens.
        visual_tokens: The tokens that the view's images take.
    """

    text: str
    tokens: int
    truncated: bool
    confidence: float
    visual_tokens: int


class Trial:
    """A sample of the training rows, and the starting model. Its weights load when it is first asked.

    Attributes:
        rows: The whole sample, in random order. Each row has an image.
        first_rows: Its first part, which mostly suffices.
        training_rows: The number of rows that it was drawn from.
    """

    def __init__(self, settings: Settings, model: HfModel, data: TrainingData) -> None:
        checked = data.schedule.checked
        indices = sorted(index for index, row in checked.good.items() if row.sizes)
        sample = random.Random(f"tune/{settings.seed}").sample(indices, min(len(indices), _ALL_ROWS))
        rows = {index: checked.rows[index] for index in sorted(sample)}  # parquet is slow out of order
        self.rows = [rows[index] for index in sample]
        self.first_rows = self.rows[:_FIRST_ROWS]
        self.training_rows = len(indices)

        self._model = model
        self._bf16 = settings.layout.bf16
        self._max_prompt_length = settings.max_prompt_length
        self._student_prompts = data.prompts
        self._engine: Engine | None = None
        self._replies: dict[tuple[str, int], dict[int, Reply]] = {}  # by view and limit, then by row

    @property
    def engine(self) -> Engine:
        """The starting model, in the precision of training.

        It is the in-process generation engine, loaded on first use. Raises UserError if it does not fit the
        GPU.
        """
        if self._engine is None:
            log.info("Loading the starting model, to try it on a few training rows.")
            if self._bf16:
                require_bf16()
            try:
                self._engine = load_engine(self._model, self._bf16)
            except torch.OutOfMemoryError:
                raise UserError(
                    "the model does not fit this GPU. Pass --load-in-4bit, or take a smaller one."
                ) from None
        return self._engine

    def ask_student(self, rows: Sequence[Row], limit: int) -> dict[int, Reply]:
        """Like `ask`, for the student's own view."""
        return self.ask("original", self._student_prompts, original_view, rows, limit)

    def ask(
        self, name: str, builder: PromptBuilder, view_of: ViewOf, rows: Sequence[Row], limit: int
    ) -> dict[int, Reply]:
        """Return the model's greedy reply to `view_of` each row, by the row's index.

        A row that cannot be read is left out; training will report it.

        Args:
            name: Of the view. What was asked under it before is not asked again.
            builder: Turns the views into prompts.
            limit: The most tokens in a response.
        """
        known = self._replies.setdefault((name, limit), {})
        unasked = [row for row in rows if row.index not in known]
        for batch in batched(unasked, _BATCH_SIZE):
            known |= self._ask_batch(builder, view_of, batch, limit)
        return {row.index: known[row.index] for row in rows if row.index in known}

    def with_found_crops(self, rows: Sequence[Row], crop_prompts: PromptBuilder) -> list[Row]:
        """Search these rows as --positive-view search does. Return those that get a crop, each with it."""
        self.close()  # the search loads a model of its own
        crops = search_rows(
            self._model,
            self._student_prompts,
            rows,
            crop_prompts=crop_prompts,
            max_prompt_length=self._max_prompt_length,
        )
        found = []
        for row in rows:
            crop = crops.get(row.index)
            if crop:
                found.append(row.with_found_crop(crop.box))
        return found

    def close(self) -> None:
        """Free the model's memory, which training needs."""
        if self._engine is None:
            return
        self._engine.close()
        self._engine = None
        gc.collect()
        torch.cuda.empty_cache()

    def _ask_batch(
        self, builder: PromptBuilder, view_of: ViewOf, rows: Sequence[Row], limit: int
    ) -> dict[int, Reply]:
        """Generate one greedy reply to each row's view, by row index. An unreadable row is left out."""
        requests = []
        for row in rows:
            try:
                requests.append(Request(builder.build(view_of(Sample(row))), seed=0, row=row.index))
            except RowError:
                continue
        rollouts = self.engine.generate(requests, Sampling(n=1, max_tokens=limit, temperature=0))

        replies = {}
        for request, (response,) in zip(requests, rollouts, strict=True):
            assert response.logprobs
            prompt = request.prompt
            replies[request.row] = Reply(
                text=builder.decode(response.token_ids),
                tokens=len(response.token_ids),
                truncated=response.truncated,
                confidence=fmean(map(math.exp, response.logprobs)),
                visual_tokens=len(prompt.token_ids) - builder.shape(prompt.view).text_tokens,
            )
        return replies
