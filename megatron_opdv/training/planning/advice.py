"""Finds the flags with which a run would fit its GPUs. Each suggestion is checked against the estimate.

A pack is a packed micro-batch. A workload is what the estimate reads of a run, and a layout is its
parallelism, precision and recomputation. A "sharp" view shows the teacher the whole image at a higher
resolution than the student's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from megatron_opdv.config.flags import dashed
from megatron_opdv.config.layout import layout_of
from megatron_opdv.config.settings import Settings
from megatron_opdv.gpu import has_gpu, prefers_bf16
from megatron_opdv.models.fit import try_fit_layout
from megatron_opdv.models.layers.four_bit import blocks_stay_whole
from megatron_opdv.models.trainable import Trainable
from megatron_opdv.training.planning import footprint
from megatron_opdv.training.planning.data import TrainingData
from megatron_opdv.training.planning.workload import Workload, world_size

type Flags = dict[str, Any]  # values by the setting's name


class _Choice(NamedTuple):
    """Layout flags that save memory."""

    flags: Flags
    slowdown: float  # a guess of the share that they add to a step's time, only to order the choices


_NO_CHANGE = _Choice({}, 0.0)
_BF16 = _Choice({"bf16": True}, slowdown=-1)  # it is faster too, so it comes first
_SAVINGS = [
    _Choice({"use_distributed_optimizer": True}, 0.01),
    _Choice({"recompute_as_needed": True}, 0.1),
    _Choice({"optimizer_cpu_offload": True}, 0.5),
]
_ADAPTERS: Flags = {"lora_rank": 16}
_PACK_SIZES = (16384, 8192, 6144, 4096, 3072, 2048, 1024)
_RESPONSE_LENGTHS = (4096, 2048, 1024, 512, 256, 128)


def fits(workload: Workload, free_memory: Sequence[float]) -> bool:
    """Whether each stage's fullest pack fits in the bytes that `free_memory` gives for that stage."""
    for stage, free in enumerate(free_memory):
        # With `free_memory=0`, the generation engine's cache is counted at its least: one prompt's.
        sizes = footprint.estimate(workload, stage, free_memory=0)
        if footprint.peak(sizes) > free:
            return False
    return True


def advise(workload: Workload, data: TrainingData, free: float) -> str:
    """Return what to tell a user whose run needs more than the `free` bytes of a GPU.

    It looks for flags that keep the kind of training, and for flags with LoRA. Only if neither fits does it
    try 4 bits.
    """
    # Adapters change what is learnt, so they come second.
    same = _flags_that_fit(workload, data, free, adapters={})
    adapted = None
    if not workload.settings.has_adapters:
        adapted = _flags_that_fit(workload, data, free, _ADAPTERS)
    if same and adapted:
        return f"It fits with {same}.\nIf adapters will do, it also fits with {adapted}."
    if same or adapted:
        return f"It fits with {same or adapted}."
    four_bit = _four_bit_flags_that_fit(workload, data, free)  # last, as 4 bits change the model itself
    if four_bit:
        return f"It fits with {four_bit}."
    return (
        "Smaller packs, images and responses are not enough. Use more GPUs or a smaller model, or lower "
        "--rollouts-per-prompt; and see that no other job is on this GPU."
    )


def _four_bit_flags_that_fit(workload: Workload, data: TrainingData, free: float) -> str | None:
    """The flags to add with --load-in-4bit; None if nothing fits, or if the run cannot add that flag."""
    settings = workload.settings
    if settings.load_in_4bit or settings.servers or workload.student.family.experts:
        return None
    adapters = {} if settings.has_adapters else _ADAPTERS
    return _flags_that_fit(workload, data, free, adapters | {"load_in_4bit": True})


def _flags_that_fit(workload: Workload, data: TrainingData, free: float, adapters: Flags) -> str | None:
    """Search for flags with which the run fits `free` bytes a GPU. Return them as text, or None.

    `adapters` holds LoRA flags to assume, with which the text then starts; it may be empty.

    Layouts and smaller micro-batches do not change what is learnt, so they are tried first. Smaller images
    come next, and shorter responses last.
    """
    workload = workload.with_settings(world_size=world_size(workload.settings), **adapters)
    if "lora_rank" in adapters:
        workload = replace(workload, trainable=Trainable.of(workload.settings, workload.student.family))

    def works(candidate: Workload, longest_prompt: int, sizes: Flags) -> bool:
        """Return whether the candidate fits, with prompts of at most this length and these size flags."""
        candidate = candidate.with_longest_prompt(longest_prompt).with_settings(**sizes)
        stages = candidate.settings.layout.pipeline_model_parallel_size
        return fits(candidate, [free] * stages)

    layouts = []
    for flags, candidate in _layouts(workload):
        if works(candidate, workload.longest_prompt, sizes={}):
            return _as_text(adapters | flags)
        layouts.append((flags, candidate))

    packs = _lower_values(workload.settings, "max_tokens_per_pack", _PACK_SIZES)
    # No limit is suggested that saved rollouts would exceed.
    shortest_response = data.replay.longest if data.replay else 0
    lengths = [length for length in _RESPONSE_LENGTHS if length >= shortest_response]
    responses = _lower_values(workload.settings, "max_response_length", lengths)
    # Most layouts fail even with the smallest sizes. Dropping those now keeps the search quick.
    smallest = packs[-1] | responses[-1]
    layouts = [
        (flags, candidate)
        for flags, candidate in layouts
        if works(candidate, longest_prompt=1, sizes=smallest)
    ]
    if not layouts:
        return None

    image_sizes = _image_sizes(workload.settings, data)
    for response, (pixels, longest), (flags, candidate) in product(responses, image_sizes, layouts):
        if works(candidate, longest, packs[-1] | response):
            largest_pack = next(pack for pack in packs if works(candidate, longest, pack | response))
            return _as_text(adapters | flags | largest_pack | pixels | response)
    return None


