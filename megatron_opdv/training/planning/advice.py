"""Finds the flags with which a run would fit its GPUs. Each suggestion is checked against the estimate."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from megatron_opdv.config.flags import dashed
from megatron_opdv.config.layout import layout_of
from megatron_opdv.gpu import has_gpu, prefers_bf16
from megatron_opdv.models.fit import try_fit_layout
from megatron_opdv.models.trainable import Trainable
from megatron_opdv.training.planning import footprint
from megatron_opdv.training.planning.plan import Plan, world_size

type Flags = dict[str, Any]
type Choice = tuple[Flags, float]  # with a guess of the share that it adds to a step's time, to order them

_SAVINGS: list[Choice] = [
    ({"use_distributed_optimizer": True}, 0.01),
    ({"recompute_as_needed": True}, 0.1),
    ({"optimizer_cpu_offload": True}, 0.5),
]
_ADAPTERS = {"lora_rank": 16}
_PACK_SIZES = 16384, 8192, 6144, 4096, 3072, 2048, 1024
_RESPONSE_LENGTHS = 4096, 2048, 1024, 512, 256, 128


def fits(plan: Plan, free_memory: Sequence[float]) -> bool:
    """Whether each stage's fullest pack fits in the bytes that `free_memory` gives for that stage."""
    return all(
        footprint.peak(footprint.estimate(plan, stage, room=0)) <= free
        for stage, free in enumerate(free_memory)
    )


def advise(plan: Plan, free: float) -> str:
    """What to tell a user whose run needs more than the `free` bytes of a GPU."""
    # Adapters change what is learnt, so they come second.
    same = _flags_that_fit(plan, free)
    adapted = None
    if not plan.settings.has_adapters:
        adapted = _flags_that_fit(plan, free, _ADAPTERS)
    if same and adapted:
        return f"It fits with {same}.\nIf adapters will do, it also fits with {adapted}."
    if same or adapted:
        return f"It fits with {same or adapted}."
    return (
        "Smaller packs, images and responses are not enough. Use more GPUs or a smaller model, or lower "
        "--rollouts-per-prompt; and see that no other job is on this GPU."
    )


def _flags_that_fit(plan: Plan, free: float, adapters: Flags | None = None) -> str | None:
    """The flags to add, as text; None if nothing fits.

    Layouts and smaller packs leave the result as it is, so they are tried first. Smaller images come next,
    and shorter responses last.
    """
    adapters = adapters or {}
    plan = _with_settings(plan, world_size=world_size(plan.settings), **adapters)
    if adapters:
        plan = replace(plan, trainable=Trainable.of(plan.settings, plan.family))

    def works(candidate: Plan, longest_prompt: int, sizes: Flags) -> bool:
        candidate = replace(candidate, data=plan.data.with_longest_prompt(longest_prompt))
        stages = candidate.settings.layout.pipeline_model_parallel_size
        return fits(_with_settings(candidate, **sizes), [free] * stages)

    layouts = []
    for flags, candidate in _layouts(plan):
        if works(candidate, plan.data.longest_prompt, {}):
            return _as_text(adapters | flags)
        layouts.append((flags, candidate))
    packs = _lower_values(plan, "max_tokens_per_pack", _PACK_SIZES)
    shortest_response = plan.data.replay.longest if plan.data.replay else 0
    lengths = [length for length in _RESPONSE_LENGTHS if length >= shortest_response]
    responses = _lower_values(plan, "max_response_length", lengths)
    # Most layouts fail even with the smallest sizes. Dropping those now keeps the search quick.
    layouts = [layout for layout in layouts if works(layout[1], 1, packs[-1] | responses[-1])]
    if not layouts:
        return None
    for response, (pixels, longest), (flags, candidate) in product(responses, _image_sizes(plan), layouts):
        if works(candidate, longest, packs[-1] | response):
            pack = next(pack for pack in packs if works(candidate, longest, pack | response))
            return _as_text(adapters | flags | pack | pixels | response)
    return None


def _lower_values(plan: Plan, name: str, values: Sequence[int]) -> list[Flags]:
    """No change to the setting `name`, then each of `values` that is below the run's own."""
    return [{}, *({name: value} for value in values if value < getattr(plan.settings, name))]


def _image_sizes(plan: Plan) -> Iterator[tuple[Flags, int]]:
    """The images as they are, then ever smaller: the flag for each size, and the longest prompt with it."""
    data = plan.data
    yield {}, data.longest_prompt
    for max_pixels in data.prompts.limits_to_suggest():
        longest = max(data.prompts.length_with(shape, max_pixels) for shape in data.shapes())
        if longest < data.longest_prompt and _teacher_prompts_fit(plan, max_pixels):
            yield {"max_pixels": max_pixels}, longest


def _teacher_prompts_fit(plan: Plan, max_pixels: int) -> bool:
    """With --max-pixels nothing is scaled to fit, so a teacher's view with more images could be too long."""
    if plan.settings.teacher_max_pixels:
        return True
    return all(
        plan.data.teacher_prompts.length_with(row.teacher_shape, max_pixels)
        <= plan.settings.max_prompt_length
        for row in plan.data.schedule.checked.good.values()
        if row.teacher_shape
    )


def _layouts(plan: Plan) -> Iterator[tuple[Flags, Plan]]:
    """Each layout that the model takes, fastest first, with the flags that it adds to the user's own."""
    settings = plan.settings
    given = {name: value for name, value in vars(settings.layout).items() if name in settings.given}
    teacher_family = plan.teacher.family if plan.teacher else None
    has_engine = settings.layout.transformer_engine and not settings.has_adapters
    combinations = product(*_choices(plan, given))
    for combination in sorted(combinations, key=lambda chosen: sum(cost for _, cost in chosen)):
        flags = {name: value for choice, _ in combination for name, value in choice.items()}
        layout = layout_of(given | flags, has_engine)
        if fitting := try_fit_layout(layout, plan.family, world_size(settings), teacher_family):
            yield flags, _with_settings(plan, layout=fitting)


def _choices(plan: Plan, given: Flags) -> list[list[Choice]]:
    """For each layout flag that the user has not given, its values; the first leaves it out."""
    processes = world_size(plan.settings)
    sizes = [size for size in (2, 4, 8) if processes % (size * plan.settings.layout.replica_size) == 0]
    options = [[saving] for saving in _SAVINGS]
    if plan.settings.dry_run or prefers_bf16() or not has_gpu():
        options.insert(0, [({"bf16": True}, -1)])
    options.append([({"tensor_model_parallel_size": n, "sequence_parallel": True}, 0.1 * n) for n in sizes])
    if experts := plan.family.experts:
        shares = [size for size in range(2, processes + 1) if experts.count % size == 0]
        options.append([({"expert_model_parallel_size": size}, 0.01 * size) for size in shares])
    options.append([({"context_parallel_size": size}, 0.15 * size) for size in sizes])
    choices = []
    for values in options:
        allowed = [(flags, cost) for flags, cost in values if not flags.keys() & given.keys()]
        choices.append([({}, 0.0), *allowed])
    return choices


def _with_settings(plan: Plan, **changes: Any) -> Plan:
    return replace(plan, settings=replace(plan.settings, **changes))


def _as_text(flags: Flags) -> str:
    return " ".join(
        dashed(name) if value is True else f"{dashed(name)} {value}" for name, value in flags.items()
    )
