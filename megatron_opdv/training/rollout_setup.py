"""Builds the loader and the rollout engine that a run's plan calls for.

An "embedded" engine generates in this process, with the model's own modules. A "colocated" vLLM server runs
on the trainer's GPUs. A group is one prompt with its responses.
"""

import math
from contextlib import ExitStack, closing

from megatron_opdv.config.json_template import parse_template
from megatron_opdv.distributed.world import World
from megatron_opdv.rollout.protocol import Engine
from megatron_opdv.rollout.template_filler import TemplateFiller
from megatron_opdv.rollout.vllm.launch import MAX_SEQUENCES
from megatron_opdv.training.batches.colocation import start_servers
from megatron_opdv.training.batches.engine import TrainingEngine
from megatron_opdv.training.batches.loader import Loader
from megatron_opdv.training.batches.replica_engine import ReplicaEngine
from megatron_opdv.training.batches.server_engine import ServerEngine
from megatron_opdv.training.ema_teacher import EmaTeacher
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.planning.footprint import sampler_needs
from megatron_opdv.training.planning.plan import Plan
from megatron_opdv.training.planning.workload import Workload
from megatron_opdv.training.student import Student
from megatron_opdv.training.teacher import FrozenTeacher, Teacher
from megatron_opdv.training.vision import Vision


def open_loader(plan: Plan, world: World, stack: ExitStack) -> Loader:
    """Return the loader of the run's rows. Its threads end when `stack` closes."""
    loader = Loader(
        plan.settings,
        plan.data,
        plan.method,
        world,
        family=plan.family,
        teacher_family=plan.teacher.family if plan.teacher else None,
        end_ids=plan.source.end_ids,
    )
    return stack.enter_context(closing(loader))


def connect_servers(
    plan: Plan, world: World, meter: Meter, free_bytes: float, stack: ExitStack
) -> TrainingEngine | None:
    """Check the run's vLLM servers, after starting them if they are colocated. Call it before weights load.

    Args:
        free_bytes: The memory of each GPU that a colocated server may take.
        stack: Closes the engine, and ends the servers that were started.

    Returns:
        The engine that draws from them, or None if the run uses no servers.
    """
    settings = plan.settings
    options = settings.servers
    if options is None:
        return None
    if settings.colocate_rollouts:
        options = start_servers(
            settings,
            plan.source,
            world,
            stack,
            free_bytes=free_bytes,
            max_sequences=max_sequences(plan.workload, free_bytes),
            longest_prompt=plan.data.longest_prompt,
        )
    engine = ServerEngine(options, settings, plan.source, plan.data, plan.trainable, world, meter)
    return stack.enter_context(closing(engine))


def embed_engine(plan: Plan, student: Student, vision: Vision, cache_bytes: float) -> TrainingEngine:
    """Return the engine that decodes with the student's own modules, in a KV cache of `cache_bytes`."""
    return ReplicaEngine(
        student.model,
        vision,
        plan.source,
        plan.settings.layout,
        cache_bytes,
        keeps_features=not plan.trainable.encoder,
        decoding=student.decoding,
    )


def embed_teacher_engine(plan: Plan, teacher: Teacher, cache_bytes: float) -> Engine | None:
    """Return the engine that decodes with the teacher's weights, or None if the method needs none.

    It is embedded wherever the student's responses come from, as servers hold only the student.
    """
    workload = plan.workload
    if not workload.teacher_decodes:
        return None
    assert isinstance(teacher, EmaTeacher | FrozenTeacher)
    shape = workload.frozen_teacher or workload.student
    engine = ReplicaEngine(
        teacher.model,
        teacher.vision,
        plan.teacher.source if plan.teacher else plan.source,
        shape.layout,
        cache_bytes,
        # Features from decoding can be used again for scoring only if the teacher's encoder is frozen.
        keeps_features=plan.settings.has_frozen_teacher or not plan.trainable.encoder,
        decoding=teacher.decoding,
    )
    return as_teacher_answers(plan, engine)


def as_teacher_answers(plan: Plan, engine: Engine) -> Engine:
    """Return an engine that answers as the run's teacher does: `engine`, filling in any --json-template."""
    if not plan.settings.json_template:
        return engine
    template = parse_template(plan.settings.json_template)
    return TemplateFiller(engine, template, plan.data.prompts, plan.source.end_ids)


def max_sequences(workload: Workload, free_bytes: float) -> int:
    """Return how many responses, in whole groups, a colocated server with this memory can draw at once.

    It is at least one group, unless that exceeds the cap MAX_SEQUENCES. On a CPU, `free_bytes` is infinite.
    """
    if not math.isfinite(free_bytes):
        return MAX_SEQUENCES
    needs = sampler_needs(workload, stage=0)
    groups = max(1, int((free_bytes - needs.working) // needs.group_cache))
    return min(MAX_SEQUENCES, groups * workload.settings.rollouts_per_prompt)
