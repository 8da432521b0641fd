"""An estimate of the memory that one rank of each pipeline stage needs.

A pack is a packed micro-batch, and a group is one prompt with its responses. The sampler draws the responses:
it is "embedded" if it is the in-process generation engine, and "colocated" if it is a vLLM server on the
trainer's GPUs. A "sharp" prompt shows the teacher the whole image at a higher resolution than the student's.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from megatron_opdv.config.layout import Layout
from megatron_opdv.config.settings import Settings
from megatron_opdv.models.families.base import HEAD, Family
from megatron_opdv.models.layers.four_bit import BYTES_PER_WEIGHT, is_quantised
from megatron_opdv.models.trainable import count_elements, tensor_shapes
from megatron_opdv.models.vlm import stage_of
from megatron_opdv.rollout.embedded.cache import CacheSize
from megatron_opdv.rollout.embedded.engine import DEFAULT_BUDGET
from megatron_opdv.rollout.embedded.stages import PREFILL_TOKENS
from megatron_opdv.rollout.embedded.tokens import LOGIT_ROWS
from megatron_opdv.training.planning.activations import Activations
from megatron_opdv.training.planning.workload import ModelShape, Workload, world_size

GIB = 2**30
USABLE = 0.92  # the share of a GPU's memory that is not lost between the allocator's blocks
RESERVED = 2 * GIB  # NCCL's and cuBLAS's buffers
# Guesses of what vLLM keeps while it sleeps, and of what it needs besides weights and cache while awake.
_SERVER_ASLEEP = 2 * GIB
_SERVER_AWAKE = 3 * GIB
# While a token is drawn: float32 log-probabilities and probabilities, and the float64 sums of those.
_SAMPLING_BYTES_PER_LOGIT = 24

type Sizes = dict[str, float]  # bytes by use: "weights", "gradients", "optimizer", "activations" and so on


class SamplerNeeds(NamedTuple):
    """The sampler's memory on one rank, in bytes.

    Attributes:
        working: All but its key-value cache.
        group_cache: The cache of one prompt with its responses, at full length.
        step_cache: The cache of all this rank's groups of a step, at full length.
    """

    working: float
    group_cache: float
    step_cache: float


@dataclass
class _ParameterCounts:
    """The parameters on one rank of a stage."""

    trained: int = 0
    frozen: int = 0  # in the model's dtype
    quantised: int = 0  # frozen, and in 4 bits
    with_state: float = 0.0  # the trained ones whose float32 optimizer state this rank keeps


def estimate(workload: Workload, stage: int, free_memory: float | None = None) -> Sizes:
    """Estimate the bytes that one rank of a pipeline stage needs, by use, with the fullest pack.

    Args:
        free_memory: The bytes that tensors may take. The sampler's cache takes what is left of them, and at
            least enough for one prompt. With None it takes its default budget.
    """
    sizes = _state_sizes(workload, stage)
    sampler_sizes = []  # the student's and the teacher's take turns
    for sampler in (sampler_needs(workload, stage), teacher_sampler_needs(workload, stage)):
        cache = DEFAULT_BUDGET if free_memory is None else free_memory - state(sizes) - sampler.working
        cache = min(max(cache, sampler.group_cache), sampler.step_cache)
        sampler_sizes.append(sampler.working + cache)
    sizes["sampler"] = max(sampler_sizes)
    sizes["activations"] = _activation_bytes(workload, stage)
    return sizes


def state(sizes: Sizes) -> float:
    """Return the bytes of an estimate that stay allocated throughout a step."""
    return sum(size for name, size in sizes.items() if name not in ("sampler", "activations"))


def peak(sizes: Sizes) -> float:
    """Return the most bytes of an estimate that are allocated at once. Sampler and activations take turns."""
    return state(sizes) + max(sizes["sampler"], sizes["activations"])


def planned_free_memory(settings: Settings) -> float | None:
    """Return the bytes that tensors may take on a GPU of --gpu-memory-gb, or None without that flag."""
    if not settings.gpu_memory_gb:
        return None
    return USABLE * settings.gpu_memory_gb * GIB - RESERVED


def host_bytes(workload: Workload, stage: int) -> float:
    """Return the most bytes of host memory that one rank needs, for state and for the teacher's scores."""
    return host_state_bytes(workload, stage) + teacher_hidden_bytes(workload, stage)


