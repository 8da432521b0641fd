"""Scales a run's images down until its prompts fit the GPU, and reports what was scaled."""

import logging
from bisect import bisect_left
from dataclasses import replace

from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.world import World
from megatron_opdv.training.planning.advice import fits
from megatron_opdv.training.planning.budget import free_memory_by_stage
from megatron_opdv.training.planning.data import TrainingData
from megatron_opdv.training.planning.workload import Workload

log = logging.getLogger(__name__)

# The shortest prompts that images are scaled to for a GPU's sake. Below these the user has to choose.
# Recomputation saves memory at no loss of detail, so without it only unusually large images are scaled.
_SHORTEST_WITH_RECOMPUTATION = 2048
_SHORTEST_WITHOUT_RECOMPUTATION = 4096
_LENGTH_STEP = 256


def fit_images(workload: Workload, data: TrainingData, world: World | None) -> Settings:
    """Settle the size of the run's images, in `data`. Every rank calls this; a dry run has no `world`.

    Images are scaled down automatically until each prompt has at most `target_length` tokens. That starts as
    --max-prompt-length, and is lowered if the GPU needs it. It is None, and nothing changes, where the user
    gave --max-pixels. A resumed run keeps the size that it began with (`scaling_is_settled`), on any GPU.

    Returns:
        The run's settings. Their `max_pixels` is the largest pixel count that any scaled prompt's image
        keeps, or None if the processor's own limit serves.
        Exports and `opdv eval` take their limit from it.
    """
    settings = workload.settings
    if data.prompts.target_length is None:
        return settings
    if not data.scaling_is_settled:
        _scale_for_gpu(workload, data, free_memory_by_stage(settings, world))
    max_pixels = data.prompts.limit_for_export(data.shapes())
    _report(settings, data, max_pixels)
    return replace(settings, max_pixels=max_pixels)


def _scale_for_gpu(workload: Workload, data: TrainingData, free_memory: list[float]) -> None:
    """If the run does not fit the GPUs, scale images down to the longest prompts with which it does.

    If no length fits, nothing changes. `free_memory` has the free bytes of each pipeline stage.
    """
    if fits(workload, free_memory):
        return
    if workload.settings.layout.recompute_granularity == "full":
        shortest = _SHORTEST_WITH_RECOMPUTATION
    else:
        shortest = _SHORTEST_WITHOUT_RECOMPUTATION
    lengths = range(shortest, data.longest_prompt, _LENGTH_STEP)

    def is_too_long(length: int) -> bool:
        return not fits(workload.with_longest_prompt(length), free_memory)

    fitting_count = bisect_left(lengths, True, key=is_too_long)  # the index of the first that is too long
    if not fitting_count:
        return
    before = data.prompts.target_length
    data.scale_to(lengths[fitting_count - 1])
    scaled = replace(
        workload,
        longest_prompt=data.longest_prompt,
        longest_training_prompt=data.longest_training_prompt,
        longest_sharp_prompt=data.longest_sharp_prompt,
    )
    if not fits(scaled, free_memory):  # some prompt's text is too long, which smaller images do not help
        data.scale_to(before)


def _report(settings: Settings, data: TrainingData, max_pixels: int | None) -> None:
    """Tell the user how many rows have their images scaled down, and why."""
    scaled = 0
    for rows in data.checked_sets:
        scaled += sum(map(rows.row_check.scales_images, rows.good.values()))
    if not scaled:
        return
    if data.prompts.target_length == settings.max_prompt_length:
        reason = "as --max-prompt-length asks"
    elif data.scaling_is_settled:
        reason = "as when this run began"
    else:
        reason = "so that the run fits this GPU"
    message = (
        f"Images are scaled down in {scaled:,} row(s), to prompts of at most "
        f"{data.prompts.target_length:,} tokens, {reason}."
    )
    if max_pixels:
        message += f" The student sees up to {max_pixels:,} pixels of an image, as will its export."
    log.info("%s To choose the size yourself, pass --max-pixels.", message)
