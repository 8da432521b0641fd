"""All that is known before any weights load: model, layout, data, image sizes, and where the run starts.

A run's "identity" is the record of what a resume must not change. A "colocated" vLLM server runs on the
trainer's GPUs. A "sharp" teacher sees the whole image at a higher resolution than the student does.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import NamedTuple

from megatron_opdv.checkpoint.folders import Checkpoint
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.sharpness import require_sharper_teacher
from megatron_opdv.distributed.world import World, failing_together
from megatron_opdv.errors import UserError
from megatron_opdv.gpu import has_gpu, require_bf16
from megatron_opdv.methods.base import Method
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.fingerprint import shared_fingerprint
from megatron_opdv.models.fit import fit_layout
from megatron_opdv.models.hub import HfModel, find_model
from megatron_opdv.models.layers.four_bit import check_four_bit
from megatron_opdv.models.trainable import Trainable
from megatron_opdv.models.vlm import stage_of
from megatron_opdv.models.weights import check_tensors
from megatron_opdv.run.identity import identity
from megatron_opdv.run.image_scaling import SCALED_TO
from megatron_opdv.run.start import find_start, lock, require_same_weights, spared_steps
from megatron_opdv.run.stored_split import BY_CONTENT
from megatron_opdv.storage import EXPORT_SPLIT_KEY, Record
from megatron_opdv.training.planning.data import TrainingData, open_data
from megatron_opdv.training.planning.held_out import Separation, separate
from megatron_opdv.training.planning.scaling import fit_images
from megatron_opdv.training.planning.teacher import TeacherModel, find_teacher
from megatron_opdv.training.planning.workload import Workload, world_size


@dataclass(frozen=True)
class Plan:
    """A run that has passed its checks. `Trainer` hands each of its parts what it needs of this.

    Attributes:
        settings: The final settings, with what the model, the data and the GPU have decided.
        source: The student's Hugging Face folder.
        family: The student's architecture.
        trainable: Which of the student's parameters train.
        method: The training method.
        data: The checked rows, their order, and the builders of their prompts.
        identity: What a resume must not change. Each checkpoint stores it.
        start: The checkpoint to start from: the run's own latest, or that of --load.
        spared_steps: The steps whose checkpoints are never deleted.
        teacher: The model of --teacher-hf-model, if there is one.
        separation: How the held-out rows are kept apart from the trained ones.
    """

    settings: Settings
    source: HfModel
    family: Family
    trainable: Trainable
    method: Method
    data: TrainingData
    identity: Record
    start: Checkpoint | None
    spared_steps: list[int]
    teacher: TeacherModel | None
    separation: Separation

    @property
    def start_step(self) -> int:
        """The number of steps that are already done when the run starts."""
        return self.start.step if self.start else 0

    @property
    def resumes(self) -> bool:
        """Whether it starts from a checkpoint of its own folder, and not from one of --load."""
        return bool(self.start and self.start.belongs_to(self.settings.save))

    @property
    def needs_sampler(self) -> bool:
        """Whether the run draws responses, for training or for the held-out rows."""
        return bool(self.data.held_out) or (self.method.samples and not self.data.replay)

    @property
    def workload(self) -> Workload:
        """What the memory estimate needs to know of this run."""
        return Workload(
            settings=self.settings,
            method=self.method,
            trainable=self.trainable,
            tied=self.source.tied,
            teacher=self.teacher,
            needs_sampler=self.needs_sampler,
            longest_prompt=self.data.longest_prompt,
            longest_training_prompt=self.data.longest_training_prompt,
            longest_sharp_prompt=self.data.longest_sharp_prompt,
        )


class _Models(NamedTuple):
    """The student, and the frozen teacher if there is one."""

    source: HfModel
    trainable: Trainable
    teacher: TeacherModel | None


def plan_dry_run(settings: Settings) -> Plan:
    """Plan a run in one process, writing nothing and fetching no weights."""
    settings, models = _find_models(settings)
    return _plan(settings, models, world=None, stack=None)


def plan_run(settings: Settings, stack: ExitStack) -> tuple[Plan, World]:
    """Join the other ranks and plan the run with them. The run folder stays locked until `stack` closes."""
    if settings.layout.bf16:  # not checked in a dry run, which may plan for another machine
        require_bf16()
    settings, models = _find_models(settings)
    world = World(settings.layout, _collective_timeout(settings))
    return _plan(settings, models, world, stack), world


def _plan(settings: Settings, models: _Models, world: World | None, stack: ExitStack | None) -> Plan:
    """Open the data, find the checkpoint to start from, and size the images. A dry run has no `world`.

    A real run also locks its folder and checks the models' files. Held-out rows whose images are trained on
    are left unscored (`separate`). Raises UserError if every row's teacher is a sharp one that would see no
    more than the student.
    """
    teacher_prompts = models.teacher.prompts if models.teacher else None
    method, data, split = open_data(settings, models.source, world, teacher_prompts)
    settings = method.settings
    if world and stack:
        _lock_and_check_weights(settings, models, world, stack)

    run_identity = _identity(settings, models, data, world)
    with failing_together(world):
        start = find_start(settings, run_identity)
        spared = spared_steps(settings)
        if start:
            _verify_start(start, models.source, run_identity["hf_model"], world)
    data.start_after(start, settings.train_iters)

    separation = separate(settings, split, data.schedule, data.held_out, start, world)
    if not separation.scored:
        data = replace(data, held_out=None)
    # Checkpoints record how the rows were split. Exports get --split only if it holds out no trained row.
    run_identity[BY_CONTENT] = split.by_content
    run_identity[EXPORT_SPLIT_KEY] = settings.split if separation.split_is_safe else ""

    plan = Plan(
        settings=settings,
        source=models.source,
        family=models.trainable.family,
        trainable=models.trainable,
        method=method,
        data=data,
        identity=run_identity,
        start=start,
        spared_steps=spared,
        teacher=models.teacher,
        separation=separation,
    )
    settings = fit_images(plan.workload, data, world)
    if not models.teacher:  # another model has something to teach even on the student's own view
        checked = data.schedule.checked
        require_sharper_teacher(checked.row_check, checked.good.values())
    return replace(plan, settings=settings, identity=run_identity | {SCALED_TO: data.prompts.target_length})


def _find_models(settings: Settings) -> tuple[Settings, _Models]:
    """Read the models' configs. The settings come back with the layout and the adapters that those imply.

    Raises UserError for flags that do not suit the models, such as a layout that they cannot be split into.
    """
    source = find_model(settings.hf_model)
    family = family_of(source.config)
    teacher = find_teacher(settings, source)
    _check_colocated_precision(settings, family)
    if settings.moe_aux_loss_coeff and not family.experts:
        raise UserError("--moe-aux-loss-coeff has no effect, as the model has no experts; remove it.")
    teacher_family = teacher.family if teacher else None
    layout = fit_layout(settings.layout, family, world_size(settings), teacher_family)
    if settings.load_in_4bit:
        check_four_bit(family, layout.tensor_model_parallel_size)
    settings = replace(settings, layout=layout)
    trainable = Trainable.of(settings, family)
    if trainable.lora:
        _require_adapters_on_each_stage(settings, trainable)
    return _with_loaded_adapters(settings, trainable), _Models(source, trainable, teacher)


def _check_colocated_precision(settings: Settings, family: Family) -> None:
    """Refuse float32 for adapters and for Gated DeltaNet, as vLLM's GPU kernels for those take none.

    It applies only to --colocate-rollouts on a GPU, where the server takes the trainer's dtype.
    """
    if settings.layout.bf16 or not settings.colocate_rollouts or not has_gpu():
        return
    if settings.has_adapters or family.recurrent_layers:
        what = "adapters" if settings.has_adapters else "Qwen3.5"
        raise UserError(
            f"on a GPU, vLLM cannot run {what} in float32. Add --bf16, or remove --colocate-rollouts."
        )


def _require_adapters_on_each_stage(settings: Settings, trainable: Trainable) -> None:
    """Raise UserError if some pipeline stage would have no LoRA adapter, and so nothing to train."""
    stages = settings.layout.stages(trainable.family.text.num_hidden_layers)
    adapted_stages = {
        stage_of(name, stages) for name, rule in trainable.rules(ranks=1).items() if rule in trainable
    }
    if len(adapted_stages) < len(stages):
        raise UserError("a pipeline stage would have no adapter. Adapt more layers, or use fewer stages.")


def _with_loaded_adapters(settings: Settings, trainable: Trainable) -> Settings:
    """Return the settings with the rank, alpha and targets of --lora-init's adapters, if it is given.

    Checkpoints then record those. Adapters in the vision encoder also make that a trained one.

    That turns the feature cache off unless the teacher is frozen, and raises UserError if the user asked for
    a shared encoder.
    """
    lora = trainable.lora
    if not lora or not settings.lora_init:
        return settings
    settings = replace(settings, lora_rank=lora.rank, lora_alpha=lora.alpha, lora_targets=lora.modules)
    if not trainable.encoder:
        return settings
    if "vision_encoder" in settings.given and settings.vision_encoder != "trained":
        raise UserError(
            "--lora-init adapts the vision encoder, so that cannot be shared. Remove --vision-encoder."
        )
    cache_mb = settings.feature_cache_mb if settings.has_frozen_teacher else 0
    return replace(settings, vision_encoder="trained", feature_cache_mb=cache_mb)


def _collective_timeout(settings: Settings) -> timedelta:
    """How long a rank waits for the others, which may themselves be waiting for a vLLM server."""
    seconds: float = 60 * settings.distributed_timeout_minutes
    if settings.servers:
        # `longest_wait` is only about the longest that a request with all its retries takes, so double it.
        seconds = max(seconds, 2 * settings.servers.longest_wait)
    return timedelta(seconds=seconds)


def _lock_and_check_weights(settings: Settings, models: _Models, world: World, stack: ExitStack) -> None:
    """Lock the run folder until `stack` closes, and check that the models' files have all their tensors."""
    with world.failing_together():
        if world.rank == 0:
            stack.enter_context(lock(settings.save))
    with world.failing_together():
        check_tensors(models.trainable.family, models.source)
        if models.teacher:
            models.teacher.check_tensors()


def _identity(settings: Settings, models: _Models, data: TrainingData, world: World | None) -> Record:
    """What a resume must not change. A dry run reads no weights, so their fingerprints are None."""
    weights = shared_fingerprint(models.source, world) if world else None
    rows = data.schedule.checked.rows
    run_identity = identity(settings, weights, rows.fingerprint, data.prompts.fingerprint, data.dialect)
    if models.teacher:
        run_identity["teacher_hf_model"] = shared_fingerprint(models.teacher.source, world) if world else None
    return run_identity


def _verify_start(start: Checkpoint, source: HfModel, fingerprint: str, world: World | None) -> None:
    """Check the checkpoint's files, each on one rank, and that its run began with `source`'s weights.

    `fingerprint` is the hash of those weights. A dry run has no `world`, and checks only the files.
    """
    if world is None:
        start.verify()
        return
    start.verify(world.rank, world.size)
    if world.rank == 0:
        require_same_weights(start, source, fingerprint)