def teacher_hidden_bytes(workload: Workload, stage: int) -> float:
    """Return one rank's bytes of the teacher's hidden states for a step, with every response at its limit.

    They wait in host memory for the student's pass. Each rank of the last stage has those of its replica.
    """
    settings = workload.settings
    is_last_stage = stage == settings.layout.pipeline_model_parallel_size - 1
    is_scored = workload.method.has_teacher and workload.method.teacher_scores
    if not is_scored or not is_last_stage:
        return 0
    teacher = workload.frozen_teacher or workload.student
    responses = 1 if workload.method.teacher_responds else settings.rollouts_per_prompt
    tokens = workload.prompts_per_replica * responses * settings.max_response_length
    elements = workload.method.distilled_views * tokens * teacher.family.text.hidden_size
    return _parameter_bytes(teacher.layout) * elements


def host_state_bytes(workload: Workload, stage: int) -> float:
    """Return one rank's bytes of host memory for --optimizer-cpu-offload and for --async-save's copy."""
    student = workload.student
    parameters = 0.0
    if student.layout.optimizer_cpu_offload:
        parameters += _parameters(student, workload, stage).with_state
    if workload.settings.async_save:
        # A rank copies only what no other rank saves: on average, as much as a sharded optimizer gives it.
        sharded = replace(student, layout=replace(student.layout, use_distributed_optimizer=True))
        parameters += _parameters(sharded, workload, stage).with_state
    return workload.state_bytes * parameters


def sampler_needs(workload: Workload, stage: int) -> SamplerNeeds:
    """Estimate the memory of the embedded sampler or of a colocated server. Other servers take none."""
    settings = workload.settings
    if not workload.needs_sampler or (settings.servers and not settings.colocate_rollouts):
        return SamplerNeeds(working=0, group_cache=0, step_cache=0)
    responses = settings.rollouts_per_prompt if workload.method.samples else 1
    if settings.colocate_rollouts:
        return _colocated_server_needs(workload, responses)
    return _embedded_sampler_needs(workload.student, workload, stage, responses)


def teacher_sampler_needs(workload: Workload, stage: int) -> SamplerNeeds:
    """Estimate the memory in which the teacher draws one response a prompt, if the method has it do so."""
    if not workload.teacher_decodes:
        return SamplerNeeds(working=0, group_cache=0, step_cache=0)
    teacher = workload.frozen_teacher or workload.student
    return _embedded_sampler_needs(teacher, workload, stage, responses=1)


def parameter_count(family: Family) -> int:
    """Return the number of parameters of the whole model."""
    return count_elements(tensor_shapes(family.rules(ranks=1).values()))


def fullest_pack(workload: Workload) -> int:
    """Return the most tokens that a packed micro-batch can have.

    A prompt and its responses are never split, so they may exceed --max-tokens-per-pack.
    """
    settings = workload.settings
    group = workload.longest_training_prompt + settings.rollouts_per_prompt * settings.max_response_length
    groups = settings.micro_batch_size or settings.global_batch_size
    return max(group, min(settings.max_tokens_per_pack, group * groups))


def _state_sizes(workload: Workload, stage: int) -> Sizes:
    """The bytes that stay allocated throughout a step, by use."""
    layout = workload.settings.layout
    width = _parameter_bytes(layout)
    student = _parameters(workload.student, workload, stage)
    state_on_gpu = 0 if layout.optimizer_cpu_offload else student.with_state
    master_bytes = 4 if layout.bf16 else 0  # in float32, the parameters are their own master weights
    sizes: Sizes = {
        "weights": width * (student.trained + student.frozen) + BYTES_PER_WEIGHT * student.quantised,
        "gradients": 4 * student.trained,  # always float32
        "optimizer": (8 + master_bytes) * state_on_gpu,  # 8 for Adam's two float32 moments
        "teacher": 0,
    }
    if workload.has_ema_teacher:
        sizes["teacher"] = width * student.trained + master_bytes * state_on_gpu
    if workload.frozen_teacher:
        teacher = _parameters(workload.frozen_teacher, workload, stage)
        sizes["teacher"] = width * (teacher.trained + teacher.frozen)
    if workload.settings.colocate_rollouts:
        sizes["vLLM asleep"] = _SERVER_ASLEEP
    return sizes


