"""Runs packs through a model with Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from megatron_opdv.config.settings import Settings
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.training.batches.packing import Job, Pack, make_packs
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.vision import Vision


def counted_packs(
    jobs: list[Job], model: VisionLanguageModel, settings: Settings, meter: Meter, whose: str
) -> list[Pack]:
    """Pack the student's or the teacher's jobs, and count their tokens and their decoder's work."""
    packs = make_packs(jobs, model, settings)
    fed = [each.segments for each in packs if each.jobs]
    meter.sums[f"tokens/{whose}"] = sum(segments.all.total for segments in fed)
    if model.post_process:
        meter.sums["flops"] += sum(model.flops.decoder(each, whose == "student") for each in fed)
    return packs


def run_packs(
    model: nn.Module,
    vision: Vision,
    packs: list[Pack],
    finish: Callable[[Pack, Tensor], Tensor | None],
    before: Callable[[Any, Pack], None] | None = None,
) -> None:
    """On the last stage, `finish` gets the hidden states that predict each response token.

    With gradients enabled it returns the pack's share of the loss, and gradients are reduced at the end.
    """
    bare: Any = getattr(model, "module", model)
    bare.config.no_sync_func = getattr(model, "no_sync", None)

    def forward(
        queue: Iterator[tuple[Pack, Pack | None]], model: nn.Module
    ) -> tuple[Tensor, Callable[[Tensor], Any]]:
        pack, next_pack = next(queue)
        if before:
            before(bare, pack)
        visual = vision.features(bare, pack.prompts) if bare.pre_process else None
        if next_pack and bare.pre_process:
            vision.upload_ahead(bare, next_pack.prompts)
        if visual is not None and pack.visual_kept is not None:
            visual = visual[:, pack.visual_kept]
        output = model(pack.token_ids, pack.positions, pack.segments, pack.visual_rows, visual)
        return output, partial(last, pack)

    def last(pack: Pack, hidden: Tensor) -> tuple[Tensor, int, None]:
        loss = finish(pack, pack.predicting(hidden))
        # A token count of 0 tells Megatron to leave the gradients unscaled.
        return hidden if loss is None else loss, 0, None

    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=pairwise([*packs, None]),
        model=model,
        num_microbatches=len(packs),
        seq_length=0,  # lengths vary, so stages tell each other
        micro_batch_size=1,
        forward_only=not torch.is_grad_enabled(),
    )