def _lower_values(settings: Settings, name: str, values: Sequence[int]) -> list[Flags]:
    """Return the flags to try for the setting `name`: none at first, then each lower one of `values`."""
    current = getattr(settings, name)
    lower = [{name: value} for value in values if value < current]
    return [{}, *lower]


def _image_sizes(settings: Settings, data: TrainingData) -> Iterator[tuple[Flags, int]]:
    """The images as they are, then ever smaller: the flag for each size, and the longest prompt with it.

    A size is skipped if it does not shorten the longest prompt, or if a teacher's prompt would then be too
    long.
    """
    yield {}, data.longest_prompt
    for max_pixels in data.prompts.limits_to_suggest():
        longest = max(data.prompts.length_with(shape, max_pixels) for shape in data.shapes())
        if longest < data.longest_prompt and _teacher_prompts_fit(settings, data, max_pixels):
            yield {"max_pixels": max_pixels}, longest


def _teacher_prompts_fit(settings: Settings, data: TrainingData, max_pixels: int) -> bool:
    """Whether every teacher's view stays within --max-prompt-length under this --max-pixels.

    With --max-pixels nothing is scaled to fit, so a teacher's view with more images could be too long.
    """
    if settings.teacher_max_pixels:
        return True
    for row in data.schedule.checked.good.values():
        if not row.teacher_shape or row.teacher_shape.sharp:  # a sharp view is scaled to fit all the same
            continue
        if data.teacher_prompts.length_with(row.teacher_shape, max_pixels) > settings.max_prompt_length:
            return False
    return True


def _layouts(workload: Workload) -> Iterator[tuple[Flags, Workload]]:
    """Each layout that the model takes, fastest first: the flags that it adds, and the workload in it."""
    settings = workload.settings
    given = {name: value for name, value in vars(settings.layout).items() if name in settings.given}
    family = workload.student.family
    teacher_family = workload.teacher.family if workload.teacher else None
    # Adapters cannot be used with Transformer Engine's layers.
    has_engine = settings.layout.transformer_engine and not settings.has_adapters
    combinations = product(*_choices(workload, given))
    for combination in sorted(combinations, key=_slowdown):
        flags: Flags = {}
        for choice in combination:
            flags |= choice.flags
        wanted = layout_of(given | flags, has_engine)
        layout = try_fit_layout(wanted, family, world_size(settings), teacher_family)
        if not layout:
            continue
        # Tensor parallelism must not cut through a block of 4-bit weights that share a scale.
        if not settings.load_in_4bit or blocks_stay_whole(family, layout.tensor_model_parallel_size):
            yield flags, workload.with_settings(layout=layout)


def _slowdown(choices: Sequence[_Choice]) -> float:
    return sum(choice.slowdown for choice in choices)


def _choices(workload: Workload, given: Flags) -> list[list[_Choice]]:
    """For each way to save memory, its alternatives: no change, then those that leave `given` flags alone."""
    ways = []
    # Only a GPU that is known to lack bf16 rules it out. A dry run or a CPU may plan for another machine.
    may_suggest_bf16 = workload.settings.dry_run or prefers_bf16() or not has_gpu()
    if may_suggest_bf16:
        ways.append([_BF16])
    for saving in _SAVINGS:
        ways.append([saving])
    ways += _parallel_choices(workload)

    choices = []
    for alternatives in ways:
        allowed = [choice for choice in alternatives if given.keys().isdisjoint(choice.flags)]
        choices.append([_NO_CHANGE, *allowed])
    return choices


def _parallel_choices(workload: Workload) -> list[list[_Choice]]:
    """The sizes of tensor, expert and context parallelism that the number of ranks allows."""
    ranks = world_size(workload.settings)
    tensor = []
    context = []
    for size in (2, 4, 8):
        if ranks % (size * workload.settings.layout.replica_size) == 0:
            tensor.append(
                _Choice({"tensor_model_parallel_size": size, "sequence_parallel": True}, slowdown=0.1 * size)
            )
            context.append(_Choice({"context_parallel_size": size}, slowdown=0.15 * size))
    expert = []
    experts = workload.student.family.experts
    for size in range(2, ranks + 1):
        if experts and experts.count % size == 0:
            expert.append(_Choice({"expert_model_parallel_size": size}, slowdown=0.01 * size))
    return [tensor, expert, context]


def _as_text(flags: Flags) -> str:
    """The flags as they are typed on a command line."""
    words = []
    for name, value in flags.items():
        words.append(dashed(name))
        if value is not True:
            words.append(str(value))
    return " ".join(words)