def _activation_bytes(workload: Workload, stage: int) -> float:
    """The larger of the student's and the teacher's activations, for the fullest pack."""
    settings = workload.settings
    context_ranks = settings.layout.context_parallel_size
    pack_tokens = fullest_pack(workload)
    tokens = pack_tokens / context_ranks
    # As if the prompts of a pack were all image.
    visual_tokens = max(workload.longest_training_prompt, min(pack_tokens, settings.max_tokens_per_pack))

    student = workload.student
    patches = _patches(student.family, visual_tokens, context_ranks)
    student_bytes = Activations(student, workload, stage).least_bytes(tokens, patches)
    # The student's own modules, on prompts like its own and with no gradient, need less than training does.
    if not workload.frozen_teacher and not workload.longest_sharp_prompt:
        return student_bytes

    teacher = workload.frozen_teacher or student
    longest = max(workload.longest_training_prompt, workload.longest_sharp_prompt)
    teacher_pack_tokens = fullest_pack(replace(workload, longest_training_prompt=longest))
    tokens = teacher_pack_tokens / context_ranks
    visual_tokens = max(longest, min(teacher_pack_tokens, settings.max_tokens_per_pack))
    patches = _patches(teacher.family, visual_tokens, context_ranks)
    return max(student_bytes, Activations(teacher, workload, stage).forward_only_bytes(tokens, patches))


def _colocated_server_needs(workload: Workload, responses: int) -> SamplerNeeds:
    """Estimate a colocated vLLM server's memory on one GPU, with `responses` for each prompt.

    Each server holds all the layers, split over one tensor-parallel group.
    """
    settings = workload.settings
    family = workload.student.family
    tensor_ranks = settings.layout.tensor_model_parallel_size
    weights = _parameter_bytes(settings.layout) * parameter_count(family) / tensor_ranks
    cache = CacheSize.of(family, Layout(tensor_ranks, bf16=settings.layout.bf16))
    group = cache.group(workload.longest_prompt, responses, settings.max_response_length)
    return SamplerNeeds(weights + _SERVER_AWAKE, group, workload.prompts_per_replica * group)


def _embedded_sampler_needs(
    model: ModelShape, workload: Workload, stage: int, responses: int
) -> SamplerNeeds:
    """Estimate the in-process sampler's memory on one rank, with `responses` for each prompt.

    It uses the weights that `model` already has, and context ranks each draw for a share of the prompts.
    """
    settings = workload.settings
    longest = max(workload.longest_prompt, workload.longest_sharp_prompt)  # it also answers teachers' views
    prompts = math.ceil(workload.prompts_per_replica / settings.layout.context_parallel_size)
    cache = CacheSize.of(model.family, model.layout)
    group = cache.group(longest, responses, settings.max_response_length)

    prefill_tokens = max(longest, min(PREFILL_TOKENS, prompts * longest))
    prefill_patches = _patches(model.family, prefill_tokens)
    activations = Activations(model, workload, stage)
    prefill = activations.forward_only_bytes(prefill_tokens, prefill_patches)
    logit_rows = min(LOGIT_ROWS, prompts * responses)
    logits = _SAMPLING_BYTES_PER_LOGIT * logit_rows * model.family.text.vocab_size
    working = max(prefill, logits) + activations.dequantised_bytes
    return SamplerNeeds(working, group, prompts * group)


def _parameter_bytes(layout: Layout) -> int:
    return 2 if layout.bf16 else 4


def _parameters(model: ModelShape, workload: Workload, stage: int) -> _ParameterCounts:
    """Count a model's parameters on one rank of a stage."""
    return _parameters_by_stage(model, world_size(workload.settings))[stage]


@lru_cache(maxsize=1024)  # the search for flags that fit asks about each layout many times
def _parameters_by_stage(model: ModelShape, ranks: int) -> list[_ParameterCounts]:
    """Count a model's parameters on one rank of each stage, in a world of `ranks`."""
    layout = model.layout
    tensor_ranks = layout.tensor_model_parallel_size
    stages = layout.stages(model.family.text.num_hidden_layers)
    by_stage = [_ParameterCounts() for _ in stages]
    for name, rule in model.trainable.rules(tensor_ranks).items():
        # On a single stage a tied head is the embedding itself. A separate last stage has a copy.
        if name == HEAD and model.tied and len(stages) == 1:
            continue
        counts = by_stage[stage_of(name, stages)]
        shards = layout.expert_model_parallel_size if rule.is_expert else tensor_ranks
        size = math.prod(rule.local_matrix(shards))
        if model.four_bit and is_quantised(rule):
            counts.quantised += size
            continue
        if rule not in model.trainable:
            counts.frozen += size
            continue
        counts.trained += size
        copies = ranks // len(stages) // shards  # the ranks that hold this same shard
        counts.with_state += size / copies if layout.use_distributed_optimizer else size
    return by_stage


def _patches(family: Family, visual_tokens: int, context_ranks: int = 1) -> float:
    """The image patches that one rank encodes for so many visual tokens.

    Context ranks share them out only if the encoder is sharded.
    """
    patches = visual_tokens * family.patches_per_token
    return patches / context_ranks if family.encoder_is_sharded else patches
