"""Decodes this replica's rows into groups, in threads, ahead of the step that needs them.

A group is one row's student prompt, teacher prompts and responses. A view is the text and images that a model
is shown, and a prompt is a view as token ids and pixels. A slot is a row's index within its step. The
teacher's first view is its positive one, such as a zoomed crop.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import torch

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import Prompt, Row, View
from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import RowError, as_row_error
from megatron_opdv.methods.base import Method
from megatron_opdv.models.families.base import Family
from megatron_opdv.rollout.protocol import Response
from megatron_opdv.training.batches.batch import Group, KeyedPrompt
from megatron_opdv.training.batches.packing import balance
from megatron_opdv.training.planning.data import TrainingData
from megatron_opdv.training.vision import with_pinned_images

_TYPICAL_RESPONSE_TOKENS = 141  # as in the paper; rows go to replicas before the true lengths are known


class Loader:
    """Turns the schedule's rows into groups with tokenised prompts and pixels, one step ahead.

    Args:
        family: The student's.
        teacher_family: That of a frozen teacher, if the run has one.
        end_ids: The student's end tokens, one of which closes a row's answer.

    Attributes:
        pool: The threads that decode rows.
        faults: Why each training row that has been skipped so far is bad, by row index.
    """

    def __init__(
        self,
        settings: Settings,
        data: TrainingData,
        method: Method,
        world: World,
        *,
        family: Family,
        teacher_family: Family | None,
        end_ids: Sequence[int],
    ) -> None:
        self._settings = settings
        self._data = data
        self._method = method
        self._world = world
        self._family = family
        self._teacher_family = teacher_family
        self._end_ids = end_ids
        self._loading: dict[int, dict[int, Future[Group]]] = {}  # by step, then by slot
        self.pool = ThreadPoolExecutor(settings.num_workers, initializer=self._select_gpu)
        self.faults = dict(data.schedule.checked.faults)

    def take(self, step: int) -> list[Group]:
        """Return this replica's prompts (as groups) for `step`, without bad rows; start loading the next.

        Every rank calls it.

        Raises:
            RowError: A row cannot be read, under --on-bad-row error.
        """
        self._start_loading(step)
        if step < self._settings.train_iters:
            self._start_loading(step + 1)
        with self._world.failing_together():
            groups, local_faults = self._wait_for(step)

        # A flaky disk can fail one rank alone, and its peers must drop the same row.
        faults: dict[int, str] = {}
        for rank_faults in self._world.all_gather_nonempty(local_faults):
            faults.update(rank_faults)
        self.faults.update(faults)
        return [group for group in groups if group.row.index not in faults]

    def build(self, builder: PromptBuilder, view: View, recurs: bool = True) -> Prompt:
        """Turn a view into a prompt that is ready for this rank's part of the model.

        Later pipeline stages get empty placeholders for the pixels. On the first, the pixels are cast to the
        model's dtype, hashed if there is a feature cache, prepared for the family's encoder, and pinned.

        Args:
            builder: The student's or the teacher's.
            recurs: Whether the same pixels may come again, so that their features are worth caching.
        """
        prompt = builder.build(view)
        if not prompt.pixels:
            return prompt
        if not self._world.dims.first_stage:  # only that stage reads pixels, or their position tables
            placeholders = {"pixel_values": torch.empty(0), "position_ids": torch.empty(0)}
            return replace(prompt, pixels=prompt.pixels | placeholders)

        if self._settings.layout.bf16:
            pixel_values = prompt.pixels["pixel_values"].bfloat16()
            prompt = replace(prompt, pixels=prompt.pixels | {"pixel_values": pixel_values})
        if self._settings.feature_cache_mb:
            prompt = KeyedPrompt.of(prompt, recurs)
        family = self._family
        if self._teacher_family and builder is self._data.teacher_prompts:
            family = self._teacher_family
        return with_pinned_images(family.prepare(prompt), self._world.device)

    def close(self) -> None:
        """End the threads, and drop the rows that they have not begun."""
        self.pool.shutdown(cancel_futures=True)

    def _select_gpu(self) -> None:
        """Make this rank's GPU a new thread's device. Pinning memory would else use up some of GPU 0's."""
        if self._world.device.type == "cuda":
            torch.cuda.set_device(self._world.device)

    def _start_loading(self, step: int) -> None:
        """Divide the step's rows among replicas by cost, and give this replica's to the threads, once."""
        if step in self._loading:
            return
        schedule = self._data.schedule
        slots_and_rows = schedule.rows(step)
        response_length = min(_TYPICAL_RESPONSE_TOKENS, self._settings.max_response_length)
        response_tokens = self._settings.rollouts_per_prompt * response_length
        costs = [schedule.checked.lengths[row] + response_tokens for _, row in slots_and_rows]
        replicas = self._world.dims.data
        indices_by_replica = balance(costs, replicas.size())

        futures = {}
        for index in indices_by_replica[replicas.rank()]:
            slot, row = slots_and_rows[index]
            futures[slot] = self.pool.submit(self._load_group, step, slot, row)
        self._loading[step] = futures

    def _wait_for(self, step: int) -> tuple[list[Group], dict[int, str]]:
        """Wait for the rows of `step`. Return the groups that loaded, and each bad row's error by index.

        Under --on-bad-row error, the first bad row raises RowError instead.
        """
        row_of_slot = dict(self._data.schedule.rows(step))
        groups = []
        faults = {}
        for slot, future in self._loading.pop(step).items():
            try:
                groups.append(future.result())
            except RowError as error:
                if self._settings.on_bad_row == "error":
                    raise RowError(
                        f"{error}\nFix its image, or pass --on-bad-row skip, and run again. If you change "
                        f"the data file itself, go on with --load {self._settings.save} and a new --save."
                    ) from None
                faults[row_of_slot[slot]] = str(error)
        return groups, faults

    def _load_group(self, step: int, slot: int, row_index: int) -> Group:
        """Read a row, and build the student's prompt and the teacher's views. It runs in a thread.

        If the method samples no responses (SFT), the row's answer becomes the one response. Raises RowError
        if the row cannot be read, or a prompt is too long.
        """
        checked = self._data.schedule.checked
        prompts = self._data.prompts
        sample = Sample(checked.rows[row_index])
        with as_row_error(sample.row.where):
            prompt = self.build(prompts, original_view(sample))
            checked.row_check.require_length(len(prompt.token_ids))
            group = Group(slot, sample.row, prompt, self._teacher_prompts(sample, step, prompt))
            if not self._method.samples:
                group.responses = [self._answer_as_response(sample.row)]
        return group

    def _teacher_prompts(self, sample: Sample, step: int, student_prompt: Prompt) -> list[Prompt]:
        """Return a prompt for each of the method's teacher views. Equal views share one prompt object."""
        builder = self._data.teacher_prompts
        row_check = self._data.schedule.checked.row_check
        prompts: list[Prompt] = []
        for bare_view in self._method.teacher_views(sample, step):
            view = bare_view.with_context(sample.row.context)
            reusable = list(prompts)
            if builder is self._data.prompts:
                reusable.append(student_prompt)  # the same builder makes the same prompt of the same view
            prompt = _reused_prompt(view, reusable)
            if prompt is None:
                # Only the first view is cached: a later one, such as a random mask, may change with the step.
                is_positive_view = not prompts
                prompt = self.build(builder, view, recurs=is_positive_view)
            row_check.require_length(len(prompt.token_ids), teacher=True)
            prompts.append(prompt)
        return prompts

    def _answer_as_response(self, row: Row) -> Response:
        """Tokenise the row's answer as a response, cut to --max-response-length."""
        token_ids = self._data.prompts.answer_ids(row.view(), row.answer or "", self._end_ids)
        limit = self._settings.max_response_length
        return Response(tuple(token_ids[:limit]), truncated=len(token_ids) > limit)


def _reused_prompt(view: View, built: list[Prompt]) -> Prompt | None:
    """Return the prompt of `view` if one that is already `built` has its token ids and pixels; else None."""
    for prompt in built:
        if prompt.view == view:
            return prompt
    # A view that only drops visual tokens has the same ids and pixels: packing drops them later.
    without_drop = replace(view, drop_fraction=0.0, drop_seed=0)
    for prompt in built:
        if prompt.view == without_drop:
            return replace(prompt, view=view)
    return None
