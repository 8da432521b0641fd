"""Decodes this replica's rows into groups, in threads, ahead of the step that needs them."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import torch

from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import Prompt, View
from megatron_opdv.data.views import Sample, original_view, student_view
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import RowError, blaming
from megatron_opdv.rollout.protocol import Response
from megatron_opdv.training.batches.batch import Group, KeyedPrompt
from megatron_opdv.training.batches.packing import balance
from megatron_opdv.training.planning.plan import Plan
from megatron_opdv.training.vision import with_pinned_images

_TYPICAL_RESPONSE = 141  # tokens, as in the paper; work is shared out before the true lengths are known


class Loader:
    def __init__(self, plan: Plan, world: World) -> None:
        self._plan, self._settings, self._world = plan, plan.settings, world
        self.pool = ThreadPoolExecutor(plan.settings.num_workers, initializer=self._use_own_gpu)
        self._ahead: dict[int, dict[int, Future[Group]]] = {}
        self.faults = dict(plan.data.schedule.checked.faults)  # of every row skipped so far

    def take(self, step: int) -> list[Group]:
        for each in range(step, min(step + 1, self._settings.train_iters) + 1):
            if each not in self._ahead:
                self._ahead[each] = self._start(each)
        groups, faults = [], {}
        rows = dict(self._plan.data.schedule.rows(step))
        with self._world.failing_together():
            for slot, future in self._ahead.pop(step).items():
                try:
                    groups.append(future.result())
                except RowError as error:
                    if self._settings.on_bad_row == "error":
                        raise RowError(
                            f"{error}\nMend its image, or pass --on-bad-row skip, and run again. "
                            "If you change the "
                            f"data file itself, go on with --load {self._settings.save} and a new --save."
                        ) from None
                    faults[rows[slot]] = str(error)
        # A flaky disk can fail one rank alone, and its peers must drop the same row.
        faults = {
            row: fault for each in self._world.all_gather_nonempty(faults) for row, fault in each.items()
        }
        self.faults |= faults
        return [group for group in groups if group.row.index not in faults]

    def build(self, builder: PromptBuilder, view: View, recurs: bool = True) -> Prompt:
        """A prompt that is ready for the model. `recurs` says whether its pixels may come again."""
        prompt = builder.build(view)
        if not prompt.pixels:
            return prompt
        if not self._world.dims.first_stage:  # only that stage reads pixels, or their position tables
            unread = {"pixel_values": torch.empty(0), "position_ids": torch.empty(0)}
            return replace(prompt, pixels=prompt.pixels | unread)
        if self._settings.layout.bf16:
            pixels = prompt.pixels | {"pixel_values": prompt.pixels["pixel_values"].bfloat16()}
            prompt = replace(prompt, pixels=pixels)
        if self._settings.feature_cache_mb:
            prompt = KeyedPrompt.of(prompt, recurs)
        teacher = self._plan.teacher
        family = (
            teacher.family if teacher and builder is self._plan.data.teacher_prompts else self._plan.family
        )
        return with_pinned_images(family.prepare(prompt), self._world.device)

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)

    def _use_own_gpu(self) -> None:
        """A new thread would pin memory through the first GPU, and take some of that card's memory."""
        if self._world.device.type == "cuda":
            torch.cuda.set_device(self._world.device)

    def _start(self, step: int) -> dict[int, Future[Group]]:
        settings, schedule = self._settings, self._plan.data.schedule
        rows = schedule.rows(step)
        responses = settings.rollouts_per_prompt * min(_TYPICAL_RESPONSE, settings.max_response_length)
        shares = balance(
            [schedule.checked.lengths[row] + responses for _, row in rows], self._world.dims.data.size()
        )
        own = (rows[index] for index in shares[self._world.dims.data.rank()])
        return {slot: self.pool.submit(self._load, step, slot, row) for slot, row in own}

    def _load(self, step: int, slot: int, index: int) -> Group:
        plan = self._plan
        sample = Sample(plan.data.schedule.checked.rows[index])
        check = plan.data.schedule.checked.row_check
        with blaming(sample.row.where):
            view = student_view(self._settings, plan.data.prompts, sample, step)
            prompt = self.build(plan.data.prompts, view, recurs=view == original_view(sample))
            group = Group(slot, sample.row, prompt, [])
            check.require_length(len(group.prompt.token_ids))
            for own in plan.method.teacher_views(sample, step):
                view = own.with_context(sample.row.context)
                built = [
                    *group.views,
                    *([group.prompt] if plan.data.teacher_prompts is plan.data.prompts else []),
                ]
                same = next((prompt for prompt in built if prompt.view == view), None)
                group.views.append(
                    same or self.build(plan.data.teacher_prompts, view, recurs=not group.views)
                )
                check.require_length(len(group.views[-1].token_ids), teacher=True)
            if not plan.method.samples:
                ids = plan.data.prompts.answer_ids(
                    sample.row.view(), sample.row.answer or "", plan.source.end_ids
                )
                most = self._settings.max_response_length
                group.responses = [Response(tuple(ids[:most]), truncated=len(ids) > most)]
        return group
