"""Runs packs through a model with Megatron's pipeline schedule.

A pack is a packed micro-batch. A job is one prompt, the student's or a teacher's, with the responses that
follow it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from megatron_opdv.config.settings import Settings
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.training.batches.packing import Job, Pack, make_packs
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.vision import Vision


def counted_packs(
    jobs: list[Job],
    model: VisionLanguageModel,
    settings: Settings,
    meter: Meter,
    role: Literal["student", "teacher"],
) -> list[Pack]:
    """Pack the student's or the teacher's jobs, and add the packs' tokens and FLOPs to `meter`."""
    packs = make_packs(jobs, model, settings)
    meter.tokens[role] += sum(pack.segments.all.total for pack in packs if pack.jobs)
    meter.flops.add_packs(model, packs, trains=role == "student")
    return packs


def run_packs(
    model: nn.Module,
    vision: Vision,
    packs: list[Pack],
    finish: Callable[[Pack, Tensor], Tensor | None],
    before: Callable[[Any, Pack], None] | None = None,
) -> None:
    """Run packs (packed micro-batches) through Megatron's pipeline schedule.

    With gradients enabled they also run backward, and the gradients are reduced at the end.

    Every rank of a replica calls this with the same packs.

    Args:
        model: A VisionLanguageModel, or Megatron's DDP around one.
        vision: Gives the first stage its images' features.
        finish: Called on the last stage with each pack, and the hidden states [response tokens, hidden] that
            predict its labels. With gradients enabled it returns the pack's share of the loss.
        before: Called on every stage with the unwrapped model, before each pack's forward pass.
    """
    unwrapped: Any = getattr(model, "module", model)
    unwrapped.config.no_sync_func = getattr(model, "no_sync", None)

    def forward_step(
        queue: Iterator[tuple[Pack, Pack | None]], model: nn.Module
    ) -> tuple[Tensor, Callable[[Tensor], Any]]:
        """Megatron's `forward_step_func`: run the next pack on this stage, and return its loss function."""
        pack, next_pack = next(queue)
        if before:
            before(unwrapped, pack)
        visual = _visual_features(unwrapped, vision, pack, next_pack) if unwrapped.pre_process else None
        output = model(pack.token_ids, pack.positions, pack.segments, pack.visual_rows, visual)
        return output, partial(loss_step, pack)

    def loss_step(pack: Pack, hidden: Tensor) -> tuple[Tensor, int, None]:
        """Megatron's loss function, on the last stage: return the loss, a token count and no metrics."""
        loss = finish(pack, pack.predicting(hidden))
        # A token count of 0 tells Megatron to leave the gradients unscaled.
        return hidden if loss is None else loss, 0, None

    schedule = get_forward_backward_func()
    schedule(
        forward_step_func=forward_step,
        data_iterator=pairwise([*packs, None]),
        model=model,
        num_microbatches=len(packs),
        seq_length=0,  # lengths vary, so stages tell each other
        micro_batch_size=1,
        forward_only=not torch.is_grad_enabled(),
    )


def _visual_features(
    model: VisionLanguageModel, vision: Vision, pack: Pack, next_pack: Pack | None
) -> Tensor | None:
    """The features [levels, visual tokens, hidden] of this rank's part of `pack`, if it has images.

    It also starts to upload the next pack's images, beside this one's forward pass.
    """
    features = vision.features(model, pack.prompts_to_encode)
    if next_pack:
        vision.upload_ahead(model, next_pack.prompts_to_encode)
    # Leave out the visual tokens that a view drops, and those in other context ranks' shards.
    if features is not None and pack.visual_kept is not None:
        features = features[:, pack.visual_kept]
    return features
