"""All that is known before any weights load: model, layout, data, and where the run starts."""

import os
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta

from megatron_opdv.checkpoint.folders import Checkpoint
from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import UserError
from megatron_opdv.gpu import has_gpu, require_bf16
from megatron_opdv.methods.base import Method
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.fingerprint import shared_fingerprint
from megatron_opdv.models.fit import fit_layout, teacher_layout
from megatron_opdv.models.hub import HfModel, find_model
from megatron_opdv.models.trainable import Trainable
from megatron_opdv.models.vlm import stage_of
from megatron_opdv.models.weights import check_tensors
from megatron_opdv.run.identity import identity
from megatron_opdv.run.start import find_start, lock, require_same_weights, spared_steps
from megatron_opdv.run.stored_split import BY_CONTENT
from megatron_opdv.storage import EXPORT_SPLIT_KEY, Record
from megatron_opdv.training.planning.data import TrainingData, open_data
from megatron_opdv.training.planning.held_out import Separation, separate
from megatron_opdv.training.planning.teacher import TeacherModel, find_teacher


@dataclass(frozen=True)
class Plan:
    settings: Settings
    source: HfModel
    family: Family
    trainable: Trainable
    method: Method
    data: TrainingData
    identity: Record
    start: Checkpoint | None
    spared: list[int]  # steps whose checkpoints are never deleted
    teacher: TeacherModel | None = None  # a frozen one
    separation: Separation | None = None  # of the held-out rows from the trained ones

    def of_teacher(self) -> "Plan":
        """With the frozen teacher in the student's place."""
        assert self.teacher
        source, family, _ = self.teacher
        settings = replace(self.settings, layout=teacher_layout(self.settings.layout, family))
        return replace(self, settings=settings, source=source, family=family, trainable=Trainable(family))

    @property
    def averages(self) -> bool:
        """Whether the teacher is the student's moving average."""
        return self.method.has_teacher and not self.teacher

    @property
    def state_bytes(self) -> int:
        """Of each trained parameter: its float32 value, Adam's moments, and the average."""
        return 12 + 4 * self.averages

    @property
    def done(self) -> int:
        return self.start.step if self.start else 0

    @property
    def resumes(self) -> bool:
        """Whether it starts from a checkpoint of its own folder, and not from one of --load."""
        return bool(self.start and self.start.belongs_to(self.settings.save))

    @property
    def needs_sampler(self) -> bool:
        return bool(self.data.held_out) or (self.method.samples and not self.data.replay)


def world_size(settings: Settings) -> int:
    """Outside torchrun, a dry run plans for the fewest processes that its layout needs."""
    alone = settings.layout.least_processes if settings.dry_run else 1
    return settings.world_size or int(os.environ.get("WORLD_SIZE", alone))


def plan_dry_run(settings: Settings) -> Plan:
    """Check in one process, writing nothing and fetching no weights."""
    return _plan(settings, None)[0]


def plan_run(settings: Settings, stack: ExitStack) -> tuple[Plan, World]:
    """Join the other processes, and hold the run folder until `stack` closes."""
    plan, world = _plan(settings, stack)
    assert world
    return plan, world


def _with_adapters(settings: Settings, trainable: Trainable) -> Settings:
    """The settings with what --lora-init implies, so that the run's identity has it."""
    if not (lora := trainable.lora):
        return settings
    stages = settings.layout.stages(trainable.family.text.num_hidden_layers)
    layers = (name for name, rule in trainable.rules(1).items() if rule in trainable)
    if len({stage_of(name, stages) for name in layers}) < len(stages):
        raise UserError("a pipeline stage would have no adapter. Adapt more layers, or use fewer stages.")
    if not settings.lora_init:
        return settings
    settings = replace(settings, lora_rank=lora.rank, lora_alpha=lora.alpha, lora_targets=lora.modules)
    if not trainable.encoder:
        return settings
    if "vision_encoder" in settings.given and settings.vision_encoder != "trained":
        raise UserError(
            "--lora-init adapts the vision encoder, so that cannot be shared. Remove --vision-encoder."
        )
    return replace(settings, vision_encoder="trained", feature_cache_mb=0)


def _check_colocated_precision(settings: Settings, family: Family) -> None:
    """vLLM's GPU kernels for adapters and for Gated DeltaNet take no float32."""
    if settings.layout.bf16 or not settings.colocate_rollouts or not has_gpu():
        return
    if settings.has_adapters or family.recurrent_layers:
        what = "adapters" if settings.has_adapters else "Qwen3.5"
        raise UserError(
            f"on a GPU, vLLM cannot run {what} in float32. Add --bf16, or remove --colocate-rollouts."
        )


def _plan(settings: Settings, stack: ExitStack | None) -> tuple[Plan, World | None]:
    if settings.layout.bf16 and stack:  # a dry run may plan for another machine
        require_bf16()
    source = find_model(settings.hf_model)
    family, teacher = family_of(source.config), find_teacher(settings, source)
    _check_colocated_precision(settings, family)
    if settings.moe_aux_loss_coeff and not family.experts:
        raise UserError("--moe-aux-loss-coeff has no effect, as the model has no experts; remove it.")
    layout = fit_layout(settings.layout, family, world_size(settings), teacher.family if teacher else None)
    settings = replace(settings, layout=layout)
    trainable = Trainable.of(settings, family)
    settings = _with_adapters(settings, trainable)
    wait = max(
        60 * settings.distributed_timeout_minutes,
        2 * settings.servers.longest_wait if settings.servers else 0,
    )
    world = World(settings.layout, timedelta(seconds=wait)) if stack else None
    method, data, split = open_data(settings, source, world, teacher.prompts if teacher else None)
    settings, together = method.settings, world.failing_together if world else nullcontext
    with together():
        if stack and world and world.rank == 0:
            stack.enter_context(lock(settings.save))
    with together():
        if world:
            check_tensors(family, source)
            if teacher:
                teacher.check_tensors()
    fingerprint = shared_fingerprint(source, world) if world else None
    rows = data.schedule.checked.rows
    own = identity(settings, fingerprint, rows.fingerprint, data.prompts.fingerprint, data.dialect)
    if teacher:
        own["teacher_hf_model"] = shared_fingerprint(teacher.source, world) if world else None
    with together():
        start = find_start(settings, own)
        spared = spared_steps(settings)
        if start:
            start.verify(*((world.rank, world.size) if world else ()))
        if start and fingerprint and world and world.rank == 0:
            require_same_weights(start, source, fingerprint)
    data.start_after(start, settings.train_iters)

    separation = separate(settings, split, data.schedule, data.held_out, start, world)
    if not separation.scored:
        data = replace(data, held_out=None)
    own[BY_CONTENT] = split.by_content
    own[EXPORT_SPLIT_KEY] = settings.split if separation.split_is_safe else ""
    return Plan(
        settings, source, family, trainable, method, data, own, start, spared, teacher, separation
    ), world
